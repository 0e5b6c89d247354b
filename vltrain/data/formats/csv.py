"""CSV and TSV. Cells stay text, as typed."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from vltrain.data.formats.json import open_text
from vltrain.data.records.fields import KNOWN_NAMES, structured
from vltrain.data.records.reading import Reading, Row, folded
from vltrain.errors import UserError

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 30
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_MAY_HOLD_MESSAGES = ("prompt", "completion", "chosen", "rejected")

csv.field_size_limit(1 << 30)  # a cell may hold a data URL


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def _find_header(path: Path, reading: Reading) -> _Header:
    """The first line with the most column names that we know. Titles and notes may stand above it."""
    known = KNOWN_NAMES | {folded(theirs) for _, theirs in reading.columns}
    with open_text(path) as file:
        lines = list(islice(file, _LINES_BEFORE_HEADER))
    candidates = [
        _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
    ]

    def merit(header: _Header) -> int:
        return min(2, len(known & set(map(folded, header.cells))))  # a row of data may hold such words too

    if not (header := max(candidates, key=merit, default=None)) or not merit(header):
        first = next((line.strip()[:120] for line in lines if line.strip()), "")
        raise UserError(
            f"{path} has no header that names a question, an answer or an image; it begins with {first!r}. Add one, "
            "or name its columns under data.columns, such as {question: ..., answer: ...}."
        )
    for name, count in Counter(map(folded, header.cells)).items():
        if count > 1 and name in known:
            raise UserError(f"{path}:{header.line}: there are {count} columns named {name}. Rename all but one.")
    is_spaced = lines[header.line - 1].count(f"{header.delimiter} ") >= len(header.cells) - 1 > 0
    return header._replace(delimiter=header.delimiter + " " * is_spaced)


def _cells(path: Path, header: _Header) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Each row's first line, and its cells, or what is wrong with it."""
    delimiter, names = header.delimiter[0], [cell.strip() for cell in header.cells]
    width = 0  # of the first row: some programs end each with a delimiter
    with open_text(path) as file:
        lines = islice(file, header.line, None)
        rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=len(header.delimiter) > 1)
        while True:
            line = header.line + rows.line_num + 1
            try:
                if (cells := next(rows, None)) is None:
                    return
            except csv.Error as error:
                yield line, f'its quotes are unbalanced ({error}). Put the cell in quotes, and double each " in it.'
                continue
            has_unnamed_text = bool("".join(cells[len(names) :]).strip())
            if not has_unnamed_text:
                width = width or len(cells)
            if has_unnamed_text or (len(cells) > max(width, len(names)) and any(cells)):
                counts = f"it has {len(cells)} cells, and the header {len(names)}"
                yield line, f"{counts}. Put a cell that holds {delimiter!r} in quotes."
            elif "".join(cells).strip() and [cell.strip("\ufeff ") for cell in cells] != names:
                yield line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}


def _has_numbers(path: Path, header: _Header, name: str) -> bool:
    """Decided for the whole column, so that beside a class 007 the class 12 is a name too."""
    numbers = others = 0
    for _, cells in _cells(path, header):
        if isinstance(cells, dict) and (cell := cells.get(name, "").strip()):
            is_number = bool(_NUMBER.fullmatch(cell))
            if cell.isdecimal() and not is_number:
                return False
            numbers, others = numbers + is_number, others + (not is_number)
    return numbers > 4 * others


def csv_rows(path: Path, reading: Reading) -> Iterator[Row]:
    header, ours = _find_header(path, reading), {folded(theirs): name for name, theirs in reading.columns}
    meanings = {cell.strip(): ours.get(folded(cell), folded(cell)) for cell in header.cells}
    labels = {name for name, meaning in meanings.items() if meaning in ("label", "labels")}
    numeric = {name for name in labels if _has_numbers(path, header, name)}

    def value(name: str, cell: str) -> str:
        """As JSON."""
        if not cell.strip():
            return "null"
        if name in numeric and _NUMBER.fullmatch(cell.strip()):
            return cell.strip()
        if name in labels:
            return json.dumps(structured(cell.strip()), ensure_ascii=False)
        if meanings[name] in _MAY_HOLD_MESSAGES:
            with suppress(LookupError, TypeError):
                if (messages := structured(cell))[0]["role"]:
                    return json.dumps(messages, ensure_ascii=False)
        return json.dumps(cell, ensure_ascii=False)

    for line, cells in _cells(path, header):
        if isinstance(cells, str):
            yield Row(line, "", fault=cells)
        else:
            # Not one json.dumps, which would write the label 0.50 as 0.5: answer files hold a digest of this text.
            members = ", ".join(f"{json.dumps(name)}: {value(name, cell)}" for name, cell in cells.items())
            yield Row(line, "{" + members + "}")
