"""Each tool's way of writing turns, as OpenAI's messages."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from vltrain.data.records.fields import as_text, structured
from vltrain.data.records.reading import Reading
from vltrain.errors import UserError

Message = dict[str, Any]

PLAIN = '{"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}], "images": [...]}'
_PAIR = '{"prompt": [{"role": "user", ...}], "chosen": [{"role": "assistant", ...}], "rejected": [...]}'
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt"), "assistant"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TAGGED_ROLES = {
    "user": "user",
    "assistant": "assistant",
    "observation": "tool",
    "function": "call",
    "system": "system",
}
_SWITCHES = {"0": 0, "1": 1, "false": 0, "true": 1}
_PART_TYPE = re.compile(r"(input_)?(text|image|video|audio|file)(_url|_embeds)?", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def as_messages(value: Any, role: str, reading: Reading) -> list[Message]:
    """Turns in any spelling, or else one turn of that role."""
    listed = value if isinstance(value, list) else [value]
    if listed and all(isinstance(each, dict) and _is_turn(each, reading) for each in listed):
        return read_messages(listed, reading)
    return [{"role": role, "content": _content(value)}]


def _is_turn(message: Mapping[str, Any], reading: Reading) -> bool:
    """An answer in JSON may have such keys too."""
    keys = set(map(str.lower, message))
    has_role = "role" in keys and bool(keys & {"content", "tool_calls", "function_call"})
    is_shared = keys >= {"from", "value"} and str(message.get("from", "")).lower() in _ROLES
    return dict(reading.tags).get("role_tag") in message or has_role or is_shared


def read_messages(listed: Any, reading: Reading) -> list[Message]:
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise UserError(f"the messages are not a list of objects. Write the record as {PLAIN}.")
    messages: list[Message] = []
    for given in listed:
        is_plain = len(given) == 2 and given.get("role") in ("user", "assistant") and type(given.get("content")) is str
        for message in [given] if is_plain and not reading.tags else _respelt(given, dict(reading.tags)):
            if message["role"] != "call":
                messages.append(message)
                continue
            # Calls belong to the assistant's turn that they follow.
            earlier = messages.pop() if messages and messages[-1]["role"] == "assistant" else {"content": ""}
            calls = [*earlier.get("tool_calls", []), *_calls(message.pop("content", None))]
            messages.append({**message, **earlier, "role": "assistant", "tool_calls": calls})
    return messages


def _respelt(given: Mapping[str, Any], tags: Mapping[str, str]) -> list[Message]:
    message = {key.strip().lower(): value for key, value in given.items() if value is not None}
    role_key = next((key for key in (tags.get("role_tag", "").lower(), "role", "from") if key in message), None)
    if role_key is None:  # a question and its answer in one object
        turns = [(_ROLES[key], value) for key, value in message.items() if key in _ROLES]
        order = ("system", "user", "assistant")
        turns = [each for role in order for each in turns if each[0] == role]
        return [{"role": role, "content": _content(value)} for role, value in turns] or [{"role": None}]
    role = message.pop(role_key)
    for key in (tags.get("content_tag", "").lower(), "content", "value", "text"):
        if key in message:
            message["content"] = _content(message.pop(key))
            break
    if isinstance(role, str):
        tagged = {tags.get(f"{tag}_tag"): ours for tag, ours in _TAGGED_ROLES.items()}
        role = tagged.get(role) or _ROLES.get(role.strip().lower(), role)
    for key in ("weight", "loss"):
        if isinstance(message.get(key), str):
            message[key] = _SWITCHES.get(message[key].strip().lower(), message[key])
    if "function_call" in message:
        message["tool_calls"] = message.pop("function_call")
    if message.get("tool_calls"):
        message["tool_calls"] = _calls(message["tool_calls"])
    return [{**message, "role": role}]


def _content(content: Any) -> Any:
    """Typed parts, or else text."""
    listed = content if isinstance(content, list) else [content]
    types = (
        str(value) for each in listed if isinstance(each, dict) for key, value in each.items() if key.lower() == "type"
    )
    return list(map(_part, listed)) if any(map(_PART_TYPE.fullmatch, types)) else as_text(content)


def _part(given: Any) -> Any:
    if not isinstance(given, dict):
        return {"type": "text", "text": as_text(given)}
    part = {key.lower(): value for key, value in given.items() if value is not None}
    if isinstance(part.get("type"), str):
        part["type"] = part["type"].lower()
    for key in part.keys() & {"image", "video"}:
        part[key] = media_value(part[key])
    return {**part, "text": as_text(part["text"])} if "text" in part else part


def media_value(value: Any) -> Any:
    """A path or a data URL, also from what `datasets` stores for an image, and from bare base64."""
    if isinstance(value, list):
        return list(map(media_value, value))
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and len(value) > 80 and value.startswith(("/9j/", "iVBORw0", "R0lGOD", "UklGR")):
        return f"data:;base64,{value}"
    return value


def media_in(messages: list[Message], kind: str) -> list[Any]:
    """What typed parts name themselves."""
    parts = (part for each in messages if isinstance(each.get("content"), list) for part in each["content"])
    values = (
        part.get(key)
        for part in parts
        if str(part.get("type")).startswith(kind)
        for key in (kind, f"{kind}_url", "url", "path")
    )
    return [each.get("url") if isinstance(each, dict) else each for each in values if each]


def _calls(given: Any) -> list[Any]:
    calls = structured(given)
    listed = calls if isinstance(calls, list) else [calls]
    return [each if isinstance(each, dict) and "function" in each else {"function": each} for each in listed]


def references(fields: Mapping[str, Any]) -> list[str]:
    """Where a table has several right answers."""
    given = fields.get("answers", [])
    given = given.get("text", given) if isinstance(given, dict) else given
    listed = given if isinstance(given, list) else [given]
    return [as_text(each.get("answer", each) if isinstance(each, dict) else each) for each in listed]


def prompt_of(fields: Mapping[str, Any], reading: Reading) -> list[Message]:
    """The turns that a record has before its answer, or before its pair of them."""
    if "messages" in fields:
        return read_messages(fields["messages"], reading)
    question, turns = fields.get("question"), _history(fields.get("history", []), reading)
    if question is None:
        return [*turns, {"role": "user", "content": ""}] if fields.get("images") or fields.get("videos") else turns
    asked = [{**message, "weight": 0} for message in as_messages(question, "user", reading)]
    if "input" in fields:
        content, more = asked[-1].get("content", ""), f"\n{as_text(fields['input'])}"
        asked[-1]["content"] = content + (more if isinstance(content, str) else [_part(more)])
    return turns + asked


def _history(history: Any, reading: Reading) -> list[Message]:
    if isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history):
        history = [{"user": question, "assistant": answer} for question, answer in history]
    return read_messages(history, reading)


def conversation_of(fields: Mapping[str, Any], reading: Reading, label_answers: bool) -> list[Message]:
    """Of a pair, the chosen side."""
    messages = prompt_of(fields, reading)
    if "messages" in fields and not (messages and messages[-1]["role"] == "user"):
        return messages
    if "answer" not in fields and "chosen" in fields:
        prompt, answer = side_of_pair(fields, "chosen", reading)
        return [*({**each, "weight": 0} for each in prompt), *answer]
    if not messages:
        return messages
    if "answer" in fields:
        return messages + as_messages(fields["answer"], "assistant", reading)
    if several := references(fields):
        return [*messages, {"role": "assistant", "content": Counter(several).most_common(1)[0][0]}]
    if label_answers and "label" in fields and "messages" not in fields:
        return [*messages, {"role": "assistant", "content": as_text(fields["label"])}]
    return messages


def is_pair(fields: Mapping[str, Any]) -> bool:
    return not fields.keys().isdisjoint(("rejected", "rejected_response", "rejected_messages")) or any(
        fields.get(key) for key in ("rejected_images", "rejected_videos")
    )


def side_of_pair(fields: Mapping[str, Any], side: str, reading: Reading) -> tuple[list[Message], list[Message]]:
    """The turns before its answer, and the answer's."""
    if "chosen" not in fields and is_pair(fields):
        return _swift_side(fields, side, reading)
    if side not in fields:
        raise UserError(f"the record is not a pair of answers. Write it as {_PAIR}.")
    given, question = fields[side], fields.get("question")
    if question is None and "messages" not in fields and isinstance(given, str) and _SPEAKER.match(given):
        pieces = _SPEAKER.split(given)
        given = [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    own = as_messages(given, "assistant", reading)
    is_whole = bool(own) and own[0]["role"] != "assistant"
    without_turns = {key: value for key, value in fields.items() if key != "messages"}
    prompt = prompt_of(without_turns if is_whole or isinstance(question, list) else fields, reading)
    if is_whole:  # some datasets give the prompt once more beside whole conversations
        is_repeated = not isinstance(question, list) or _said(own[: len(prompt)]) == _said(prompt)
        return [*([] if is_repeated else prompt), *own[:-1]], own[-1:]
    if not own or not prompt or prompt[-1]["role"] == "assistant":
        raise UserError(f'the answers follow no question. Put it, without an answer, under "prompt": {_PAIR}.')
    return prompt, own


def _said(messages: list[Message]) -> list[tuple[Any, Any]]:
    return [(each["role"], each.get("content")) for each in messages]


def _swift_side(fields: Mapping[str, Any], side: str, reading: Reading) -> tuple[list[Message], list[Message]]:
    """The conversation ends with the chosen answer, and other fields say how the rejected side differs."""
    messages = conversation_of(fields, reading, False)
    if side == "rejected" and "rejected_messages" in fields:
        messages = read_messages(fields["rejected_messages"], reading)
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise UserError(f"the {side} side ends with no answer. Write the record as {_PAIR}.")
    if side == "chosen" or (other := fields.get("rejected_response", fields.get("rejected"))) is None:
        return messages[:-1], messages[-1:]
    answer = as_messages(other, "assistant", reading)
    asked = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=len(messages) - 2)
    return messages[: asked + 1], answer


