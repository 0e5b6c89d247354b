"""Each tool's way of laying out a record, as one list of messages, or as two for a pair."""

import re
from collections import Counter
from typing import Any

from vltrain.data.formats.choices import FORMS, Options
from vltrain.data.records.fields import Fields, are_texts, as_text, is_filled, labelled_options, structured
from vltrain.data.records.media import Message
from vltrain.data.records.messages import as_messages, read_messages
from vltrain.data.records.settings import typed
from vltrain.errors import UserError
from vltrain.inputs.conversation import THOUGHT_KEYS
from vltrain.inputs.response_format import THINK

_PAIR = '{"prompt": [{"role": "user", ...}], "chosen": [{"role": "assistant", ...}], "rejected": [...]}'
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
_REJECTED = ("rejected", "rejected_response", "rejected_messages")


def references(fields: Fields) -> list[str]:
    """Where a table has several right answers."""
    given = fields.take("answers", [])
    given = given.get("text", given) if isinstance(given, dict) else given
    listed = given if isinstance(given, list) else [given]
    # VQAv2 keeps each under "answer", and COCO's captions under "raw".
    texts = [as_text(each.get("answer", each.get("raw", each)) if isinstance(each, dict) else each) for each in listed]
    return [_letters(fields, "answers", text) or text for text in texts]


def options_of(fields: Fields) -> Options | None:
    """Of a multiple-choice question."""
    if (given := fields.take("choices")) is None:
        return None
    if not fields.is_table:
        raise UserError("the record has options beside its messages. Write them into its question.")
    if not (found := labelled_options(given)):
        raise UserError(
            f'"{fields.key_of["choices"]}" is no list of options. Write it as ["red", "blue"], or name it under '
            "data.columns as the input."
        )
    return options if (options := Options.of(*found)).texts else None


def chosen_options(answer: Any, options: Options) -> list[str]:
    """An answer may be a list of several right options."""
    listed = answer if as_text(answer).strip() in options.texts else structured(answer)
    return list(map(as_text, listed if isinstance(listed, list) and listed else [answer]))


def _letters(fields: Fields, name: str, answer: Any) -> str | None:
    """What is learned, if the record has options."""
    if not (options := options_of(fields)) or not is_filled(answer) or name in fields.joined:
        return None
    form = next((ours for ours, _ in fields.reading.columns if ours in FORMS), None)
    return options.letters(chosen_options(answer, options), form, fields.key_of[name])


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _masked(messages: list[Message]) -> list[Message]:
    return [{**each, "weight": 0} if each["role"] == "assistant" else each for each in messages]


def _prompt_of(fields: Fields, reads_messages: bool = True) -> list[Message]:
    """The turns that a record has before its answer, or before its pair of them."""
    turns = _asked(fields, reads_messages)
    if not (options := options_of(fields)):
        return turns
    if not turns or turns[-1]["role"] != "user":
        turns.append({"role": "user", "content": ""})
    content = turns[-1].get("content") or ""
    if listed := options.listed_after(as_text(content)):
        turns[-1]["content"] = _followed_by(content, listed) if content else listed
    return turns


def _followed_by(content: Any, text: str) -> Any:
    return f"{content}\n{text}" if isinstance(content, str) else [*content, _text_part(f"\n{text}")]


def _asked(fields: Fields, reads_messages: bool) -> list[Message]:
    if "messages" in fields and reads_messages:
        if fields.get("history"):
            raise UserError(
                'the record has a "history" beside its messages. Put those turns among the messages, or name it as '
                "unused under data.columns."
            )
        return read_messages(fields, "messages", fields.take("messages"))
    turns = _history(fields) if "history" in fields else []
    if "question" in fields:
        asked = _masked(as_messages(fields, "question", "user"))
    elif "input" in fields and "question" in fields.columns:  # its cell is empty
        return turns + as_messages(fields, "input", "user")
    else:
        return [*turns, {"role": "user", "content": ""}] if fields.get("images") or fields.get("videos") else turns
    if "input" in fields and asked:
        asked[-1]["content"] = _followed_by(asked[-1].get("content") or "", as_text(fields.take("input")))
    return turns + asked


def _history(fields: Fields) -> list[Message]:
    history = fields.take("history")
    if isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history):
        history = [{"user": question, "assistant": answer} for question, answer in history]
    return read_messages(fields, "history", history)


def conversation_of(fields: Fields, label_answers: bool) -> list[Message]:
    """Of a pair, the chosen side."""
    messages = _prompt_of(fields)
    if "messages" in fields and not (messages and messages[-1]["role"] in ("user", "tool")):
        return messages
    if "answer" not in fields and "chosen" in fields:
        prompt, answer = side_of_pair(fields, "chosen")
        return _masked(prompt) + answer
    if not messages:
        return messages
    if "answer" in fields:
        return messages + as_messages(fields, "answer", "assistant", _letters(fields, "answer", fields.take("answer")))
    if fields.get("tools") and _are_calls(calls := fields.take("answers")):  # as in xLAM
        return [*messages, {"role": "assistant", "content": "", "tool_calls": calls}]
    if several := references(fields):
        return [*messages, {"role": "assistant", "content": Counter(several).most_common(1)[0][0]}]
    if label_answers and "label" in fields and "messages" not in fields:
        return [*messages, {"role": "assistant", "content": _label_as_answer(fields)}]
    return messages


