"""The CPU time that a pass on meta tensors takes, without that of the meta kernels.

torch works out many a meta result in Python, far more slowly than it starts a CUDA kernel. So each such operator gets
a stand-in that remembers its results' shapes, and the time inside it is left out. The way there and back stays in,
for a real launch. Python, autograd and views run as they do on a GPU.
"""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _blank(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _boxed(value: Any, declared: Any) -> Any:
    """A number in a tensor's place reaches Python as a number."""
    return torch.tensor(value) if str(declared.type) == "Tensor" and not isinstance(value, Tensor) else value


class _StandIns:
    def __init__(self) -> None:
        self.seconds = 0.0  # spent inside them

    def of(self, operator: Any) -> Callable[..., Any]:
        original = torch.library.get_kernel(operator, "Meta")
        known: dict[Any, Any] = {}

        def stand_in(keys: Any, *arguments: Any, **keywords: Any) -> Any:
            started, before = time.thread_time(), self.seconds
            if operator._schema.is_mutable:
                result = keywords.get("out", arguments[0])
            elif (key := _signature((arguments, *keywords.items()))) in known:
                is_one, results = known[key]
                result = _blank(*results) if is_one else tuple(_blank(*each) for each in results)
            else:
                result = original.call_boxed(keys, *map(_boxed, arguments, operator._schema.arguments), **keywords)
                known[key] = isinstance(result, Tensor), _signature(result)
            self.seconds = before + time.thread_time() - started
            return result

        return stand_in

    @contextmanager
    def standing_in(self, operators: Iterable[Any]) -> Iterator[None]:
        with torch.library._scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                for operator in operators:
                    library.impl(operator, self.of(operator), "Meta", with_keyset=True, allow_override=True)
            yield


def host_seconds(run: Callable[[], None], operators: Iterable[Any], tries: int) -> float:
    """The least of so many tries. `operators` get the stand-ins."""
    stand_ins, found = _StandIns(), []
    with stand_ins.standing_in(operators):
        run()
        for _ in range(tries):
            stand_ins.seconds, started = 0.0, time.thread_time()
            run()
            found.append(time.thread_time() - started - stand_ins.seconds)
    return min(found)
