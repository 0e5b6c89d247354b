"""One rank's KV cache, laid out by what each of its layers declares."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from vltrain.platform.host import on_huge_pages


class KVSpec(NamedTuple):
    """The shape of one token's keys in a layer, and of its values."""

    heads: int
    head_size: int

    @property
    def elements(self) -> int:
        return 2 * self.heads * self.head_size


class KVCache:
    """A token has the same slot in every layer, so one page table serves them all."""

    def __init__(self, specs: Mapping[int, KVSpec], slots: int, dtype: torch.dtype, device: torch.device) -> None:
        """`specs` are by the layer's index in the whole decoder."""
        sizes = [spec.elements for spec in specs.values()]
        self.slots, self.device = slots, device
        self.token_bytes = sum(sizes) * dtype.itemsize
        self.largest_layer_token_bytes = max(sizes) * dtype.itemsize
        # In one allocation, since an allocator would round each layer's up.
        self.storage = on_huge_pages(torch.empty(slots * sum(sizes), dtype=dtype, device=device))
        parts = self.storage.split([slots * size for size in sizes])
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        for (layer, spec), part in zip(specs.items(), parts, strict=True):
            keys, values = part.view(2, slots, spec.heads, spec.head_size)
            self._layers[layer] = keys, values

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        """Each is [slots, heads, head size]."""
        return self._layers[layer]
