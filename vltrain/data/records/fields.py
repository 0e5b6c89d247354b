"""A record's fields under our names for them, whatever its tool or its author called them."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from vltrain.data.formats.choices import ANSWER_COLUMNS, FORMS, LIST_COLUMNS, option_columns
from vltrain.data.records.literals import python_literal
from vltrain.data.records.reading import Column, Reading, folded
from vltrain.errors import UserError, suggestion
from vltrain.inputs.conversation import THOUGHT_KEYS
from vltrain.inputs.coordinates import find_coordinates
from vltrain.inputs.media.suffixes import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_media
from vltrain.platform.paths import find_path

NAMES = {
    "messages": ("messages", "conversations", "conversation", "dialog", "dialogue", "texts"),
    "question": ("question", "prompt", "query", "instruction", "problem", "user", "human"),
    "answer": ("answer", "completion", "response", "output", "assistant", "solution", "caption"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "images": (
        *("images", "image", "image_path", "image_paths", "image_file", "image_file_name", "image_file_names"),
        *("image_url", "img", "img_path", "photo"),
    ),
    "videos": ("videos", "video", "video_path", "video_file", "video_url", "video_file_name"),
    "tools": ("tools", "functions"),
    "label": ("label", "labels"),
    "chosen": ("chosen", "chosen_messages"),
    **{name: (name,) for name in ("answers", "history", "rejected", "margin", "objects", "audio", "audios")},
    **{f"rejected_{name}": (f"rejected_{name}",) for name in ("response", "messages", "images", "videos")},
}
# These mean something else often enough that they count only in a table that lacks the above.
_LONG_NAMES = {f"{name}_text": ours for ours in ("question", "answer", "input") for name in NAMES[ours]}
SPARE_NAMES = {
    "question": ("text", "sentence"),
    "answer": ("target", "target_text", "ground_truth", "reference", "multiple_choice_answer"),
    "answers": ("captions", "sentences"),  # beside media
    "chosen": ("chosen_response",),
    "images": ("file_name", "file_names", "filename", "file", "path", "file_path", "filepath"),
}
# These count only where the record has a use for them, as a start time does beside a video.
SETTING_NAMES = {
    "reasoning": (*THOUGHT_KEYS, "think", "cot", "complex_cot", "chain_of_thought", "reasoning_trace"),
    "weight": (),
    "kto_tag": ("kto_tag", "kto_label", "desirable", "is_desirable", "is_correct", "is_good", "thumbs_up"),
    "chat_template_kwargs": ("chat_template_kwargs", "template_kwargs"),
    **{
        f"video_{end}": (
            *(f"{what}{end}{unit}" for what in ("video_", "clip_", "") for unit in ("", "_time", "_sec", "_seconds")),
            *(f"{end}_s", f"{end}_timestamp", f"t_{end}", f"time_{end}", f"segment_{end}"),
        )
        for end in ("start", "end")
    },
}
KNOWN_NAMES = {*_LONG_NAMES, *(name for table in (NAMES, SPARE_NAMES) for names in table.values() for name in names)}
MEDIA_SUFFIXES = dict.fromkeys(IMAGE_SUFFIXES, "images") | dict.fromkeys(VIDEO_SUFFIXES, "videos")
_MOSTLY_NOT_MEDIA = (".pdf", ".ts", ".mts")  # a cell often names the document or the source file that a text is from
_OURS = {theirs: ours for ours, names in NAMES.items() for theirs in names}
_SINGULARS = {"image": "images", "video": "videos"}
UNUSED = "unused"  # the key of `data.columns` that lists columns to pass over, with commas between them
COLUMNS = (*NAMES, *_SINGULARS, "prompt", "completion", "choices", *FORMS, *SETTING_NAMES, UNUSED)
LISTABLE = ("answer", "images", "videos", "choices", UNUSED)  # several columns may make up each
_STRUCTURED = {"messages", "history", "images", "videos", "tools", "objects", "answers", "choices"}
_STRUCTURED |= {"rejected_messages", "rejected_images", "rejected_videos"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_SHEET_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!)")
_UNDECODED = re.compile("[\udc80-\udcff]")


class TypedNumber(float):
    """Remembers its digits, since an answer of 9.40 is not 9.4."""

    text: str


def _number(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    typed = TypedNumber(number)
    typed.text = text
    return typed


_DECODER = json.JSONDecoder(parse_float=_number)


def parse_fields(text: str) -> dict[str, Any]:
    if not text.isascii() and _UNDECODED.search(text):
        raise UserError(
            "the line is not UTF-8. Save the file as UTF-8, or name its encoding, such as cp1252, in data.encoding or "
            "--encoding."
        )
    try:
        fields = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise UserError(f"not valid JSON ({reason}). Write one whole record per line.") from None
    if not isinstance(fields, dict):
        raise UserError('the record is not an object. Write it as {"messages": [...], "images": [...]}.')
    return fields


def as_text(value: Any) -> str:
    """A value that is no string stands for its JSON."""
    if isinstance(value, str):
        return value
    return value.text if isinstance(value, TypedNumber) else json.dumps(value, ensure_ascii=False)


def _with_digits(value: Any) -> str:
    """As JSON, in which each number is written as it was typed."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_with_digits(key)}: {_with_digits(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_with_digits, value)) + "]"
    if isinstance(value, TypedNumber):
        return value.text
    if value in (math.inf, -math.inf):
        raise UserError("its answer holds an infinite number, which JSON can't. Write it as text.")
    return json.dumps(value if value == value else None, ensure_ascii=False)


