"""Casting tuned weights to 16 bits without losing what training added.

A published weight is a 16-bit value, and a short run moves it by less than half the gap to the next one. Rounding to
the nearest would put it back. Stochastic rounding keeps the update on average, whichever output is looked at.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

_AT_ONCE = 1 << 18  # values, which then stay in the cache
_DRAWS = 1 << 16
_BINS, _EVEN_ENOUGH = 16, 22  # a chi-squared test, in which a false alarm costs only a little noise


def narrowed(values: Tensor, dtype: torch.dtype, name: str, is_tuned: bool = False) -> Tensor:
    """A whole tensor on the CPU, in `dtype`. Its `name` is the seed, so the result is repeatable.

    Unless it is known that it `is_tuned`, its values tell.
    """
    flat = values.detach().reshape(-1)
    if dtype.itemsize != 2 or values.dtype == dtype or not (is_tuned or _looks_tuned(flat, dtype)):
        return values.to(dtype)
    result = torch.empty(len(flat), dtype=dtype)
    bits = np.random.PCG64(int.from_bytes(hashlib.sha256(name.encode()).digest()))
    for source, target in zip(flat.split(_AT_ONCE), result.split(_AT_ONCE), strict=True):
        draws = bits.random_raw(-(-len(source) // 4)).view(np.uint16)[: len(source)].astype(np.float32)
        nearest, other, distance = _neighbours(source, dtype)
        torch.where(distance.mul_(_DRAWS) > torch.from_numpy(draws).add_(0.5), other, nearest, out=target)
    return result.view(values.shape)


def _neighbours(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Each value's nearest in `dtype`, the one on its other side, and how far across that gap it lies."""
    nearest = values.to(dtype)
    offset = values.float() - (wide := nearest.float())
    outwards = (offset.view(torch.int32) ^ wide.view(torch.int32)).bitwise_right_shift_(31).bitwise_or_(1)  # 1 or -1
    other = (nearest.view(torch.int16) + outwards.short()).view(dtype)
    return nearest, other, offset.div_(other.float().sub_(wide))


def _looks_tuned(values: Tensor, dtype: torch.dtype) -> bool:
    """Weights that never were 16-bit values lie evenly over the gaps. The nearest is unbiased for those, and closer."""
    distance = _neighbours(values[:: len(values) // _AT_ONCE | 1], dtype)[2].nan_to_num_(0, 0, 0)
    if not distance.any():
        return False
    counts = distance.histc(_BINS, 0, 0.5)
    return bool((counts - counts.mean()).square().sum() > _EVEN_ENOUGH * counts.mean())
