"""One rotary embedding: a table says which position axis turns each frequency."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from vltrain.platform.transfer import send


class Rotation(NamedTuple):
    """Float32 tables for one batch, [T, D/2]."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class Rotary:
    """Plain data rather than buffers, which DeepSpeed would round to the training dtype."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    magnitude: float = 1.0

    def at(self, positions: Tensor) -> Rotation:
        """positions: [axes, T]."""
        frequencies, axes = _tables(self, positions.device)
        angles = positions.T.index_select(1, axes) * frequencies
        return Rotation(angles.cos() * self.magnitude, angles.sin() * self.magnitude)


@cache
def _tables(rotary: Rotary, device: torch.device) -> tuple[Tensor, Tensor]:
    return send(torch.tensor(rotary.frequencies, dtype=torch.float32), device), send(torch.tensor(rotary.axes), device)


def base_frequencies(theta: float, channels: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels)
