"""What a table's first rows say of its columns."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, takewhile

from vltrain.data.formats.choices import FORMS, OPTION_COLUMNS, Meanings, proven_form
from vltrain.data.formats.csv import top_rows
from vltrain.data.formats.files import DataFile
from vltrain.data.formats.json import parsed
from vltrain.data.formats.workbook import sheet_top
from vltrain.data.records.fields import NAMES, UNUSED, is_filled, media_kind, named_columns, snake_case
from vltrain.data.records.reading import folded
from vltrain.data.records.record import Record
from vltrain.data.records.shapes import chosen_options, options_of
from vltrain.errors import UserError

_FOR_NAMES, _FOR_ANSWERS = 20, 2000  # rows


def _records(files: Sequence[DataFile], count: int) -> Iterator[Record]:
    """A file that can't be read is reported when it is checked."""
    with suppress(UserError):
        yield from islice(chain.from_iterable(replace(file, places=()).records() for file in files), count)


def first_columns(file: DataFile) -> list[str]:
    # As unused, the labels are not all read first to find their type.
    passed_over = (*(theirs for _, theirs in named_columns(file.reading)), *NAMES["label"])
    names, rows = dict[str, None](), replace(file, reading=replace(file.reading, columns=((UNUSED, passed_over),))).rows
    with suppress(UserError):
        for row in islice(rows(), _FOR_NAMES):
            names |= dict.fromkeys(given if isinstance(given := parsed(row.text), dict) else ())
    return list(names)


def likely_header(file: DataFile) -> tuple[str, ...]:
    """Of a sheet with no name that we know: the row above the first that names a medium, or else the widest."""
    if (kind := file.format) not in ("CSV", "workbook"):
        return ()
    rows = top_rows(file.path, file.reading.encoding) if kind == "CSV" else sheet_top(file.path, file.sheet)
    filled = [cells for row in rows if (cells := tuple(filter(None, map(str.strip, row))))]
    above = list(takewhile(lambda cells: not any(map(media_kind, cells)), filled))
    header = max(filled, key=len, default=()) if above == filled else above[-1] if above else ()
    return header if len(header) > 1 else ()


def without_options(file: DataFile) -> DataFile:
    """As release 0.1.0 read a table whose question's column was named."""
    named = named_columns(file.reading)
    if file.path.is_dir() or {ours for ours, _ in named} & {"question", "choices"} != {"question"}:
        return file
    taken = {folded(theirs) for _, theirs in named}
    if not (
        own := [key for key in first_columns(file) if snake_case(key) in OPTION_COLUMNS and folded(key) not in taken]
    ):
        return file
    unused = (*(theirs for ours, theirs in named if ours == UNUSED), *own)
    columns = (*(each for each in file.reading.columns if each[0] != UNUSED), (UNUSED, unused))
    return replace(file, reading=replace(file.reading, columns=columns))


def with_answer_form(files: list[DataFile]) -> list[DataFile]:
    """Beside options, an answer of 2 may be the second, the third or a text. Other rows may show which."""
    named = {ours for ours, _ in files[0].reading.columns}
    if files[0].path.is_dir() or not named.isdisjoint(FORMS):
        return files
    if "choices" not in named and OPTION_COLUMNS.isdisjoint(map(snake_case, first_columns(files[0]))):
        return files
    columns, meanings = set[str](), list[Meanings]()
    for record in _records(files, _FOR_ANSWERS):
        with suppress(UserError):
            fields = record.fields
            if (options := options_of(fields)) and is_filled(fields.get("answer")) and "answer" not in fields.joined:
                meanings.append(options.meanings(chosen_options(fields["answer"], options)))
                columns.add(fields.key_of["answer"])
    if len(columns) != 1 or not (form := proven_form(meanings)):
        return files
    answer = form, columns.pop()
    others = ([each for each in file.reading.columns if each[0] not in ("answer", "completion")] for file in files)
    return [
        replace(file, reading=replace(file.reading, columns=(*own, answer)))
        for file, own in zip(files, others, strict=True)
    ]
