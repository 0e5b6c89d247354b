"""Columns that we don't read, but that the user would expect the model to see. Each makes its record a bad one."""

import re
from functools import lru_cache
from typing import Any

from rapidfuzz.distance import OSA

from vltrain.data.records.fields import NAMES, SETTING_NAMES, SPARE_NAMES, Fields, as_text, is_filled, media_kind
from vltrain.errors import UserError

FURTHER_MEDIA = re.compile(
    r"(image|img|video)_?([0-9]+|[b-d]|left|right|back|before|after)|(second|other|ref|reference)_(image|img|video)"
)
_CHOICES = re.compile("choices|options|a|(option|choice)_?[a1]")
_PASSAGES = ("passage", "passages", "paragraph", "article", "document", "documents")
_RESEMBLED = {
    "question": (
        *("question", "prompt", "query", "instruction", "problem", "q", "ques", "ask"),
        *("frage", "pregunta", "pergunta", "domanda", "vraag", "вопрос", "问题", "質問", "질문"),
    ),
    "answer": ("answer", "completion", "response", "output", "solution", "caption", "ans"),
    "input": ("input", "context"),
    "system": (*NAMES["system"], "sys"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning_content", "reasoning", "thinking", "thought"),
    "weight": ("weight", "loss_weight", "loss_scale"),
    "chat_template_kwargs": ("chat_template_kwargs", "enable_thinking"),
}
_OTHER_WORDS = {"content", "contest", "though", "quest"}  # a letter away from a name, but no slip
_FILLERS = {"text", "txt", "str", "string", "content", "msg", "message", "prompt", "the", "user", "human", "chat", "en"}
_INERT = set(
    "id uid uuid source src origin dataset split license licence copyright credit attribution url link path file "
    "filename name author photographer annotator reviewer note notes comment comments remark remarks date time created "
    "updated timestamp category type status version model".split()
)
_PROSE = re.compile(r"\S\s+\S+\s+\S|\S\s+\S+[.!:]\s*$|[?\uff1f\u3002]\s*$|[\u3040-\ud7a3]{6}")


def is_slip(word: str, name: str) -> bool:
    """Whether the word is that name, mistyped."""
    allowed = 2 if len(name) > 9 else 1 if len(name) > 4 else 0
    return word[:1] == name[0] and word not in _OTHER_WORDS and OSA.distance(word, name) <= allowed


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name)


def _is_prose(value: Any) -> bool:
    value = value[0] if isinstance(value, list) else value
    return isinstance(value, str) and bool(_PROSE.search(value[:100]) or value.endswith("?"))


def _unread(key: str, fault: str, field: str) -> UserError:
    return UserError(f'the column "{key}" {fault}. Name it under data.columns, as the {field} or as unused.')


def refuse_unread(fields: Fields) -> None:
    """Media and choices. A user who names the question's column has looked at the others, and chosen."""
    if not fields.others or fields.named & {"question", "messages"}:
        return
    has_media, answer = bool(fields.get("images") or fields.get("videos")), fields.get("answer", "\0")
    for name, key in fields.others.items():
        if not is_filled(value := fields.given[key]):
            continue
        if FURTHER_MEDIA.fullmatch(name) if has_media else media_kind(value, fields.folder):
            is_document = not has_media and str(value).lower().endswith(".pdf") and _INERT.intersection(_words(name))
            is_shown = not fields.is_table and re.search(
                r"""['"](image|video)(s|_url)?['"]""", repr([*fields.values()])
            )
            if not is_document and not is_shown:
                raise _unread(key, "looks like media, but is not read", "image or video")
        elif fields.is_table and _CHOICES.fullmatch(name):
            raise _unread(key, "is not read, so the model would not see the choices", "input, as the choices")
        elif fields.is_table and name in SPARE_NAMES["question"] and as_text(answer) not in as_text(value):
            raise _unread(key, "is not read, since another column was taken for the question", "question or input")


