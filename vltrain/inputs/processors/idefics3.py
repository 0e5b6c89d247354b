"""Idefics3 and SmolVLM: square tiles, then the whole image as one more tile."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from transformers.models.idefics3 import image_processing_idefics3 as reference
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.utils import is_torchvision_greater_or_equal

from vltrain.checkpoint.folder import Files, ModelFolder
from vltrain.errors import UserError
from vltrain.inputs.conversation import Part
from vltrain.inputs.processors.base import Arrangement, MediaSettings, Processor, Run, typed_content
from vltrain.inputs.processors.files import ProcessorFiles
from vltrain.inputs.tokenizer import Vocabulary
from vltrain.models.batch import Grid

IMAGE, FENCE, WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
WHOLE_VIEW = f"{FENCE}{WHOLE}{IMAGE}{FENCE}"
MAX_TILES_PER_SIDE = 6  # the vocabulary names no further row or column


def _tile_name(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


class Idefics3Processor(Processor):
    video_type = ""
    placeholders = feature_tokens = (IMAGE,)
    markers = (
        IMAGE,
        FENCE,
        WHOLE,
        *(_tile_name(*divmod(tile, MAX_TILES_PER_SIDE)) for tile in range(MAX_TILES_PER_SIDE**2)),
    )

    def __init__(self, folder: ModelFolder, vocabulary: Vocabulary, settings: MediaSettings) -> None:
        super().__init__(folder, vocabulary, settings)
        assert folder.config.tower
        self.merge, self.patch = folder.config.tower.merge, folder.config.tower.patch_shape[-1]
        self.files = ProcessorFiles(folder, self.video_type)
        self.tile = reference.Idefics3ImageProcessor.from_dict(self.files.image).max_image_size["longest_edge"]
        self.grid = (self.tile // self.patch,) * 2
        self.tile_run = Run(math.prod(self.grid) // self.merge**2)
        if (stated := self.files.general.get("image_seq_len", self.tile_run.length)) != self.tile_run.length:
            raise UserError(
                f"{folder.name}: image_seq_len is {stated}, but a tile gives {self.tile_run.length} tokens."
            )
        if settings.max_image_tokens is not None:
            self._limit_tiles(settings.max_image_tokens)
        # Older torchvision has no Lanczos filter, and would give the model other pixels than it was trained on.
        has_lanczos = is_torchvision_greater_or_equal("0.27")
        kind = reference.Idefics3ImageProcessor if has_lanczos else Idefics3ImageProcessorPil
        self.images = kind.from_dict(self.files.image)

    def _limit_tiles(self, max_tokens: int) -> None:
        tiles = max_tokens // self.tile_run.length
        if tiles < 1:
            raise UserError(
                f"max_image_tokens is {max_tokens}, less than one tile. Raise it to {self.tile_run.length}."
            )
        side = max(1, min(math.isqrt(tiles - 1), MAX_TILES_PER_SIDE, reference.MAX_IMAGE_SIZE // self.tile))
        self.files.update_image(do_resize=True, do_image_splitting=side > 1, size={"longest_edge": side * self.tile})

    def content(self, parts: Sequence[Part]) -> Any:
        return typed_content(parts)

    def arrange_image(self, width: int, height: int) -> Arrangement:
        rows, columns = self._tiling(width, height)
        lines = ("".join(FENCE + _tile_name(row, column) + IMAGE for column in range(columns)) for row in range(rows))
        text, views = "".join(f"{line}\n" for line in lines) + "\n" * bool(rows) + WHOLE_VIEW, rows * columns + 1
        return Arrangement(text, [self.tile_run] * views, (self.grid,) * views)

    def image_patches(self, image: Image.Image, grids: Sequence[Grid]) -> np.ndarray:
        (views,) = self.images([[image]], return_tensors="pt", input_data_format="channels_first")["pixel_values"]
        assert len(views) == len(grids), f"{image.size} gave {len(views)} tiles where its header promised {len(grids)}"
        return self.patches(views)

    def patches(self, views: torch.Tensor) -> np.ndarray:
        pattern = "n c (h a y) (w b x) -> (n h w a b) (c y x)"
        return rearrange(views, pattern, a=self.merge, b=self.merge, y=self.patch, x=self.patch).numpy()

    def _tiling(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tiles, or zeros for an image that isn't split."""
        if not self.images.do_image_splitting:
            return 0, 0
        if self.images.do_resize:
            shape_only = torch.empty(height, width, device="meta")
            height, width = reference.get_resize_output_image_size(shape_only, self.images.size["longest_edge"])
        # The long side is stretched to whole tiles, and the short side follows it before it is rounded up in turn.
        long = math.ceil(max(width, height) / self.tile)
        aspect = width / height
        short = math.ceil(int(long * self.tile / aspect if width >= height else long * self.tile * aspect) / self.tile)
        return (0, 0) if long == 1 else (short, long) if width >= height else (long, short)

    def export_files(self) -> Files:
        return self.files.contents
