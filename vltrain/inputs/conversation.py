"""Messages as users write them, turned into typed turns."""

import base64
import binascii
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from vltrain.errors import UserError, located, suggestion
from vltrain.inputs.media.access import MAX_LISTED_FRAMES, MediaAccess
from vltrain.inputs.media.embeddings import ImageEmbeddings
from vltrain.inputs.media.images import MAX_PIXELS, ImageSource
from vltrain.inputs.media.videos import FrameList, VideoFile
from vltrain.inputs.tokenizer import check_text
from vltrain.inputs.tools import read_calls
from vltrain.platform.paths import find_path

Source = ImageSource | ImageEmbeddings | VideoFile | FrameList
Part = str | Source

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_PART_KINDS = {"image": "image", "image_url": "image", "image_embeds": "image", "video": "video", "video_url": "video"}
_TEMPLATE_FIELDS = ("name", "tool_call_id", "reasoning_content", "reasoning")
LOW_DETAIL_SIDE = 512
# Other tools read these from a part. Passing over them would show the model something else than the user meant.
_PART_SETTINGS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_width", "resized_height"),
    *("fps", "nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"),
)
_FRAMES_URL = re.compile("data:video/(?:jpeg|png);base64,")


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[Part, ...]
    trained: bool = True  # only ever applies to an assistant's turn
    fields: Mapping[str, Any] = field(default_factory=dict)  # more for the template, such as tool_calls
    tools: Sequence[Mapping[str, Any]] = ()  # on a record's first turn: those that the whole conversation has
    is_from_record: bool = field(default=False, compare=False)  # on a first turn: it has all the defaults that it gets

    @cached_property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


Conversation = Sequence[Turn]


def sources(conversation: Conversation) -> list[Source]:
    return [part for turn in conversation for part in turn.parts if not isinstance(part, str)]


def media_contents(media: Sequence[Source]) -> list[Path | bytes]:
    """Each file that they are made of, on the disk or inline."""
    members = (each for source in media for each in getattr(source, "images", [source]))
    return [member.data for member in members if isinstance(getattr(member, "data", None), Path | bytes)]


def parse_conversation(
    messages: Any, origin: Path | MediaAccess, attached: Mapping[str, Sequence[Any]] | None = None
) -> list[Turn]:
    """`origin` is the folder that paths are relative to, or else what a client of the server may name and send.

    `attached` holds a record's media by kind. For those kinds a tag such as `<image>` in a question, or a typed part
    with no content, stands for the next one. Media that nothing refers to open the first user turn.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError('messages must be a list with at least one {"role": ..., "content": ...} object.')
    if isinstance(origin, MediaAccess):
        origin.check_counts(Counter(_kinds(messages)))
    reader = _Reader(origin, attached or {})
    turns = [reader.turn(message, number) for number, message in enumerate(messages, 1)]
    unplaced: list[Part] = []
    for kind, waiting in reader.waiting.items():
        if waiting and len(waiting) < reader.counts[kind]:
            raise reader.mismatch(kind, "fewer")
        unplaced += [reader.source(kind, value) for value in waiting]
    if unplaced:
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            raise UserError("there are media but no user turn to show them in. Add one.")
        turns[first] = replace(turns[first], parts=(*unplaced, *turns[first].parts))
    return turns


def has_media(messages: Any) -> bool:
    """Of messages that haven't been read yet."""
    return any(_kinds(messages))