@lru_cache(maxsize=4096)
def _resemblances(name: str) -> list[tuple[str, bool]]:
    """The fields that a column is named like, and for each whether the name says nothing more."""
    found, words = [], _words(name)
    for field, names in _RESEMBLED.items():
        rest = [word for word in words if not any(is_slip(word, each) for each in names)]
        if name in SETTING_NAMES.get(field, ()) or name in ("weight", "loss_weight", "loss_scale", "enable_thinking"):
            return []
        if any(is_slip(name, each) or name == f"{each}text" for each in names):
            found.append((field, True))
        elif len(rest) < len(words) and not _INERT.intersection(rest):
            found.append((field, _FILLERS.issuperset(rest)))
    return found


def _would_be(field: str, is_sure: bool, value: Any, fields: Fields) -> bool:
    """Whether the record lacks that field, and the value is of its sort."""
    if field in ("weight", "chat_template_kwargs"):
        return is_sure
    if field in ("tools", "history"):
        is_list = isinstance(value, list | dict) or str(value).startswith("[")
        return is_sure and is_list and field not in fields
    if not (_is_prose(value) or (is_sure and field in ("question", "answer", "input", "system"))):
        return False
    if field == "reasoning":
        return fields.is_table and "answer" in fields and not fields.settings(field)
    if field == "system":
        return is_sure and field not in fields
    if not fields.is_table or (field != "question" and not is_sure):
        return False
    if field == "answer":
        return not fields.keys() & {"answer", "answers", "chosen"}
    # A column such as `input` or `text` is the question only for want of a better one.
    is_spare = fields.key_of.get(field, "").lower() in ("input", "context", *SPARE_NAMES["question"])
    return field not in fields.key_of or (field == "question" and is_spare and field not in fields.named)


def refuse_empty_question(fields: Fields) -> None:
    has_column = fields.is_table and "question" in fields.columns
    if has_column and fields.keys().isdisjoint(("question", "input")) and not isinstance(fields.get("chosen"), list):
        raise UserError(
            "its question is empty, so the model would see the media alone. Fill it in, or set data.question for such "
            "rows, to <image> if they are meant to ask nothing."
        )


def refuse_bare_question(fields: Fields) -> None:
    """The question that a model remembers is about something, which the record must supply."""
    own = {name for name in fields.key_of if is_filled(fields[name])}
    is_bare = own.isdisjoint(("question", "input", "system", "history", "choices", "images", "videos", "chosen"))
    if is_bare and fields.is_table and fields.reading.asks_in_messages:
        raise UserError(
            f"the record has no media and no question of its own; its fields are {', '.join(fields.given)[:200]}. "
            "Name its columns, as in --column image=scan."
        )


def refuse_near_misses(fields: Fields) -> None:
    """Columns that are named almost like a field that the record lacks, and any text beside a missing question."""
    is_asked = "question" in fields.key_of
    if not fields.others or "messages" in fields.named or (is_asked and "question" in fields.named):
        return
    is_open = not is_asked and "answer" not in fields.joined  # whoever lists its columns has left the others out
    goes_on = fields.is_table and is_open and fields.keys() & {"question", "images", "videos", "history"}
    for name, key in fields.others.items():
        if not is_filled(value := fields.given[key]):
            continue
        for field, is_sure in _resemblances(name):
            if _would_be(field, is_sure, value, fields):
                raise _unread(key, f"is not read, but looks like the {field}", field)
        if name in _PASSAGES and fields.is_table and "input" not in fields and _is_prose(value):
            raise _unread(key, "is not read, so the model would not see that text", "input")
        if name in ("tool_calls", "function_call") and fields.is_table:
            raise UserError(
                f'"{key}" is not read. Put the calls in a message, or name it as unused under data.columns.'
            )
        is_text = goes_on and _is_prose(value) and name not in SETTING_NAMES["reasoning"]
        if is_text and not _INERT.intersection(_words(name)) and not isinstance(fields.get("chosen"), list):
            raise _unread(key, "holds text that is not read, and the record has no question of its own", "question")
