"""Small copies of the validation records' images."""

import base64
import io
from functools import cached_property
from itertools import accumulate

from PIL import Image

from vltrain.data.dataset import Dataset
from vltrain.errors import UserError
from vltrain.inputs.conversation import sources
from vltrain.inputs.media.images import ImageSource
from vltrain.inputs.media.videos import FrameList, VideoFile
from vltrain.training.report.rows import Place, Row, place_of

SHOWN_RECORDS, SHOWN_MEDIA = 200, 4
_SIDE, _READABLE_SIDE, _READABLE_IMAGES = 384, 1024, 50


class Thumbnails:
    def __init__(self, dataset: Dataset | None) -> None:
        self._dataset = dataset
        self._urls: dict[tuple[Place, int, int], list[str]] = {}

    @cached_property
    def _indices(self) -> dict[Place, int]:
        records = map(self._dataset.record, range(len(self._dataset))) if self._dataset else ()
        return {(str(record.file), record.line, record.entry): index for index, record in enumerate(records)}

    def images(self, place: Place, count: int, side: int = _SIDE) -> list[Image.Image]:
        """Of the record's first `count` images and videos. A video gives its first frame."""
        if not count or not self._dataset or (index := self._indices.get(place)) is None:
            return []
        try:
            media = sources(self._dataset.reader.as_written(self._dataset.record(index)))[: min(count, SHOWN_MEDIA)]
            images = [
                each.load() if isinstance(each, ImageSource) else next(each.frames([0]))
                for each in media
                if isinstance(each, ImageSource | VideoFile | FrameList)
            ]
        except UserError:  # they have moved since
            return []
        for image in images:
            image.thumbnail((side, side))
        return images

    def urls(self, rows: list[Row]) -> list[list[str]]:
        """For each row. The first ones are large enough for a scan to be read."""
        totals = accumulate(min(len(row["media"]), SHOWN_MEDIA) for row in rows)
        sides = [_READABLE_SIDE if total <= _READABLE_IMAGES else _SIDE for total in totals]
        keys = [(place_of(row), len(row["media"]), side) for row, side in zip(rows, sides, strict=True)]
        self._urls = {key: self._urls.get(key) or list(map(_url, self.images(*key))) for key in keys}
        return [self._urls[key] for key in keys]


def _url(image: Image.Image) -> str:
    image.save(content := io.BytesIO(), "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