def _label_as_answer(fields: Fields) -> str:
    """A list of classes is written as JSON. ChartQA, though, keeps its one answer in a list."""
    if letters := _letters(fields, "label", label := fields.take("label")):
        return letters
    is_like_chartqa = "images" in fields and fields.key_of.get("question") == "query" and "label" not in fields.named
    if not is_like_chartqa or not are_texts(listed := structured(label)):
        return as_text(label)
    if len(listed) > 1:
        raise UserError(
            f'"{fields.key_of["label"]}" may be a list of classes or of right answers. Name it under data.columns, as '
            "the answer or as the answers."
        )
    return str(listed[0])


def _are_calls(given: Any) -> bool:
    listed = given if isinstance(given, list) else []
    return bool(listed) and all(isinstance(each, dict) and each.keys() == {"name", "arguments"} for each in listed)


def with_thought(messages: list[Message], fields: Fields) -> list[Message]:
    """From a column of its own. Beside a pair, that is more likely a judge's."""
    given = fields.settings("reasoning")
    # A column of that name may also say whether the model thinks at all.
    given = {key: each for key, each in given.items() if isinstance(typed(each), str | list | dict)}
    given = {key: each for key, each in given.items() if each not in ("on", "off")}
    if not given or is_pair(fields) or not messages or messages[-1]["role"] != "assistant":
        return messages
    (key, thought), *others = given.items()
    if any(each != thought for _, each in others):
        raise UserError(f"the record has both {' and '.join(given)}. Name the reasoning under data.columns.")
    if are_texts(thought):
        thought = "\n".join(thought)
    start = len(_cut(messages)[0])
    if any(THINK.end in str(each["content"]) or any(map(each.get, THOUGHT_KEYS)) for each in messages[start:]):
        return messages  # it has its own
    if not isinstance(thought, str) or (
        "messages" in fields and any(m["role"] == "assistant" for m in messages[:start])
    ):
        raise UserError(
            f'"{key}" is not the thought of one answer. Give each answer its own "reasoning_content", as a string, or '
            "name that column as unused under data.columns."
        )
    fields.used.update(given)
    return [*messages[:start], {**messages[start], "reasoning_content": thought}, *messages[start + 1 :]]


def is_pair(fields: Fields) -> bool:
    return not fields.keys().isdisjoint(_REJECTED) or any(
        fields.get(key) for key in ("rejected_images", "rejected_videos")
    )


def _cut(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Before the last answer, which may be several messages in a row."""
    start = len(messages) - 1
    while start > 0 and messages[start - 1]["role"] == messages[start]["role"] == "assistant":
        start -= 1
    return messages[:start], messages[start:]


def side_of_pair(fields: Fields, side: str) -> tuple[list[Message], list[Message]]:
    """The turns before its answer, and the answer's."""
    if "chosen" not in fields and is_pair(fields):
        return _swift_side(fields, side)
    if (name := next((each for each in (_REJECTED if side == "rejected" else [side]) if each in fields), None)) is None:
        raise UserError(f"the record is not a pair of answers. Write it as {_PAIR}.")
    given, question = fields.take(name), fields.get("question")
    if question is None and "messages" not in fields and isinstance(given, str) and _SPEAKER.match(given):
        pieces = _SPEAKER.split(given)
        given = [{"role": role, "content": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    own = as_messages(fields, name, "assistant", given)
    is_whole = bool(own) and own[0]["role"] != "assistant"
    prompt = _prompt_of(fields, not is_whole and not isinstance(question, list))
    if is_whole:  # some datasets give the prompt once more beside whole conversations
        is_repeated = not isinstance(question, list) or _said(own[: len(prompt)]) == _said(prompt)
        if is_repeated and prompt and _said(prompt[-1:])[0] not in _said(own):
            fields.used.difference_update(map(fields.key_of.get, ("question", "input", "history")))
        before, answer = _cut(own)
        return [*([] if is_repeated else prompt), *before], answer
    if not own or not prompt or prompt[-1]["role"] == "assistant":
        raise UserError(f'the answers follow no question. Put it, without an answer, under "prompt": {_PAIR}.')
    return prompt, own


def _said(messages: list[Message]) -> list[tuple[Any, Any]]:
    return [(each["role"], each.get("content")) for each in messages]


def _swift_side(fields: Fields, side: str) -> tuple[list[Message], list[Message]]:
    """The conversation ends with the chosen answer, and other fields say how the rejected side differs."""
    messages = conversation_of(fields, False)
    if side == "rejected" and "rejected_messages" in fields:
        messages = read_messages(fields, "rejected_messages", fields.take("rejected_messages"))
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise UserError(f"the {side} side ends with no answer. Write the record as {_PAIR}.")
    if side == "chosen" or (name := "rejected_response" if "rejected_response" in fields else "rejected") not in fields:
        return _cut(messages)
    asked = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=len(messages) - 2)
    return messages[: asked + 1], as_messages(fields, name, "assistant")


def with_system(messages: list[Message], fields: Fields) -> list[Message]:
    if "system" not in fields:
        default = fields.reading.system
        if not default or not messages or any(each["role"] == "system" for each in messages):
            return messages
        # As a typed part, since a media tag in it stands for none of the record's.
        return [{"role": "system", "content": [_text_part(default)]}, *messages]
    system = {"role": "system", "content": as_text(fields.take("system"))}
    if messages and messages[0]["role"] == "system" and _said(messages[:1]) != _said([system]):
        raise UserError('the record has a "system" field and another system message. Keep one.')
    return messages if messages and messages[0]["role"] == "system" else [system, *messages]