def _as_shown(name: str, cell: Any) -> Any:
    """Nobody sees the spaces around a cell or how its accents are stored, and the model would learn both."""
    if not isinstance(cell, str):
        return cell
    if _SHEET_ERROR.fullmatch(cell := unicodedata.normalize("NFC", cell).strip()):
        raise UserError(f'its cell under "{name}" holds the error {cell}. Correct it.')
    return cell or None


def _joined_answer(cells: Mapping[str, Any]) -> str | None:
    """None for a row that nobody has filled in. Text stays text, but for a box's numbers, which may be converted."""
    cells = {name: _as_shown(name, cell) for name, cell in cells.items()}
    if not any(map(is_filled, cells.values())):
        return None
    numbers = {name: cell for name, cell in cells.items() if _NUMBER.fullmatch(as_text(cell))}
    unquoted = ", ".join(f'"{name}": {cell}' for name, cell in numbers.items())
    places = "".join(found.text for found in find_coordinates(unquoted))
    coordinates = {name: _DECODER.decode(as_text(cell)) for name, cell in numbers.items() if f'"{name}":' in places}
    return _with_digits({**cells, **coordinates})


def _joined(ours: str, cells: Mapping[str, Any]) -> Any:
    """The field that several columns make up."""
    if ours == "answer":
        return _joined_answer(cells)
    if ours == "choices":
        return list(cells.values())
    values = [structured(cell) for cell in cells.values() if is_filled(cell)]
    return [each for value in values for each in (value if isinstance(value, list) else [value])] if values else None


def structured(value: Any) -> Any:
    """A list or an object that a table holds as text: in JSON, or as Python prints it. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return _DECODER.decode(value)
        return python_literal(value)
    return value


def media_kind(value: Any, folder: Path | None = None) -> str | None:
    """`images` or `videos`, if the value looks like one or a list of them. Paths are relative to the `folder`."""
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    if not isinstance(value, str):
        return None
    if value.startswith("data:") and re.match(r"data:[\w/+.-]*;base64,", value):
        return "images"
    suffix = value[value.rfind(".") :].strip().lower()
    is_absent = folder and suffix in _MOSTLY_NOT_MEDIA and not os.path.lexists(find_path(folder, value))
    return None if is_absent else MEDIA_SUFFIXES.get(suffix)


def are_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def labelled_options(value: Any) -> tuple[list[str], list[str]] | None:
    """The texts in a cell of options, and the labels that it gives them. None if it holds something else."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = {key: [each.get(key) for each in value] for key in value[0]}
    texts, labels = value, []
    if isinstance(value, dict) and "text" in value and value.keys() <= {"text", "label"}:
        texts, labels = value["text"], value.get("label", [])
    elif isinstance(value, dict) and all(re.fullmatch("[A-Za-z]|[0-9]+", key) for key in value):
        labels = sorted(value, key=lambda key: (len(key), key))
        texts = [value[key] for key in labels]
    if not isinstance(texts, list) or not isinstance(labels, list) or any(isinstance(each, dict) for each in texts):
        return None
    return [as_text(each) if is_filled(each) else "" for each in texts], list(map(as_text, labels))


def _is_embedded(media: Any) -> bool:
    first = media[0] if isinstance(media, list) and media else media
    content = first.get("bytes") if isinstance(first, dict) else first
    return isinstance(content, str) and content.startswith("data:")


def field_name(name: str) -> str:
    """Of a key of `data.columns`: `image` and `images` are one field."""
    return "answer" if name in FORMS else _OURS.get(name, name)


def named_columns(reading: Reading) -> list[tuple[str, str]]:
    """Each column that the user has named, after our name for it."""
    return [(field_name(ours), each.strip()) for ours, theirs in reading.columns for each in _listed(ours, theirs)]


def _listed(ours: str, theirs: str | tuple[str, ...]) -> Sequence[str]:
    return theirs if isinstance(theirs, tuple) else theirs.split(",") if ours == UNUSED else [theirs]


