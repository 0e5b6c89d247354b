"""How fast a GPU is taken to run. These are shares of its data sheet's figures, not measurements."""

from typing import NamedTuple

import torch

from vltrain.platform.gpus import Gpu

PER_KERNEL, PER_COLLECTIVE = 2e-6, 25e-6  # seconds, however little it has to do
BETWEEN_HOSTS = 25e9  # bytes a second for each GPU: 200 Gbit/s


class Rates(NamedTuple):
    """In operations or bytes a second."""

    matmul: float
    grouped: float
    attention: float
    memory: float
    link: float  # to the other GPUs of a host

    @staticmethod
    def of(gpu: Gpu, dtype: torch.dtype) -> "Rates":
        """On an H100: 700, 500 and 300 TFLOP/s, 2.7 TB/s and 300 GB/s."""
        matmul, grouped, attention = (gpu.peak(dtype) * share / 989 for share in (700, 500, 300))
        return Rates(matmul, grouped, attention, gpu.bandwidth * 2700 / 3350, gpu.link * 2 / 3)
