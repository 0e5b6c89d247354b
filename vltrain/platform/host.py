"""Process-wide settings that matter when the CPU does the arithmetic."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def share_cores(ranks_on_host: int) -> None:
    """Launchers leave every rank believing that it owns all cores, and the ranks then spin against each other."""
    if ranks_on_host > 1 and "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // ranks_on_host)))


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large temporary to the kernel, which costs a page fault per 4 KiB reused."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
