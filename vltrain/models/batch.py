"""What a forward pass takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vltrain.platform.transfer import send

Grid = tuple[int, int]
"""Rows and columns of patches in one view: an image, a tile or a group of frames. Attention stays within a view."""


@dataclass
class Media:
    """One image or video, as the vision tower takes it."""

    key: str  # covers the content and everything done to it
    grids: tuple[Grid, ...]
    tokens: int
    values: np.ndarray | Tensor | Callable[[], np.ndarray]  # patches [P, values per patch], or how to decode them
    encoded: bool = False  # the values are already features [tokens, width]

    def load(self) -> np.ndarray | Tensor:
        if callable(self.values):
            self.values = self.values()
        return self.values


@dataclass(frozen=True)
class Batch:
    """Sequences packed end to end, without padding."""

    tokens: Tensor  # [T]
    positions: Tensor  # [3, T]
    lengths: Sequence[int]
    starts: Sequence[int]  # where each segment begins in its own sequence
    rows: Tensor  # the tokens whose output is wanted
    media: Sequence[Media]
    media_rows: Tensor  # token `media_rows[i]` is replaced by...
    feature_rows: Tensor  # ...row `feature_rows[i]` of the media's features, laid end to end

    def to(self, device: torch.device) -> "Batch":
        moved = {name: send(value, device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]
