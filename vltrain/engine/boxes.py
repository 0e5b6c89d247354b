"""The public helper for boxes."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.inputs.boxes import Frame
from vltrain.inputs.media.images import ImageSource
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import MediaSettings
from vltrain.platform.paths import typed_path

Picture = str | Path | bytes | Image.Image


class Boxes:
    """Converts between a model's coordinates and an upright image's own pixels. It loads no weights.

    Give `max_image_tokens` only if the server was given it too.
    """

    def __init__(self, model: str | Path, max_image_tokens: int | None = None) -> None:
        self._processor = Pipeline(OpenedModel(model).folder, MediaSettings(max_image_tokens)).processor

    def to_pixels(self, answer: str, image: Picture) -> list[tuple[float, ...]]:
        """The answer's boxes, as left, top, right and bottom, and its points, in the order in which it has them."""
        return list(map(self._frame(image).to_pixels, self._processor.box_style.found_in(answer)))

    def to_model(self, box: Sequence[float], image: Picture) -> str:
        """A box or a point as training writes it, for a prompt."""
        return self._processor.box_style.written(self._frame(image).to_model(box))

    def _frame(self, image: Picture) -> Frame:
        return self._processor.frame(ImageSource(typed_path(image) if isinstance(image, str | Path) else image))
