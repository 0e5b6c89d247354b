"""Counting the memory that tensors take, even those without storage."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made inside held at once. Those on the meta device count only if asked for."""

    def __init__(self, counts_meta: bool = False) -> None:
        super().__init__()
        self.peak = self._live = 0
        self._counts_meta = counts_meta

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = self._storages((args, kwargs))
        made = self._storages(result := func(*args, **(kwargs or {})))
        for key in made.keys() - given.keys():
            self._add(made[key].nbytes())
            weakref.finalize(made[key], self._add, -made[key].nbytes())
        return result

    def _storages(self, values: Any) -> dict[int, torch.UntypedStorage]:
        tensors = (each for each in tree_leaves(values) if torch.is_tensor(each))
        storages = (each.untyped_storage() for each in tensors if self._counts_meta or not each.is_meta)
        return {id(storage): storage for storage in storages}

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)
