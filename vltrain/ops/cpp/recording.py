"""What a CUDA graph is to a GPU: a pass that is recorded once, and then run again without its Python."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vltrain.ops.cpp.calls import Call, Step, recorder, run_steps


class RecordedStep:
    """`run` must read all that varies from tensors that stay in place. Its `output` stays in place too."""

    def __init__(self, run: Callable[[], Tensor]) -> None:
        recording = _Recording()
        token = recorder.set(recording)
        try:
            with recording:
                self.output = run()
        finally:
            recorder.reset(token)
        self._held = recording.held, recording.steps
        self._parts: list[Callable[[], Any]] = []
        for is_compiled, steps in groupby(recording.steps, lambda step: isinstance(step, Step)):
            together = list(steps)
            self._parts += [partial(_run_compiled, (Step * len(together))(*together))] if is_compiled else together

    def replay(self) -> None:
        for part in self._parts:
            part()


def _run_compiled(steps: Any) -> None:
    run_steps(steps, len(steps), torch.get_num_threads())


def _run_operator(operator: Callable[..., Any], args: Any, kwargs: Any, outputs: Sequence[Tensor]) -> None:
    results = operator(*args, **kwargs)
    for output, result in zip(outputs, results if isinstance(results, tuple | list) else [results], strict=True):
        if result is not output:
            output.copy_(result)


class _Recording(TorchDispatchMode):
    """Notes our kernels, and the torch operators between them."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.held: list[Tensor] = []  # the steps know them only by address
        self._own: set[int] = set()
        self._idle: dict[int, list[Tensor]] = defaultdict(list)

    def fresh(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A buffer is used again once its tensor has died, so all layers work in the same, cached memory."""
        idle = self._idle[size := math.prod(shape) * dtype.itemsize]
        if not idle:
            self.held.append(torch.empty(size, dtype=torch.uint8))
            self._own.add(self.held[-1].data_ptr())
            idle.append(self.held[-1])
        buffer = idle.pop()
        loan = buffer.numpy()
        weakref.finalize(loan, idle.append, buffer)
        return torch.from_numpy(loan).view(dtype).view(shape)

    def note(self, call: Call) -> None:
        self.steps.append(call.step)
        self.held += [each for each in call.tensors if each.untyped_storage().data_ptr() not in self._own]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        if not all(isinstance(each, Tensor) for each in tree_leaves(results)):
            raise RuntimeError(f"{func} reads a value, which a recorded pass would never read again")
        if not func.is_view and func is not torch.ops.aten.empty.memory_format:
            self.steps.append(partial(_run_operator, func, args, kwargs or {}, tree_leaves(results)))
        return results