def _kinds(messages: Any) -> Iterator[str]:
    for message in messages if isinstance(messages, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        for part in content if isinstance(content, list | tuple) else ():
            if isinstance(part, Mapping) and isinstance(name := part.get("type"), str) and name in _PART_KINDS:
                yield _PART_KINDS[name]


class _Reader:
    def __init__(self, origin: Path | MediaAccess, attached: Mapping[str, Sequence[Any]]) -> None:
        self.origin, self.access = origin, origin if isinstance(origin, MediaAccess) else None
        self.waiting = {kind: deque(values) for kind, values in attached.items()}
        self.counts = {kind: len(values) for kind, values in attached.items()}

    def turn(self, message: Any, number: int) -> Turn:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise UserError(f'message {number} has no role. Write it as {{"role": ..., "content": ...}}.')
        role = _ROLES.get(message["role"].strip().lower())
        if role is None:
            raise UserError(
                f"message {number} has the unknown role '{message['role']}'. {suggestion(message['role'], _ROLES)}"
            )
        if message.get("function_call"):
            raise UserError(f"message {number} holds a function_call, which is not supported. Use tool_calls.")
        if message.get("audio"):
            raise UserError(f"message {number} holds audio, which no supported model takes. Send its transcript.")
        fields: dict[str, Any] = {key: message[key] for key in _TEMPLATE_FIELDS if isinstance(message.get(key), str)}
        if message.get("tool_calls"):
            if role != "assistant":
                raise UserError(f"message {number} holds tool_calls, which only an assistant's turn may.")
            with located(f"message {number}"):
                fields["tool_calls"] = read_calls(message["tool_calls"])
        may_be_null = role == "assistant" and isinstance(message.get("tool_calls"), list | tuple)
        content = "" if may_be_null and message.get("content") is None else message.get("content")
        if isinstance(content, str):
            parts = self._split_at_tags(content) if role != "assistant" else [content]
        elif isinstance(content, list | tuple):
            parts = [self._part(part, number) for part in content]
        else:
            raise UserError(
                f"the content of message {number} is {content!r}. Give a string, in quotes, or a list of parts."
            )
        if role == "assistant" and not all(isinstance(part, str) for part in parts):
            raise UserError(f"message {number} has media in an assistant's turn. Move them to a user's turn.")
        flags = [message[key] for key in ("weight", "loss") if message.get(key) is not None]
        if any(flag not in (0, 1) for flag in flags):
            raise UserError(f"the weight or loss of message {number} must be 0, 1, false or true.")
        turn = Turn(role, tuple(parts), all(flags), fields)
        if not turn.text.isascii():
            with located(f"message {number}"):
                check_text(turn.text)
        return turn

    def _split_at_tags(self, text: str) -> list[Part]:
        if not self.waiting:
            return [text]
        pieces = re.split(f"<({'|'.join(self.waiting)})>", text)
        return [self._next(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece]

    def _part(self, part: Any, number: int) -> Part:
        name = part.get("type") if isinstance(part, Mapping) else None
        if name == "text" and isinstance(part.get("text"), str):
            return str(part["text"])
        if name == "image_embeds":
            return ImageEmbeddings(part)
        if isinstance(name, str) and "audio" in name:
            raise UserError(f"message {number} holds audio, which no supported model takes. Send its transcript.")
        if not isinstance(name, str) or name not in _PART_KINDS:
            known = ", ".join(_PART_KINDS)
            raise UserError(
                f"message {number} has a part of type {name!r} that can't be read. Use text (a string), {known}."
            )
        value = next((part[key] for key in (name, "url", "path") if part.get(key) is not None), None)
        if isinstance(value, Mapping) and "url" in value:
            part, value = {**part, **value}, value["url"]
        source = self._next(_PART_KINDS[name]) if value is None else self.source(_PART_KINDS[name], value)
        if part.get("detail") not in (None, "auto", "high", "original"):
            if part["detail"] != "low" or not isinstance(source, ImageSource):
                raise UserError(f"the detail in message {number} must be auto, high, original or, for an image, low.")
            source.max_side = LOW_DETAIL_SIDE
        settings = {key: part[key] for key in _PART_SETTINGS if part.get(key) is not None}
        if isinstance(source, FrameList) and "fps" in settings:
            source.fps = settings.pop("fps")
            if isinstance(source.fps, bool) or not isinstance(source.fps, int | float) or not 1e-3 <= source.fps <= 1e3:
                raise UserError(f"the fps in message {number} must be a number from 0.001 to 1000.")
        if settings:
            raise UserError(
                f"message {number} sets {next(iter(settings))} for one {source.kind}, which is not supported. Remove "
                "it: the recipe's media settings apply to all."
            )
        return source

    def _next(self, kind: str) -> Source:
        if not self.waiting.get(kind):
            raise self.mismatch(kind, "more")
        return self.source(kind, self.waiting[kind].popleft())

    def mismatch(self, kind: str, comparison: str) -> UserError:
        return UserError(
            f"the messages have {comparison} <{kind}> tags or empty {kind} parts than the {self.counts.get(kind, 0)} "
            f"{kind}(s) given. Give one for each; to keep a tag as text, put it in a part of type text."
        )

    def source(self, kind: str, value: Any) -> Source:
        if kind == "image":
            return self._image(value)
        if isinstance(value, str) and (prefix := _FRAMES_URL.match(value)):
            self._check_frames(value[prefix.end() :].count(",") + 1)
            value = [f"data:;base64,{frame}" for frame in value[prefix.end() :].split(",")]
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 4 and value.shape[-1] == 3:
            value = list(map(Image.fromarray, value))
        if isinstance(value, list | tuple) and value:
            self._check_frames(len(value))
            return FrameList([self._image(frame) for frame in value])
        return VideoFile(self._file(kind, value))

    def _check_frames(self, count: int) -> None:
        if self.access and count > MAX_LISTED_FRAMES:
            raise UserError(f"a video is given as {count} frames, and the limit is {MAX_LISTED_FRAMES}. Send fewer.")

    def _image(self, value: Any) -> ImageSource:
        data = value if isinstance(value, Image.Image) else self._file("image", value)
        return ImageSource(data, self.access.max_pixels if self.access else MAX_PIXELS)

    def _file(self, kind: str, value: Any) -> Path | bytes:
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
        if isinstance(self.origin, MediaAccess):
            return self.origin.read(text)
        if re.match(r"https?://", text, re.IGNORECASE):
            raise UserError(f"the {kind} {text[:80]} is not fetched. Download it and give its path.")
        return find_path(self.origin, unquote(text[7:]) if text.startswith("file://") else text)
