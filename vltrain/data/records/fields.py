"""A record's fields under our names for them, whatever its tool or its author called them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from vltrain.data.records.reading import Reading, folded
from vltrain.errors import UserError

NAMES = {
    "messages": ("messages", "conversations", "conversation", "dialog", "dialogue", "texts"),
    "question": ("question", "prompt", "query", "instruction", "problem", "user", "human"),
    "answer": ("answer", "completion", "response", "output", "assistant", "solution", "caption"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "images": ("images", "image", "image_path", "image_paths", "image_file", "image_url", "img", "img_path", "photo"),
    "videos": ("videos", "video", "video_path", "video_file", "video_url"),
    "tools": ("tools", "functions"),
    "label": ("label", "labels"),
    **{name: (name,) for name in ("answers", "history", "chosen", "rejected", "margin", "objects", "audio", "audios")},
    **{f"rejected_{name}": (f"rejected_{name}",) for name in ("response", "messages", "images", "videos")},
}
# These mean something else often enough that they count only in a table that lacks the above.
SPARE_NAMES = {
    "question": ("text", "sentence"),
    "answer": ("target", "ground_truth", "reference"),
    "images": ("file_name", "filename", "file", "path", "file_path", "filepath"),
}
KNOWN_NAMES = {name for table in (NAMES, SPARE_NAMES) for names in table.values() for name in names}
MEDIA_SUFFIXES = {
    **dict.fromkeys(".jpg .jpeg .png .webp .gif .bmp .tif .tiff .avif .heic .heif .ppm .jp2".split(), "images"),
    **dict.fromkeys(".mp4 .mov .webm .mkv .avi .mpg .mpeg .flv .ogv .wmv".split(), "videos"),
}
_OURS = {theirs: ours for ours, names in NAMES.items() for theirs in names}
_SINGULARS = {"image": "images", "video": "videos"}
COLUMNS = (*NAMES, *_SINGULARS, "prompt", "completion")
_STRUCTURED = {"messages", "history", "images", "videos", "tools", "objects", "answers"}
_STRUCTURED |= {"rejected_messages", "rejected_images", "rejected_videos"}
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
        raise UserError("the line is not UTF-8. Save the file as UTF-8.")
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


def structured(value: Any) -> Any:
    """A list or an object that a table holds as text: in JSON, or as Python prints it. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return _DECODER.decode(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def media_kind(value: Any) -> str | None:
    """`images` or `videos`, if the value looks like one or a list of them."""
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    if not isinstance(value, str):
        return None
    is_inline = re.match(r"data:[\w/+.-]*;base64,", value)
    return "images" if is_inline else MEDIA_SUFFIXES.get(value[value.rfind(".") :].strip().lower())


def field_name(name: str) -> str:
    """Of a key of `data.columns`: `image` and `images` are one field."""
    return _OURS.get(name, name)


@lru_cache(maxsize=4096)
def _meanings(keys: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    named = [(field_name(ours), folded(theirs)) for ours, theirs in columns]
    chosen = [(ours, key) for ours, theirs in named for key in keys if folded(key) == theirs]
    taken = {ours for ours, _ in named}
    others = [(_OURS.get(folded(key)), key) for key in keys if key not in {key for _, key in chosen}]
    return chosen + [(ours, key) for ours, key in others if ours and ours not in taken]


def named_fields(fields: Mapping[str, Any], reading: Reading) -> dict[str, Any]:
    """Those that we read, and that hold something."""
    found: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for ours, key in _meanings(tuple(fields), reading.columns):
        value = structured(fields[key]) if ours in _STRUCTURED else fields[key]
        if (
            value is None
            or value != value
            or (value in ("", []) and ours in ("input", "system"))
            or (value == "" and ours != "answer")
        ):  # pandas writes NaN for nothing
            continue
        if ours in found and _is_filled(found[ours]) and _is_filled(value) and found[ours] not in (value, [value]):
            is_beside_turns = ours in ("question", "answer", "input") and "messages" in map(_OURS.get, fields)
            if not is_beside_turns and [found[ours]] != value:
                raise UserError(
                    f'the record has both "{keys[ours]}" and "{key}". Keep one, or name the one that is the {ours} '
                    "under data.columns."
                )
        if not _is_filled(found.get(ours)):
            found[ours], keys[ours] = value, key
    others = {folded(key): value for key, value in fields.items() if key not in keys.values()}
    is_table = "messages" not in found and not isinstance(found.get("question"), list)
    if is_table:
        _complete_table(found, others, {ours for ours, _ in _meanings(tuple(fields), reading.columns)}, reading)
    # A user who names the question's column has looked at the others, and chosen.
    if others and not any(ours in ("question", "prompt", "messages") for ours, _ in reading.columns):
        _refuse_unread(found, others, is_table)
    return found


def _is_filled(value: Any) -> bool:
    return value not in (None, "", [])


def _complete_table(found: dict[str, Any], spare: dict[str, Any], columns: set[str], reading: Reading) -> None:
    """It goes by the `columns` that the row has, filled or not, so that an empty cell changes no other's meaning."""

    def take(ours: str, theirs: str) -> None:
        columns.add(ours)
        if _is_filled(value := spare.pop(theirs)):
            found[ours] = value

    for name in SPARE_NAMES["images"]:
        if not found.keys() & {"images", "videos"} and (kind := media_kind(spare.get(name))):
            take(kind, name)
    for name in SPARE_NAMES["answer"]:
        if name in spare and "answer" not in columns:
            take("answer", name)
    if "text" in spare and columns & {"images", "videos"} and not columns & {"answer", "answers", "label", "chosen"}:
        take("answer", "text")  # a caption
    if "question" not in columns and "input" in found:
        columns.add("question")
        found["question"] = found.pop("input")
    for name in SPARE_NAMES["question"]:
        if name in spare and "question" not in columns:
            take("question", name)
    if reading.question is not None:
        found.setdefault("question", reading.question)


def _refuse_unread(found: Mapping[str, Any], others: Mapping[str, Any], is_table: bool) -> None:
    """Columns that the model would be expected to see."""
    has_media = bool(found.get("images") or found.get("videos"))
    for key, value in others.items():
        if not _is_filled(value) or key in _OURS:
            continue
        if re.fullmatch(r"(image|img|video)_?[0-9]+", key) if has_media else media_kind(value):
            if is_table or not re.search(r"""['"](image|video)(_url)?['"]""", repr(found)):
                raise _unread(f'"{key}" looks like media, but is not read', "image or video")
        elif is_table and re.fullmatch("choices|options|a|(option|choice)_?[a1]", key):
            raise _unread(f'"{key}" is not read, so the model would not see the choices', "input")
        elif is_table and key in SPARE_NAMES["question"] and as_text(found.get("answer", "\0")) not in as_text(value):
            raise _unread(f'"{key}" is not read, since another column was taken for the question', "question or input")


def _unread(fault: str, field: str) -> UserError:
    return UserError(
        f"the column {fault}. Name it under data.columns as the {field}, or name the column of the question or the "
        "messages there to leave it out."
    )