def with_system(messages: list[Message], fields: Mapping[str, Any], reading: Reading) -> list[Message]:
    if "system" not in fields:
        lacks_it = reading.system and messages and all(each["role"] != "system" for each in messages)
        # As a typed part, since a media tag in it stands for none of the record's.
        return [{"role": "system", "content": [_part(reading.system)]}, *messages] if lacks_it else messages
    system = {"role": "system", "content": as_text(fields["system"])}
    if messages and messages[0]["role"] == "system" and _said(messages[:1]) != _said([system]):
        raise UserError('the record has a "system" field and another system message. Keep one.')
    return messages if messages and messages[0]["role"] == "system" else [system, *messages]


def with_named_images(messages: list[Message], images: Mapping[str, Any]) -> tuple[list[Message], list[Any]]:
    """MiniCPM-V's tags, such as <image_01>, as plain ones, and the images in the order in which those occur."""
    shown: list[str] = []

    def plain_tag(tag: re.Match[str]) -> str:
        if tag[0] not in images:
            raise UserError(f"{tag[0]} names no image. The record has {', '.join(images)}.")
        shown.append(tag[0])
        return "<image>"

    def retagged(message: Message) -> Message:
        if message["role"] == "assistant" or not isinstance(message.get("content"), str):
            return message
        return {**message, "content": re.sub(r"<image_\d+>", plain_tag, message["content"])}

    messages = list(map(retagged, messages))
    if shown and (unshown := images.keys() - shown):
        raise UserError(f"no question shows {min(unshown)}. Add that tag, or remove the image.")
    return messages, [images[name] for name in shown or sorted(images)]
