"""How `vltrain init` reads a table whose columns nobody has named."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any

from vltrain.data.formats.files import DataFile
from vltrain.data.formats.sources.columns import likely_header
from vltrain.data.records.fields import (
    SETTING_NAMES,
    SPARE_NAMES,
    UNUSED,
    Fields,
    as_text,
    is_filled,
    media_kind,
    named_columns,
    snake_case,
    structured,
)
from vltrain.data.records.reading import Reading, folded, media_folder
from vltrain.data.records.remembered import relative_media
from vltrain.data.records.unread import FURTHER_MEDIA
from vltrain.errors import UserError
from vltrain.inputs.media.suffixes import find_media
from vltrain.training.recipe.media_root import count_media, find_media_root

_ROWS = 200  # that are looked at
_ID = re.compile(r"(.+_)?(id|uid|uuid|guid)|index|idx|row|row_(no|number)|no\.?|nr\.?|#|unnamed:_[0-9]+|column_[0-9]+")
_FILE = re.compile(r"(image|img|photo|scan|video|clip|file)_?(id|name)?|(file_?)?path")
_ABOUT_THE_ROW = re.compile(
    r"split|subset|fold|source|dataset|licen[sc]e|url|link|notes?|comments?|remarks?|annotator|labell?er|reviewer|"
    r"(annotated|labell?ed|checked|reviewed|created|updated|scanned)_(by|at|on)|(image|img)_(width|height|size)"
)
_ANSWERS = {"answer", "answers", "label", "chosen", "rejected", "messages"}


@dataclass
class Proposal:
    """For a recipe's `data`."""

    columns: dict[str, str | tuple[str, ...]] = field(default_factory=dict)
    question: str | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # columns, each with the reason

    def added_to(self, given: Reading) -> Reading:
        question = self.question if given.question is None else given.question
        return replace(given, columns=(*given.columns, *self.columns.items()), question=question)


def propose(file: DataFile, wants_text: bool | None, keeps_question: bool) -> Proposal:
    """`wants_text` is whether the task writes answers, if one is set. The answer is what no other field takes."""
    proposal, rows = Proposal(), _rows(file)
    first = _fields(rows, file, proposal)
    if first is None or not first.is_table:
        return proposal
    if media := _media_columns(first) or _id_column(first, file):
        proposal.columns |= media
        first = _fields(rows, file, proposal) or first
    has_media = bool(first.keys() & {"images", "videos"})
    asks = "question" in first.key_of and (
        wants_text or folded(first.key_of["question"]) not in SPARE_NAMES["question"]
    )
    # On a document, a reference is more often one of its fields than the right answer.
    is_field = folded(first.key_of.get("answer", "")) == "reference" and "answer" not in first.named and not asks
    has_answer = not (first.columns | first.named).isdisjoint(_ANSWERS)
    if (has_media or asks) and (not has_answer or (is_field and len(first.others) > 1)):
        _propose_answer(proposal, rows, first, wants_text is not False)
        first = _fields(rows, file, proposal) or first
    is_new = "answer" in proposal.columns or "answer" in first.joined
    if is_new and "question" not in first and "question" not in first.columns and not keeps_question:
        proposal.question = _question(first)
    return proposal


def _rows(file: DataFile) -> list[dict[str, Any]]:
    """Also of a sheet whose header has no name that we know."""

    def read(reading: Reading) -> list[dict[str, Any]]:
        rows = []
        for record in islice(replace(file, reading=reading).records(), _ROWS):
            with suppress(UserError):
                rows.append(record.given)
        return rows

    try:
        return [] if file.path.is_dir() else read(file.reading)
    except UserError:
        if not (header := likely_header(file)):
            raise
    return read(replace(file.reading, columns=(*file.reading.columns, (UNUSED, header))))


def _fields(rows: Sequence[dict[str, Any]], file: DataFile, proposal: Proposal) -> Fields | None:
    """Of a row that has each column's first value."""
    keys = dict.fromkeys(key for row in rows for key in row)
    row = {key: next(filter(is_filled, (each.get(key) for each in rows)), None) for key in keys}
    with suppress(UserError):  # the records say what is wrong with them
        return Fields(row, proposal.added_to(file.reading), media_folder(file.path, file.reading.media_root))
    return None


