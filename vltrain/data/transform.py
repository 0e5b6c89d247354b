"""A user's function that changes a training record each time that it is used."""

import random
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.data.records.fields import parse_fields, structured
from vltrain.data.records.media import media_value
from vltrain.data.records.record import Record
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import sources
from vltrain.inputs.media.images import ImageSource
from vltrain.inputs.media.parts import PART_KINDS, ImageInMemory, file_of
from vltrain.inputs.media.suffixes import find_media

NO_RECORD = "It must return the record, as a dict."
_MEDIA_FIELDS = ("images", "videos", "rejected_images", "rejected_videos")


@dataclass(frozen=True)
class Transform:
    name: str
    function: Callable[[dict[str, Any], random.Random], Any]
    digest: str  # of its file
    seed: int

    def item(self, dataset: Dataset, index: int, step: int) -> Item:
        record, own = dataset.record(index), {path for path, _ in dataset.stamps(index)}
        with located(record.where):
            given = _for_user(record, own, dataset.pipeline.processor.settings.bit_depth)
            result = self._call(given, random.Random(f"{self.seed} {step} {index}"))
            with located(f"after {self.name}"):
                changed = replace(record)
                vars(changed)["given"] = _as_given(result)  # it has no text, since JSON can't hold its images
                parsed = dataset.reader.parse(changed)
                for source in sources(parsed.turns):
                    if (
                        isinstance(source, ImageSource)
                        and isinstance(source.data, Path)
                        and str(source.data) not in own
                    ):
                        source.check()
                        source.data = source.data.read_bytes()  # the next call may write to the same file
                return dataset.reader.encode(parsed)

    def require_a_result(self, dataset: Dataset, indices: Sequence[int]) -> None:
        """Where bad records are skipped, a broken function would let the run go through its steps and learn nothing."""
        faults = []
        for index in indices:
            try:
                self.item(dataset, index, 1)
                return
            except UserError as fault:
                faults.append(fault)
        raise UserError(f"{self.name} fails on all {len(faults)} records that were tried. The first: {faults[0]}")

    def _call(self, record: dict[str, Any], rng: random.Random) -> Mapping[str, Any]:
        try:
            result = self.function(record, rng)
        except (Exception, SystemExit) as error:  # it is the user's code
            frames = traceback.extract_tb(error.__traceback__)[1:2]
            place = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames)
            raise UserError(f"{self.name} raised {error!r:.300}{place}. Correct it, or the record.") from None
        if not isinstance(result, Mapping):
            returned = "None" if result is None else f"a {type(result).__name__}"
            raise UserError(f"{self.name} returned {returned}. {NO_RECORD}")
        return result


def _for_user(record: Record, paths: Collection[str], bit_depth: int | None) -> dict[str, Any]:
    """A copy of its fields, in which the `paths` of its media are absolute, and embedded images are Pillow's."""
    fields = record.fields
    keys = {fields.key_of[name] for name in _MEDIA_FIELDS if name in fields.key_of}
    keys |= {key for name in _MEDIA_FIELDS for key in fields.joined.get(name, {}).values()}

    def opened(value: Any) -> Any:
        """None unless it is a file of the record's, or an embedded image."""
        with suppress(UserError):
            content = file_of("image", media_value(value), fields.folder)
            if isinstance(content, Path):
                content = find_media(Path(), str(content), "video")
                return str(content.absolute()) if str(content) in paths else None
            source = ImageSource(content)
            source.bit_depth = bit_depth
            return None if source.is_pdf else source.load()
        return None

    def walked(value: Any, is_media: bool) -> Any:
        if isinstance(value, list):
            return [walked(each, is_media) for each in value]
        is_file = isinstance(value, str) or (isinstance(value, dict) and value.keys() <= {"bytes", "path"})
        if is_media and is_file and (found := opened(value)):
            return found
        if not isinstance(value, dict):
            return value
        is_media |= str(value.get("type")) in PART_KINDS
        return {key: walked(each, is_media) for key, each in value.items()}

    given = parse_fields(record.text)
    given |= {key: str(given[key]) for key in keys if type(given.get(key)) is int}  # an id
    keys_of_lists = keys | {fields.key_of.get("messages")}
    return {key: walked(structured(each) if key in keys_of_lists else each, key in keys) for key, each in given.items()}


def _as_given(value: Any, depth: int = 0) -> Any:
    """As a file's record would have it."""
    if depth > 100:
        raise UserError("the record holds itself. Return plain lists and dicts.")
    if isinstance(value, Image.Image):
        return ImageInMemory(value)
    if isinstance(value, Mapping):
        return {str(key): _as_given(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_given(each, depth + 1) for each in value]
    if isinstance(value, np.generic | Path):
        return str(value) if isinstance(value, Path) else value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"the record holds a {type(value).__name__}. Use text, numbers, lists and dicts, and for an image a path or "
        "a PIL image."
    )
