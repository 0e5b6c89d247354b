"""Recording a pass once, to run it again without its Python: a CUDA graph, or a recorded step on a CPU."""

import gc
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from vltrain.ops.cpp.recording import RecordedStep
from vltrain.ops.kernels import Kernels

# The references of these read lengths on the host, or write the padding.
_MUST_BE_TUNED = ("grouped_matmul", "quantised", "decode_attention", "write_kv")


class Recorded(Protocol):
    output: Tensor  # valid until any pass of the same recorder is replayed

    def replay(self) -> None: ...


def obstacle_to_replay(kernels: Kernels) -> str | None:
    for name in _MUST_BE_TUNED:
        if kernels.picks[name].backend == "reference":
            return f"the {name} kernel is the reference"
    if kernels.device.type == "cpu" and any(pick.backend == "triton" for pick in kernels.picks.values()):
        return "Triton is interpreted"
    return None


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._first: Recorded | None = None

    def record(self, run: Callable[[], Tensor]) -> Recorded:
        """`run` must read all that varies from tensors that stay in place, and be harmless to repeat. It is run too."""
        if self._device.type == "cpu":
            return RecordedStep(run)
        graph = _Graph(run, self._pool)
        self._first = self._first or graph  # torch frees a pool with its last graph
        return graph


class _Graph:
    def __init__(self, run: Callable[[], Tensor], pool: Any) -> None:
        run()  # Triton compiles, and libraries set themselves up, outside the graph
        self._graph = torch.cuda.CUDAGraph()
        collects = gc.isenabled()
        gc.disable()  # freeing an earlier engine's graph would abort the capture
        try:
            # Other threads go on making requests meanwhile.
            with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
                self.output = run()
        finally:
            if collects:
                gc.enable()
        self.replay()

    def replay(self) -> None:
        self._graph.replay()