def _media_columns(first: Fields) -> dict[str, str | tuple[str, ...]]:
    """If no column is named as one, or if there are further ones such as image_2."""
    if first.named & {"images", "videos"}:
        return {}
    kinds = {key: media_kind(structured(first.given[key])) for key in first.others.values()}
    for kind in ("images", "videos"):
        own = first.key_of.get(kind)
        if own or not first.keys() & {"images", "videos"}:
            further = {key for key in kinds if FURTHER_MEDIA.fullmatch(snake_case(key)) and kinds[key] in (kind, None)}
            found = {key for key in kinds if kinds[key] == kind and (not own or key in further)}
            is_text = "question" in first.key_of and not further  # a text may name the document that it is from
            if found and not (is_text and all(str(first.given[key]).lower().endswith(".pdf") for key in found)):
                empty = {key for key in further if not is_filled(first.given[key])}
                keys = tuple(key for key in first.given if key in {own, *found, *empty})
                return {kind.removesuffix("s"): keys if len(keys) > 1 else keys[0]}
    return {}


def _id_column(first: Fields, file: DataFile) -> dict[str, str | tuple[str, ...]]:
    """One whose cells are the names of images or videos nearby, but for their suffixes."""
    if not (first.columns | first.named).isdisjoint(("images", "videos")):
        return {}
    keys = [key for name, key in first.others.items() if _FILE.fullmatch(name)]
    if "question" not in first.columns:  # a text's id may be an unrelated image's name by chance
        keys += [key for name, key in first.others.items() if _ID.fullmatch(name) or key == next(iter(first.given))]
    for key in dict.fromkeys(keys):
        trial = replace(file, reading=replace(file.reading, columns=(*file.reading.columns, ("image", key))))
        folder = media_folder(file.path, file.reading.media_root or find_media_root(trial))
        if count_media(names := relative_media(trial), folder) > len(names) / 2:
            is_video = any(media_kind(find_media(folder, name).name) == "videos" for name in names)
            return {"video" if is_video else "image": key}
    return {}


def _propose_answer(proposal: Proposal, rows: Sequence[dict[str, Any]], first: Fields, wants_text: bool) -> None:
    media = first.key_of.get("images") or first.key_of.get("videos")
    taken = {folded(theirs) for _, theirs in named_columns(first.reading)}
    taken |= {folded(key) for name, key in first.key_of.items() if name != "answer"}
    taken |= {folded(key) for keys in first.joined.values() for key in keys.values()}
    others = [key for key in first.given if folded(key) not in taken]
    others = [key for key in others if snake_case(key) not in SETTING_NAMES["reasoning"]]
    reasons = {key: reason for key in others if (reason := _why_no_answer(key, rows, media))}
    if not (keys := tuple(key for key in others if key not in reasons)) or (len(keys) > 1 and not wants_text):
        return
    if media and first.named.isdisjoint(("images", "videos")):
        proposal.columns["image" if "images" in first.key_of else "video"] = media
    proposal.columns["answer" if wants_text else "label"] = keys if len(keys) > 1 else keys[0]
    proposal.left_out = reasons


def _why_no_answer(key: str, rows: Sequence[dict[str, Any]], media: str | None) -> str | None:
    name, cells = snake_case(key), [as_text(row[key]).strip() for row in rows if is_filled(row.get(key))]
    if not cells:
        return "empty"
    counts = key == next(iter(rows[0])) and cells in ([str(at + start) for at in range(len(rows))] for start in (0, 1))
    stems = [PureWindowsPath(as_text(row.get(media or ""))[-200:]).stem for row in rows]
    if _ID.fullmatch(name) or (len(cells) > 2 and (counts or cells == stems)):
        return "an id"
    if media_kind(cells[0]):
        return "a file"
    if name in ("split", "subset", "fold"):
        return "the rows of all its splits are taken"
    is_size = name in ("width", "height") and {"xmax", "x_max", "x2"} & set(map(snake_case, rows[0]))
    return "about the row" if is_size or _ABOUT_THE_ROW.fullmatch(name) else None


def _question(first: Fields) -> str | None:
    if "answer" not in first.joined:
        name = snake_case(first.key_of.get("answer", "")).replace("_", " ")
        return None if "choices" in first else f"What is the {name}?" if name else None
    *others, last = (json.dumps(name, ensure_ascii=False) for name in first.joined["answer"])
    keys = f"keys {', '.join(others)} and {last}" if others else f"key {last}"
    return f"Read the {'video' if 'videos' in first else 'image'}, and answer in JSON with the {keys}."
