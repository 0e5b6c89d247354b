"""Copies between the host and a device for which neither waits."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

_WORTH_A_STREAM = 1 << 20  # bytes


def send(values: Tensor | np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy from memory that isn't pinned would wait until the GPU has done all that is queued."""
    tensor = torch.as_tensor(values)
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device, dtype)
    pinned = tensor.contiguous().pin_memory()  # torch can't pin an expanded tensor
    if tensor.nbytes < _WORTH_A_STREAM:
        return pinned.to(device, non_blocking=True).to(dtype or tensor.dtype)
    # The host runs ahead, so on a stream of its own the copy overlaps the kernels that were queued before it.
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        sent = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    sent.record_stream(computing)
    return sent.to(dtype or tensor.dtype)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def fetch(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. Calling the result waits for it, but not for what has been queued since."""
    if not tensor.is_cuda:
        at_hand = tensor.cpu()
        return lambda: at_hand
    copy, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        arrived.synchronize()
        return copy

    return wait
