"""One rotary embedding: a table says which position axis turns each frequency."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    """Float32 tables for one batch, [T, 1, D]. `sin` carries the sign of its half."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """Turn the channel pairs (i, i + D/2) of x [T, H, D]."""
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin).to(x.dtype)


@dataclass(frozen=True)
class Rotary:
    """Plain data rather than buffers, which DeepSpeed would round to the training dtype."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    magnitude: float = 1.0

    def at(self, positions: Tensor) -> Rotation:
        """positions: [axes, T]."""
        frequencies, axes = _tables(self, positions.device)
        angles = (positions[axes].T.float() * frequencies)[:, None]
        cos, sin = angles.cos() * self.magnitude, angles.sin() * self.magnitude
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


@cache
def _tables(rotary: Rotary, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.tensor(rotary.frequencies, dtype=torch.float32, device=device), torch.tensor(
        rotary.axes, device=device
    )


def base_frequencies(theta: float, channels: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels)
