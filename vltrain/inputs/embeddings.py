"""An image's features, computed beforehand, in place of its pixels."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from vltrain.errors import UserError

_MOST_PATCHES_PER_TOKEN = 64


class ImageEmbeddings:
    """The features alone don't say how to lay them out, so the image's size or its grid of patches comes with them."""

    kind = "image"

    def __init__(self, part: Mapping[str, Any]) -> None:
        fields = part["image_embeds"] if isinstance(part.get("image_embeds"), Mapping) else part
        features = fields.get("image_embeds")
        if not isinstance(features, torch.Tensor | np.ndarray) or features.ndim < 2:
            raise UserError("image_embeds must be a tensor [tokens, width], given through the Python API.")
        self.features = torch.as_tensor(features).detach().to("cpu", torch.float32, copy=True).flatten(0, -2).numpy()
        if not np.isfinite(self.features).all():
            raise UserError("image_embeds holds a value that is not finite. Compute them again.")
        size, grid = _whole_numbers(fields, "image_sizes", 2), _whole_numbers(fields, "image_grid_thw", 3)
        if (size is None) == (grid is None) or (grid and grid[0] != 1):
            raise UserError(
                "image_embeds needs either image_sizes [width, height] or image_grid_thw [1, rows, columns]."
            )
        if grid and grid[1] * grid[2] > _MOST_PATCHES_PER_TOKEN * len(self.features):
            raise UserError(f"image_grid_thw is {grid}, far too large for {len(self.features)} embeddings.")
        self.size = (size[0], size[1]) if size else None
        self.grid = (grid[1], grid[2]) if grid else None

    def __str__(self) -> str:
        return "<image embeddings>"

    def check(self) -> None:
        """They were checked when they were given."""

    def digest(self) -> bytes:
        return hashlib.sha256(b"embeddings" + self.features.tobytes()).digest()


def _whole_numbers(fields: Mapping[str, Any], name: str, count: int) -> list[int] | None:
    if fields.get(name) is None:
        return None
    try:
        values = torch.as_tensor(fields[name]).flatten().tolist()
    except (TypeError, ValueError, RuntimeError):
        values = []
    if len(values) != count or not all(type(value) is int and 0 < value < 2**20 for value in values):
        raise UserError(f"{name} must be {count} positive whole numbers, for one image.")
    return values