def given_columns(columns: Mapping[str, Any] | Sequence[str] | None) -> list[tuple[str, Any]]:
    """From `--column` flags, or from a Python caller's mapping."""
    named = columns.items() if isinstance(columns, Mapping) else [each.partition("=")[::2] for each in columns or ()]
    for ours, theirs in named:
        if ours not in COLUMNS or not theirs:
            cure = "" if ours in COLUMNS else f" {suggestion(ours, COLUMNS)}"
            raise UserError(f"--column takes a record's field and the file's column, as in question=ask.{cure}")
    return list(named)


def checked_column(ours: str, theirs: str | Sequence[str]) -> Column:
    if isinstance(theirs, str):
        return ours, theirs
    if field_name(ours) not in LISTABLE or ours in FORMS:
        raise UserError(f"the {ours} is one column. Only the answer, images, videos, choices and unused take a list")
    if not theirs or not all(map(folded, theirs)) or len(set(map(folded, theirs))) < len(theirs):
        raise UserError(f"the list for the {ours} must name each of its columns once")
    return ours, tuple(each.strip() for each in theirs)


@lru_cache(maxsize=4096)
def snake_case(key: str) -> str:
    return folded(re.sub("(?<=[a-z])(?=[A-Z])", "_", key))


def is_filled(value: Any) -> bool:
    return value not in (None, "", []) and value == value  # pandas writes NaN for nothing


@lru_cache(maxsize=4096)
def _meanings(
    keys: tuple[str, ...], columns: tuple[Column, ...]
) -> tuple[list[tuple[str, str]], dict[str, dict[str, str]], dict[str, str], frozenset[str]]:
    """The fields that these keys are, alone and together; the other keys in snake case; and the named fields."""
    named = named_columns(Reading(columns))
    chosen = [(ours, key) for ours, theirs in named for key in keys if folded(key) == folded(theirs)]
    taken, claimed = frozenset(ours for ours, _ in named), {key for _, key in chosen}
    others = [(_OURS.get(folded(key)), key) for key in keys if key not in claimed]
    own = {folded(key): key for key in keys}
    joined = {
        field_name(ours): {name: own.get(folded(name), name) for name in theirs}
        for ours, theirs in columns
        if isinstance(theirs, tuple) and ours != UNUSED
    }
    meanings = [each for each in chosen if each[0] not in (UNUSED, *joined)]
    meanings += [(ours, key) for ours, key in others if ours and ours not in taken]
    if "answer" in own and ("choices" in taken or not own.keys().isdisjoint(LIST_COLUMNS)):
        meanings = [each for each in meanings if each[1] != own.get("solution") or each in chosen]  # as in ScienceQA
    return meanings, joined, {snake_case(key): key for ours, key in others if not ours}, taken


