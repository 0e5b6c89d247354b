"""A record's boxes, written as its model takes them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from vltrain.errors import UserError
from vltrain.inputs.boxes import LISTED, Frame, numbers_in
from vltrain.inputs.conversation import Turn, sources
from vltrain.inputs.media.images import ImageSource
from vltrain.inputs.processors.base import Processor

_OBJECTS = '{"ref": ["name", ...], "bbox": [[x1, y1, x2, y2], ...]}'
_SLOTS = re.compile("<ref-object>|<bbox>")


def with_boxes(turns: Sequence[Turn], objects: Any, in_text: bool, processor: Processor) -> list[Turn]:
    """Fills in ms-swift's `objects`. If `in_text`, the lists of coordinates that the text has are converted too."""
    frames = [processor.frame(each) for each in sources(turns) if isinstance(each, ImageSource)]
    waiting = _written(objects, frames, processor) if objects else {}

    def fill(slot: re.Match[str]) -> str:
        if (text := next(waiting[slot[0]], None)) is None:
            raise UserError(f"the messages have more {slot[0]} tags than the objects give. Give one for each.")
        return text

    def convert(listed: re.Match[str]) -> str:
        if len(frames) > 1:
            raise UserError("a box in the text may be of any of the images. Give it under objects, with an image_id.")
        return listed["key"] + str(frames[0].to_model(numbers_in(listed["numbers"])))

    def rewritten(text: str) -> str:
        text = LISTED.sub(convert, text) if in_text and frames else text
        return _SLOTS.sub(fill, text) if waiting else text

    turns = [
        replace(turn, parts=tuple(rewritten(p) if isinstance(p, str) else p for p in turn.parts)) for turn in turns
    ]
    for tag, left in waiting.items():
        if next(left, None) is not None:
            raise UserError(f"the messages have fewer {tag} tags than the objects give. Give one for each.")
    return turns


def _written(objects: Any, frames: Sequence[Frame], processor: Processor) -> dict[str, Iterator[str]]:
    try:
        names, boxes, kind = objects.get("ref") or [], objects.get("bbox") or [], objects.get("bbox_type") or "real"
        if unread := objects.keys() - {"ref", "bbox", "bbox_type", "image_id"}:
            raise UserError(f'"{min(unread)}" in objects is not read. Write them as {_OBJECTS}, or remove them.')
        if kind not in ("real", "norm1"):
            raise UserError(f"the bbox_type is {kind!r}. Give real for pixels, or norm1 for fractions.")
        written = []
        for box, image in zip(boxes, objects.get("image_id") or [0] * len(boxes), strict=True):
            if not 0 <= image < len(frames):
                raise UserError(f"a box is for image {image}, counted from 0, of {len(frames)}. Correct image_id.")
            frame = frames[image]._replace(pixels=(1, 1)) if kind == "norm1" else frames[image]
            written.append(processor.box_style.written(frame.to_model(list(map(float, box)))))
        if not isinstance(names, list):
            raise TypeError
        return {
            "<ref-object>": iter([processor.box_style.name.format(name) for name in names]),
            "<bbox>": iter(written),
        }
    except UserError:
        raise
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"the objects can't be read. Write them as {_OBJECTS}.") from None
