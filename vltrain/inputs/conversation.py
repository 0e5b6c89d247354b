"""Messages as users write them, turned into typed turns."""

import base64
import binascii
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vltrain.errors import UserError, suggestion
from vltrain.inputs.embeddings import ImageEmbeddings
from vltrain.inputs.images import ImageSource
from vltrain.inputs.videos import FrameList, VideoFile
from vltrain.platform.paths import typed_path

Source = ImageSource | ImageEmbeddings | VideoFile | FrameList
Part = str | Source

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_PART_KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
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

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


Conversation = Sequence[Turn]


def sources(conversation: Conversation) -> list[Source]:
    return [part for turn in conversation for part in turn.parts if not isinstance(part, str)]


def media_files(conversation: Conversation) -> list[Path]:
    """Media that aren't in a file are part of the conversation's own text."""
    members = (each for source in sources(conversation) for each in getattr(source, "images", [source]))
    return [member.data for member in members if isinstance(getattr(member, "data", None), Path)]


def parse_conversation(
    messages: Any, folder: Path | None, attached: Mapping[str, Sequence[Any]] | None = None
) -> list[Turn]:
    """Paths are relative to `folder`; without one, local files are refused.

    `attached` holds a record's media by kind. For those kinds a tag such as `<image>` in a question, or a typed part
    with no content, stands for the next one. Media that nothing refers to open the first user turn.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError('messages must be a list with at least one {"role": ..., "content": ...} object.')
    reader = _Reader(folder, attached or {})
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


class _Reader:
    def __init__(self, folder: Path | None, attached: Mapping[str, Sequence[Any]]) -> None:
        self.folder = folder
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
        if message.get("tool_calls") or message.get("function_call"):
            raise UserError(f"message {number} holds a tool call, which is not supported. Write the call as text.")
        content = message.get("content")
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
        turn = Turn(role, tuple(parts), trained=all(flags))
        if re.search("[\ud800-\udfff]", turn.text):
            raise UserError(f"message {number} holds half of a surrogate pair, which is not text. Remove it.")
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
        if not isinstance(name, str) or name not in _PART_KINDS:
            known = ", ".join(_PART_KINDS)
            raise UserError(
                f"message {number} has a part of type {name!r} that can't be read. Use text (a string), {known}."
            )
        value = next((part[key] for key in (name, "url", "path") if part.get(key) is not None), None)
        if isinstance(value, Mapping) and "url" in value:
            part, value = {**part, **value}, value["url"]
        source = self._next(_PART_KINDS[name]) if value is None else self.source(_PART_KINDS[name], value)
        settings = {key: part[key] for key in _PART_SETTINGS if part.get(key) is not None}
        if isinstance(source, FrameList) and "fps" in settings:
            source.fps = settings.pop("fps")
            if type(source.fps) not in (int, float) or not 1e-3 <= source.fps <= 1e3:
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
            value = [f"data:;base64,{frame}" for frame in value[prefix.end() :].split(",")]
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 4 and value.shape[-1] == 3:
            value = list(map(Image.fromarray, value))
        if isinstance(value, list | tuple) and value:
            return FrameList([self._image(frame) for frame in value])
        return VideoFile(self._file(kind, value))

    def _image(self, value: Any) -> ImageSource:
        return ImageSource(value if isinstance(value, Image.Image) else self._file("image", value))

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
        if self.folder is None or re.match(r"https?://", text, re.IGNORECASE):
            cure = "Send it as a base64 data URL." if self.folder is None else "Download it and give its path."
            raise UserError(f"the {kind} {text[:80]} is not fetched. {cure}")
        return self.folder / typed_path(text.removeprefix("file://"))