class Fields(dict[str, Any]):
    """Those that we read, and that hold something. It notes which are used, so that the others can be listed."""

    def __init__(self, given: Mapping[str, Any], reading: Reading, folder: Path) -> None:
        self.given, self.reading, self.folder = given, reading, folder
        self.key_of: dict[str, str] = {}  # the record's own name for each
        self.used: set[str] = set()  # of the record's own names
        self.empty_media: list[str] = []
        self.unused_inside: set[str] = set()  # paths within the fields that are used
        # `joined` has the fields that several columns make up: each one's name as listed, and in the record.
        meanings, self.joined, self.others, self.named = _meanings(tuple(given), reading.columns)
        for ours, key in meanings:
            self._add(ours, key, given[key])
        # Filled or not, so that an empty cell changes no other's meaning.
        self.columns = {ours for ours, _ in meanings}
        for ours, keys in self.joined.items():
            if present := [key for key in keys.values() if key in given]:
                self._add(ours, present[0], _joined(ours, {name: given.get(key) for name, key in keys.items()}))
                self.columns.add(ours)
        self.is_table = "messages" not in self and not isinstance(self.get("question"), list)
        if self.is_table:
            self._complete_table()

    def take(self, name: str, default: Any = None) -> Any:
        if name in self.key_of:
            self.used.update(self.joined[name].values() if name in self.joined else [self.key_of[name]])
        return self.get(name, default)

    def settings(self, name: str) -> dict[str, Any]:
        """The filled columns that may be this one of `SETTING_NAMES`, by the record's names. None is marked as used."""
        if name in self.named:
            return {self.key_of[name]: self[name]} if name in self else {}
        keys = (key for other, key in self.others.items() if other in SETTING_NAMES[name])
        return {key: self.given[key] for key in keys if is_filled(self.given[key])}

    def unused(self) -> list[str]:
        return [key for key in self.given if key not in self.used] + sorted(self.unused_inside)

    def _add(self, ours: str, key: str, value: Any) -> None:
        value = structured(value) if ours in _STRUCTURED else value
        is_padding = ours in ("images", "videos") and type(value) is dict and not any(map(is_filled, value.values()))
        if is_padding or not is_filled(value):
            self.used.add(key)
            self.empty_media += [key] * (ours in ("images", "videos"))
            is_kept = ours == "answer" if value == "" else value == [] and ours not in ("input", "system")
            if not is_kept or ours in self:
                return
        if not is_filled(earlier := self.get(ours)):
            self[ours], self.key_of[ours] = value, key
        elif ours in ("images", "videos") and _is_embedded(value) != _is_embedded(earlier):
            if _is_embedded(value):  # the other column says where it came from
                self[ours], self.key_of[ours] = value, key
        elif earlier not in (value, [value]) and [earlier] != value:
            is_beside_turns = ours in ("question", "answer", "input") and "messages" in map(_OURS.get, self.given)
            if not is_beside_turns:
                raise UserError(
                    f'the record has both "{self.key_of[ours]}" and "{key}". Keep one, or name the one that is the '
                    f"{ours} under data.columns."
                )

    def _kind_of_file(self, cell: Any) -> str | None:
        """In a sheet of labels, which has nothing else to show the model, a name needs no suffix to be a medium's."""
        is_sheet = "question" not in self.columns and (self.reading.media_root or "answer" in self.joined)
        if (kind := media_kind(cell, self.folder)) or not is_sheet or type(cell) not in (str, int) or cell == "":
            return kind
        return media_kind(find_media(self.folder, str(cell)).name) or "images"

    def _find_options(self, spare: dict[str, str]) -> None:
        """In one column that lists them, or in a column each. Those leave the `spare` ones."""
        for name in filter(spare.__contains__, LIST_COLUMNS):
            if not is_filled(value := structured(self.given[spare[name]])) or labelled_options(value):
                self._add("choices", spare.pop(name), value)
                self.columns.add("choices")
                return
        if keys := {name: spare.pop(name) for name in option_columns(spare)}:
            self.joined = {**self.joined, "choices": keys}
            self._add("choices", next(iter(keys.values())), [self.given[key] for key in keys.values()])
            self.columns.add("choices")

    def _complete_table(self) -> None:
        spare, columns = dict(self.others), self.columns

        def adopt(ours: str, *names: str) -> None:
            if ours not in columns and (name := next(filter(spare.__contains__, names), None)):
                columns.add(ours)
                if is_filled(value := self.given[key := spare.pop(name)]):
                    self[ours], self.key_of[ours] = structured(value) if ours == "answers" else value, key
                else:
                    self.used.add(key)

        for name in self.others:
            if name in _LONG_NAMES:
                adopt(_LONG_NAMES[name], name)
        for name in SPARE_NAMES["images"] if spare else ():
            is_wanted = name in spare and not self.keys() & {"images", "videos"}
            if is_wanted and (kind := self._kind_of_file(self.given[spare[name]])):
                columns.discard(kind)
                adopt(kind, name)
        if spare and "choices" not in self.named:
            self._find_options(spare)
        if "choices" in columns:
            adopt("answer", *ANSWER_COLUMNS)
            adopt("input", "hint")
            if "label" in self and "label" not in self.named and "answer" not in columns:
                columns.add("answer")
                self["answer"], self.key_of["answer"] = self["label"], self.key_of["label"]
            elif "label" not in columns and folded(self.key_of.get("answer", "")) in NAMES["label"]:
                self["label"], self.key_of["label"] = self["answer"], self.key_of["answer"]  # for a classifier
        adopt("answer", *SPARE_NAMES["answer"])
        if "rejected_response" in columns and "answer" not in columns:
            adopt("chosen", *SPARE_NAMES["chosen"])
        if columns & {"images", "videos"} and not columns & {"answers", "label", "chosen"}:
            adopt("answer", "text")  # a caption
            if "answer" not in columns:
                adopt("answers", *SPARE_NAMES["answers"])
        if "question" not in columns and "input" in self:
            columns.add("question")
            self["question"], self.key_of["question"] = self.pop("input"), self.key_of.pop("input")
        adopt("question", *SPARE_NAMES["question"])
        if self.reading.question is not None:
            self.setdefault("question", self.reading.question)
        self.others = spare
        is_caption = self.key_of.get("answer", "").lower() == "caption" and "answer" not in self.named
        if is_caption and "answers" not in columns and are_texts(captions := structured(self["answer"])):
            del self["answer"]  # each is right by itself, whereas any other list is one answer in JSON
            self["answers"], self.key_of["answers"] = captions, self.key_of.pop("answer")
