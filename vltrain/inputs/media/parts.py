"""A message's image or video part, as the sources that it stands for."""

import base64
import binascii
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
from PIL import Image

from vltrain.errors import UserError
from vltrain.inputs.media.access import MAX_LISTED_FRAMES, MediaAccess
from vltrain.inputs.media.embeddings import ImageEmbeddings
from vltrain.inputs.media.images import MAX_PIXELS, ImageSource
from vltrain.inputs.media.selection import PAGE_KEYS, SPAN_KEYS, page_numbers, span_of
from vltrain.inputs.media.suffixes import find_media
from vltrain.inputs.media.timeline import TimeSpan
from vltrain.inputs.media.videos import FrameList, VideoFile

Source = ImageSource | ImageEmbeddings | VideoFile | FrameList
Origin = Path | MediaAccess  # the folder that paths are relative to, or what a client of the server may name and send

PART_KINDS = {
    **dict.fromkeys(("image", "image_url", "image_embeds", "file"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
LOW_DETAIL_SIDE = 512
_CONTENT_KEYS = ("url", "path", "file_data")
# Other tools read these from a part. Passing over them would show the model something else than the user meant.
_PART_SETTINGS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"),
    *("fps", "sample_fps", "nframes", "num_frames", "min_frames", "max_frames", "file_id", "bit_depth"),
)
# Each is used or refused.
PART_KEYS = frozenset({"type", "detail", *_CONTENT_KEYS, *PART_KINDS, *_PART_SETTINGS, *SPAN_KEYS, *PAGE_KEYS})
_FRAMES_URL = re.compile("data:video/(?:jpeg|png);base64,")


class ImageInMemory(str):
    """Passes for a data URL among a record's fields, which spares encoding its pixels."""

    image: Image.Image

    def __new__(cls, image: Image.Image) -> Self:
        text = super().__new__(cls, f"data:;base64,<image in memory at {id(image):x}>")
        text.image = image
        return text


def content_of(part: Mapping[str, Any]) -> Any:
    """None if the part only marks the place of one of a record's media."""
    return next((part[key] for key in (part["type"], *_CONTENT_KEYS) if part.get(key) is not None), None)


def read_part(part: Mapping[str, Any], origin: Origin) -> list[Source]:
    """Of a part whose type is among `PART_KINDS`. A document gives a source for each page."""
    if part["type"] == "image_embeds":
        return [ImageEmbeddings(part)]
    kind, value = PART_KINDS[part["type"]], content_of(part)
    if isinstance(value, Mapping):
        part = {**part, **{key: each for key, each in value.items() if each is not None}}
        value = next((value[key] for key in (kind, *_CONTENT_KEYS) if value.get(key) is not None), value)
    settings = {key: part[key] for key in _PART_SETTINGS if part.get(key) is not None}
    if "file_id" in settings and isinstance(value, Mapping):
        raise UserError("a file_id names an upload, and none are kept. Send the file as a data URL in file_data.")
    settings.pop("file_id", None)
    if part.get("detail") not in (None, "auto", "high", "original", "low" if kind == "image" else None):
        raise UserError("the detail must be auto, high, original or, for an image, low.")
    sources: list[Source]
    if kind == "image":
        settings |= {key: part[key] for key in ("video_start", "video_end") if part.get(key) is not None}
        if part["type"] == "file" and part.get("file_data") == value and ":" not in str(value)[:12]:
            value = f"data:;base64,{value}"
        max_side = LOW_DETAIL_SIDE if part.get("detail") == "low" else None
        image = _image(value, origin, max_side, page_numbers(part))
        image.bit_depth = _bit_depth(settings)
        sources = [*image.pages()]
    else:
        sources = [video := _video(value, origin, span_of(part))]
        if isinstance(video, FrameList):
            video.fps, bits = _frame_rate(settings), _bit_depth(settings)
            for frame in video.images:
                frame.bit_depth = bits
    if settings:
        raise UserError(
            f"the part sets {next(iter(settings))} for one {kind}, which is not supported. Remove it: the recipe's "
            "media settings apply to all."
        )
    return sources


def _bit_depth(settings: dict[str, Any]) -> int | None:
    bits = settings.pop("bit_depth", None)
    if bits is not None and bits not in range(8, 33):
        raise UserError(f"the bit_depth is {bits!r:.60}. Give a number of bits from 8 to 32.")
    return bits and int(bits)


def _frame_rate(settings: dict[str, Any]) -> float | None:
    """Of a list of frames. qwen-vl-utils calls it sample_fps."""
    fps = settings.pop("sample_fps" if "sample_fps" in settings else "fps", None)
    if fps is not None and (isinstance(fps, bool) or not isinstance(fps, int | float) or not 1e-3 <= fps <= 1e3):
        raise UserError("the fps must be a number from 0.001 to 1000.")
    return fps


def _video(value: Any, origin: Origin, span: TimeSpan) -> VideoFile | FrameList:
    if isinstance(value, str) and (prefix := _FRAMES_URL.match(value)):
        _check_frames(value[prefix.end() :].count(",") + 1, origin)
        value = [f"data:;base64,{frame}" for frame in value[prefix.end() :].split(",")]
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 4 and value.shape[-1] == 3:
        value = list(map(Image.fromarray, value))
    if isinstance(value, list | tuple) and value:
        _check_frames(len(value), origin)
        return FrameList([_image(frame, origin) for frame in value], span=span)
    return VideoFile(file_of("video", value, origin), span)


def _check_frames(count: int, origin: Origin) -> None:
    if isinstance(origin, MediaAccess) and count > MAX_LISTED_FRAMES:
        raise UserError(f"a video is given as {count} frames, and the limit is {MAX_LISTED_FRAMES}. Send fewer.")


def _image(value: Any, origin: Origin, max_side: int | None = None, pages: Sequence[int] = ()) -> ImageSource:
    value = value.image if isinstance(value, ImageInMemory) else value
    data = value if isinstance(value, Image.Image) else file_of("image", value, origin)
    return ImageSource(data, origin.max_pixels if isinstance(origin, MediaAccess) else MAX_PIXELS, max_side, pages)


def file_of(kind: str, value: Any, origin: Origin) -> Path | bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str | Path) or not str(value):
        raise UserError(f"the {kind} is given as {str(value)[:60]!r}. Give a path or a data URL.")
    text = str(value)
    if text.startswith("data:"):
        try:
            return base64.b64decode("".join(text.partition(";base64,")[2].split()), validate=True)
        except (binascii.Error, ValueError):
            raise UserError(f"the {kind}'s data URL is not valid base64. Encode it again.") from None
    if isinstance(origin, MediaAccess):
        if re.search("#(t|page)=", text):  # which a browser honours, and a fetch drops
            raise UserError(f"the {kind}'s URL chooses a part after #. Give video_start and video_end, or page.")
        return origin.read(text)
    if re.match(r"https?://", text, re.IGNORECASE):
        raise UserError(f"the {kind} {text[:80]} is not fetched. Download it and give its path.")
    return find_media(origin, unquote(text[7:]) if text.startswith("file://") else text, kind)
