"""What this device can do at best, to give rates as shares of it: `python -m benchmarks.support.ceilings`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vltrain.platform.device import DTYPES, choose_dtype, claim_device, describe


class Ceilings(NamedTuple):
    operations: float  # per second, in a large matmul of torch's, in the training dtype
    bandwidth: float  # bytes per second, in a large sum

    def __str__(self) -> str:
        return f"matmul {self.operations / 1e9:,.0f} GFLOP/s, memory {self.bandwidth / 1e9:,.1f} GB/s"


def seconds_of(action: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


def ceilings() -> Ceilings:
    device = claim_device()
    side, dtype = 2048 if device.type == "cpu" else 8192, DTYPES[choose_dtype("auto", torch.bfloat16, device).name]
    square = torch.randn(side, side, dtype=dtype, device=device)
    line = torch.ones(16 * side**2, device=device)
    matmul, read = (min(seconds_of(work) for _ in range(10)) for work in (lambda: square @ square, line.sum))
    return Ceilings(2 * side**3 / matmul, line.nbytes / read)


if __name__ == "__main__":
    print(f"{describe(claim_device())}; {ceilings()}")
