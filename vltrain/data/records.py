"""One line of a dataset, as a conversation."""

import json
import re
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from vltrain.errors import UserError
from vltrain.inputs.conversation import Turn, parse_conversation

_SHAPE = '{"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}], "images": [...]}'
_PAIR_SHAPE = '{"prompt": [{"role": "user", ...}], "chosen": [{"role": "assistant", ...}], "rejected": [...]}'
_MEDIA_KEYS = {"image": ("images", "image"), "video": ("videos", "video")}
_MEDIA_HINT = re.compile(
    r'''^{"\w*(image|img|video)|\.(jpe?g|png|webp|gif|tiff?|heic|mp4|mov|webm|mkv|avi)"''', re.IGNORECASE
)
# These would change the prompt, so passing over them would train on something else than the user meant.
_UNREAD_KEYS = ("tools", "system", "audio", "audios", "objects", "rejected_images", "rejected_videos")


@dataclass(frozen=True)
class Record:
    file: Path
    line: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    def conversation(self) -> list[Turn]:
        fields = self._fields()
        return self._turns(fields, _messages(fields))

    @property
    def is_pair(self) -> bool:
        return self._fields().keys() >= {"chosen", "rejected"}

    def pair(self) -> tuple[list[Turn], list[Turn], int]:
        """The chosen and the rejected conversation, and how many turns they begin with alike. Those aren't trained."""
        fields = self._fields()
        chosen, rejected = (_side_of_pair(fields, key) for key in ("chosen", "rejected"))
        alike = len(list(takewhile(lambda both: both[0] == both[1], zip(chosen[:-1], rejected[:-1], strict=False))))
        first, second = (self._turns(fields, messages) for messages in (chosen, rejected))
        common = [replace(turn, trained=False) for turn in first[:alike]]
        return [*common, *first[alike:]], [*common, *second[alike:]], alike

    def margin(self) -> float | None:
        margin = self._fields().get("margin")
        if margin is not None and not (type(margin) in (int, float) and abs(margin) < 1e30):
            raise UserError(f"the margin is {json.dumps(margin)[:80]}. Give a number.")
        return margin

    def label(self) -> Any:
        fields = self._fields()
        if (label := fields.get("label", fields.get("labels"))) in (None, ""):
            raise UserError('the record has no "label". Give it a class, a list of them, or a number.')
        return label

    def _turns(self, fields: dict[str, Any], messages: Any) -> list[Turn]:
        for key in _UNREAD_KEYS:
            if fields.get(key):
                raise UserError(f'the field "{key}" is not supported. Put its content into the messages, or remove it.')
        attached = {}
        for kind, keys in _MEDIA_KEYS.items():
            given = [fields[key] for key in keys if fields.get(key) is not None]
            if sum(map(bool, given)) > 1:
                raise UserError(f'the record has both "{keys[0]}" and "{keys[1]}". Keep one.')
            if given:
                value = max(given, key=bool)
                attached[kind] = value if isinstance(value, list) else [value]
        turns = parse_conversation(messages, self.file.parent, attached)
        for number, turn in enumerate(turns, 1):
            if turn.role == "tool" or "tool_calls" in turn.fields:
                raise UserError(
                    f"message {number} holds a tool call or reply, which is not supported. Write it as text."
                )
        for kind in _MEDIA_KEYS.keys() - attached.keys():
            has_tag = any(turn.role == "user" and f"<{kind}>" in turn.text for turn in turns)
            if has_tag and (stray := _media_field(fields)):
                raise UserError(f'a question has a tag <{kind}>, but "{stray}" is not read. Rename it to "{kind}s".')
        return turns

    def _fields(self) -> dict[str, Any]:
        if re.search("[\udc80-\udcff]", self.text):
            raise UserError("the line is not UTF-8. Save the file as UTF-8.")
        try:
            fields = json.loads(self.text)
        except json.JSONDecodeError as error:
            raise UserError(
                f"not valid JSON ({error.msg} at column {error.colno}). Write one whole record per line."
            ) from None
        except RecursionError:
            raise UserError(f"the JSON is nested too deeply. Write each line as {_SHAPE}.") from None
        if not isinstance(fields, dict):
            raise UserError(f"the record is not an object. Write each line as {_SHAPE}.")
        return fields


def _media_field(fields: dict[str, Any]) -> str | None:
    """A field that looks meant to hold media, by its name or its value."""
    unread = set(fields).difference(("messages", "prompt", "completion", "chosen", "rejected"), *_MEDIA_KEYS.values())
    return next((key for key in sorted(unread) if _MEDIA_HINT.search(json.dumps({key: fields[key]}))), None)


def _as_messages(value: Any, role: str) -> list[dict[str, Any]] | None:
    messages = (
        [{"role": role, "content": value}] if isinstance(value, str) else [value] if isinstance(value, dict) else value
    )
    return messages if isinstance(messages, list) and all(isinstance(each, dict) for each in messages) else None


def _side_of_pair(fields: dict[str, Any], key: str) -> list[dict[str, Any]]:
    own, given = _as_messages(fields.get(key), "assistant"), fields.get("prompt")
    is_whole = bool(own and own[0].get("role") != "assistant")
    if not is_whole and not isinstance(given, list):
        given = fields.get("messages") or given
    prompt = _as_messages(given or [], "user")
    if not own or prompt is None:
        raise UserError(f"the record is not a pair of answers. Write each line as {_PAIR_SHAPE}.")
    if is_whole:  # some datasets give the prompt once more beside whole conversations
        return own if isinstance(given, str) or own[: len(prompt)] == prompt else [*prompt, *own]
    if not prompt or prompt[-1].get("role") == "assistant":
        raise UserError(f'the answers follow no question. Put it, without an answer, under "prompt": {_PAIR_SHAPE}.')
    return [*prompt, *own]


def _messages(fields: dict[str, Any]) -> Any:
    """A prompt and its completion, or the chosen one of a pair, are one conversation that trains only the latter."""
    if "messages" in fields:
        return fields["messages"]
    prompt, answer = fields.get("prompt"), fields.get("completion", fields.get("chosen"))
    if not isinstance(prompt, list) or not isinstance(answer, list):
        raise UserError(f'the record has no "messages". Write each line as {_SHAPE}.')
    return [*({**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in prompt), *answer]
