"""An image's features, computed beforehand, in place of its pixels."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from vltrain.errors import UserError

_MOST_PATCHES_PER_TOKEN = 64
_FIELDS = ("image_embeds", "image_sizes", "image_grid_thw")


class ImageEmbeddings:
    """The features alone don't say how to lay them out, so the image's size or its grid of patches comes with them."""

    kind = "image"

    def __init__(self, part: Mapping[str, Any]) -> None:
        fields = part["image_embeds"] if isinstance(part.get("image_embeds"), Mapping) else part
        fields = _decoded({name: fields[name] for name in _FIELDS if fields.get(name) is not None})
        features = fields.get("image_embeds")
        if not isinstance(features, torch.Tensor | np.ndarray) or features.ndim < 2:
            raise UserError("image_embeds must be a tensor [tokens, width], or a safetensors file of one in base64.")
        if not (features := torch.as_tensor(features)).is_floating_point() or not features.numel():
            raise UserError(
                f"image_embeds must hold floating-point numbers, but is {features.dtype} {list(features.shape)}."
            )
        self.features = features.detach().to("cpu", torch.float32, copy=True).flatten(0, -2).numpy()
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


def _decoded(fields: dict[str, Any]) -> dict[str, Any]:
    """A string is a safetensors file in base64. It holds that field alone, or several under their names."""
    for name, text in [(name, value) for name, value in fields.items() if isinstance(value, str)]:
        try:
            tensors = safetensors.torch.load(base64.b64decode(text, validate=True))
        except Exception:  # base64, the file's header and torch each fail in their own way
            raise UserError(
                f"{name} is not a safetensors file in base64. Write it with safetensors.torch.save; what torch.save "
                "writes can run code, and is never read."
            ) from None
        if len(tensors) == 1:
            tensors = {name: next(iter(tensors.values()))}
        if name not in tensors or tensors.keys() - set(_FIELDS):
            raise UserError(f"the file in {name} must hold one tensor, or tensors named {', '.join(_FIELDS)}.")
        fields |= tensors
    return fields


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
