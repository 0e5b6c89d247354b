"""The one place where Triton kernels are started."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **constants: Any) -> None:
    if all(grid):
        kernel[grid](*arguments, **constants)
