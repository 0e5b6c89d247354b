"""Process-wide settings for the host's cores, memory and network."""

import ctypes
import mmap
import os
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 65536
_HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None)


def share_cores(ranks_on_host: int) -> None:
    """Launchers leave every rank believing that it owns all cores, and the ranks then spin against each other."""
    if ranks_on_host > 1 and "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // ranks_on_host)))


def choose_interface() -> None:
    """Point gloo at the network that leads to the first host.

    By itself it takes the address of this host's name, which on many systems is loopback.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ or "MASTER_ADDR" not in os.environ:
        return
    try:
        family, kind, _, _, address = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # only looks up the route; nothing is sent
            own = probe.getsockname()[0]
    except OSError:
        return  # the rendezvous reports it
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name


def on_huge_pages(untouched: Tensor) -> Tensor:
    """Filling a large tensor otherwise costs a page fault per 4 KiB, which takes longer than most kernels."""
    if untouched.nbytes >= 2 * _HUGE_PAGE and untouched.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        before = untouched.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(untouched.data_ptr() - before), ctypes.c_size_t(before + untouched.nbytes)
        _LIBC.madvise(*span, mmap.MADV_HUGEPAGE)
    return untouched


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large temporary to the kernel, which costs a page fault per 4 KiB reused."""
    if platform.libc_ver()[0] == "glibc":
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Inside, a CPU's tensors of all sizes share one heap that never shrinks, so only the first step faults pages."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _LIBC.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        reuse_freed_memory()
        _LIBC.malloc_trim(0)
