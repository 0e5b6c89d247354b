"""From a run's data files to what its export remembers of them, and from that to how another file is read."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from vltrain.data.formats.files import DataFile
from vltrain.data.formats.streams import stamp
from vltrain.data.records.fields import UNUSED, Fields, field_name, media_kind, named_columns
from vltrain.data.records.media import media_value
from vltrain.data.records.reading import Column, Reading, folded, media_folder
from vltrain.errors import UserError
from vltrain.inputs.conversation import sources
from vltrain.inputs.media.suffixes import find_media
from vltrain.inputs.run_settings import RunSettings, SourceSettings
from vltrain.platform.paths import typed_path

_LOOKED_AT = 20
_MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "video_url")


def source_settings(parts: Sequence[Sequence[DataFile]]) -> list[SourceSettings]:
    """One for each way in which these sources are read."""
    ways: dict[str, list[DataFile]] = {}
    for files in parts:
        columns, question = dict(files[0].reading.columns), _question_in_use(files[0])
        way = SourceSettings(columns=columns, question=question, media_root=_root_nearby(files[0]))
        ways.setdefault(way.model_dump_json(), []).extend(files)
    found = [SourceSettings.model_validate_json(way) for way in ways]
    for way, files in zip(found, ways.values(), strict=True) if len(ways) > 1 else ():
        way.files = sorted(set(map(_digest, files)))
    return found


def _root_nearby(file: DataFile) -> str | None:
    """From the file's folder. A longer way would tell whoever gets the export of this machine's folders."""
    if not file.reading.media_root or file.path.is_dir():
        return None
    way = Path(os.path.relpath(typed_path(file.reading.media_root), beside := media_folder(file.path, None)))
    is_near = way.parts.count("..") < min(2, len(beside.absolute().parents))
    return str(way) if is_near and way.parts else None


def _question_in_use(file: DataFile) -> str | None:
    """`data.question` does nothing to records that are conversations already."""
    for record in islice(file.records(), _LOOKED_AT) if file.reading.question else ():
        with suppress(UserError):
            if "messages" not in record.fields and not isinstance(record.fields.get("question"), list):
                return file.reading.question
    return "" if _asks_nothing(file) else None


def _asks_nothing(file: DataFile) -> bool:
    """Whether its first records show media without a word."""
    for record in islice(file.records(), _LOOKED_AT):
        with suppress(UserError):
            asked = [turn for turn in record.conversation() if turn.role == "user"]
            return bool(sources(asked)) and not any(turn.text.strip() for turn in asked)
    return False


def _digest(file: DataFile) -> str:
    return (file.digest() if file.path.is_dir() else stamp(file.path).hex())[:16]


def as_in_run(file: DataFile, given: Reading, run: RunSettings) -> DataFile:
    """What the user has `given` comes first. Of the run's columns, those that the file has are taken."""
    ways = _fitting(file, run.sources)
    named, taken = {field_name(ours) for ours, _ in given.columns}, _names(given.columns)
    choices = [
        {
            ours: theirs
            for ours, theirs in way.columns.items()
            if field_name(ours) not in named and (ours == UNUSED or _names([(ours, theirs)]).isdisjoint(taken))
        }
        for way in ways
    ] or [{}]
    if differing := [
        pair for own in choices for pair in own.items() if any(pair not in each.items() for each in choices)
    ]:
        ours, theirs = differing[0]
        raise UserError(
            f"the model's run read its sources in several ways, and {file.path} fits more than one. Name its columns, "
            f"as in --column {ours}={theirs if isinstance(theirs, str) else ','.join(theirs)}."
        )
    replaced = set(map(field_name, choices[0]))
    kept = [(ours, theirs) for ours, theirs in file.reading.columns if field_name(ours) not in replaced]
    system = run.system if given.system is None else given.system
    reading = replace(file.reading, columns=(*kept, *choices[0].items()), system=system, boxes=given.boxes or run.boxes)
    reading = replace(
        reading, media_root=given.media_root or _root_as_in_run(replace(file, reading=reading), ways, run)
    )
    file = replace(file, reading=reading)
    if given.question is not None:
        return file
    questions = sorted({way.question for way in ways if way.question is not None})
    if len(questions) > 1 and _asks_nothing(file):
        raise UserError(
            f"{file.path} has no question, and the model's run had several. Give one as --question: "
            f"{', '.join(map(repr, questions))}."
        )
    if run.is_lost and _asks_nothing(file):
        raise UserError(
            f"{file.path} has no question, and this export is too old to say which its run asked. Give it as "
            "--question, which may be ''."
        )
    if len(questions) == 1 and questions[0]:
        return replace(file, reading=replace(reading, question=questions[0], asks_in_messages=True))
    return file


def _root_as_in_run(file: DataFile, ways: Sequence[SourceSettings], run: RunSettings) -> str | None:
    """The file may be laid out as the run's were, or have its media beside it, or name the run's own."""
    if file.path.is_dir() or not (run.media_roots or any(way.media_root for way in run.sources)):
        return None
    beside = str(media_folder(file.path, None))
    alike = [os.path.normpath(Path(beside, way.media_root or "")) for way in ways]
    names, roots = relative_media(file), [*alike, beside, *run.media_roots]
    found = {root: sum(os.path.lexists(find_media(typed_path(root), name)) for name in names) for root in roots}
    best = [root for root, count in found.items() if count == max(found.values()) > 0]
    roots = list({os.path.realpath(root): root for root in [each for each in best if each in alike] or best}.values())
    if len(roots) > 1:
        raise UserError(f"the media of {file.path} may be those in {' or in '.join(roots)}. Name one as --media-root.")
    return roots[0] if roots and roots[0] != beside else None


def relative_media(file: DataFile) -> list[str]:
    """The relative paths that its first records name."""
    found: list[str] = []
    for record in islice(file.records(), _LOOKED_AT):
        with suppress(UserError):
            fields = Fields(record.given, record.reading, media_folder(file.path, file.reading.media_root))
            found += (path for key, value in fields.items() for path in _paths(value, key in _MEDIA_KEYS))
            cells = (media_value(fields.get(key)) for key in ("images", "videos"))  # which may lack their suffixes
            found += (cell for cell in cells if isinstance(cell, str) and not cell.startswith("data:"))
    return [path for path in dict.fromkeys(found) if "://" not in path and not typed_path(path).is_absolute()]


def _paths(value: Any, is_media: bool) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (path for key, each in value.items() for path in _paths(each, is_media or key in _MEDIA_KEYS))
    elif isinstance(value, list):
        yield from (path for each in value for path in _paths(each, is_media))
    elif is_media and isinstance(value, str) and media_kind(value) and not value.startswith("data:"):
        yield value


def _fitting(file: DataFile, ways: Sequence[SourceSettings]) -> list[SourceSettings]:
    """The way in which the run read this very file, or else those that name the most of its columns."""
    if any(way.files for way in ways):
        digest = _digest(file)
        ways = [way for way in ways if digest in way.files] or ways
    present = _columns_among(file, [pair for way in ways for pair in way.columns.items()])
    narrowed = [
        {ours: theirs for ours, theirs in way.columns.items() if _names([(ours, theirs)]) & present} for way in ways
    ]
    fits = [(len(own), len(own) == len(way.columns)) for way, own in zip(ways, narrowed, strict=True)]
    best = max(fits, default=None)
    return [
        SourceSettings(columns=own, question=way.question, media_root=way.media_root)
        for way, own, fit in zip(ways, narrowed, fits, strict=True)
        if fit == best or not (best and best[0])
    ]


def _names(columns: Sequence[Column]) -> set[str]:
    return {folded(theirs) for _, theirs in named_columns(Reading(tuple(columns)))}


def _columns_among(file: DataFile, columns: Sequence[Column]) -> set[str]:
    """A record may lack what the next one has, so the file is read until all are found."""
    wanted, found = _names(columns), set[str]()
    trial = replace(file, reading=replace(file.reading, columns=(*file.reading.columns, *columns)))
    for record in trial.records() if wanted else ():
        with suppress(UserError):
            found |= wanted.intersection(map(folded, record.given))
        if found == wanted:
            break
    return found
