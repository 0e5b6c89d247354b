"""CSV and TSV."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from vltrain.data.formats.streams import open_text
from vltrain.data.formats.table import LINES_BEFORE_HEADER, Cells, merit, no_header, refuse_repeats, table_rows
from vltrain.data.records.fields import media_kind, named_columns
from vltrain.data.records.reading import Reading, Row
from vltrain.errors import UserError

_DELIMITERS = ",;\t|"
_UNDECODED = re.compile("[\udc80-\udcff]")
_QUOTE_IT = 'Put the cell in quotes, and double each " in it.'

csv.field_size_limit(1 << 30)  # a cell may hold a data URL


class _Layout(NamedTuple):
    line: int  # the header's
    delimiter: str
    names: list[str]
    encoding: str | None
    is_spaced: bool = False  # a space follows each delimiter
    has_quoting: bool = True


def top_rows(path: Path, encoding: str | None) -> list[list[str]]:
    """The first lines' cells, by the delimiter that sets most media paths apart, or else most cells."""
    with open_text(path, encoding) as file:
        lines = list(islice(file, LINES_BEFORE_HEADER))
    tables = ([next(csv.reader([line], delimiter=each), []) for line in lines] for each in _DELIMITERS)
    parted = [(rows, [cell for row in rows if len(row) > 1 for cell in row]) for rows in tables]
    return max(parted, key=lambda each: (sum(media_kind(cell) is not None for cell in each[1]), len(each[1])))[0]


def _find_layout(path: Path, reading: Reading) -> _Layout:
    """The header is the first line with the most column names that we know. Titles and notes may stand above it."""
    with open_text(path, reading.encoding) as file:
        lines = list(islice(file, LINES_BEFORE_HEADER))
    candidates = [
        _Layout(number, delimiter, [cell.strip() for cell in cells], reading.encoding)
        for number, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    layout = max(candidates, key=lambda each: merit(each.names, reading), default=None)
    is_found = layout and merit(layout.names, reading)
    if not is_found or not all(theirs.isascii() for _, theirs in named_columns(reading)):
        for number, line in enumerate(lines[: layout.line if layout and is_found else 1], 1):
            if _UNDECODED.search(line):
                raise UserError(
                    f"{path}:{number}: the line is not UTF-8. Save the file as UTF-8, or name its encoding, such as "
                    "cp1252, in data.encoding or --encoding."
                )
    if not layout or not is_found:
        raise no_header(path, next((line.strip() for line in lines if line.strip()), ""))
    refuse_repeats(f"{path}:{layout.line}", layout.names, reading)
    header = lines[layout.line - 1]
    layout = layout._replace(is_spaced=header.count(f"{layout.delimiter} ") >= len(layout.names) - 1 > 0)
    if layout.delimiter == "\t" and not header.startswith('"'):
        return layout._replace(has_quoting=not _is_unquoted(path, layout))
    return layout


def _split(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str], list[str] | csv.Error]]:
    """Each row's first line's number, its lines, and its cells."""
    taken: list[str] = []

    def noted(line: str) -> str:
        taken.append(line)
        return line

    with open_text(path, layout.encoding) as file:
        rows = csv.reader(
            map(noted, islice(file, layout.line, None)),
            delimiter=layout.delimiter,
            strict=True,
            skipinitialspace=layout.is_spaced,
            quoting=csv.QUOTE_MINIMAL if layout.has_quoting else csv.QUOTE_NONE,
        )
        while True:
            line, taken = layout.line + rows.line_num + 1, []
            try:
                yield line, taken, next(rows)
            except csv.Error as error:
                yield line, taken, error
            except StopIteration:
                return


def _are_rows(lines: list[str], layout: _Layout) -> bool:
    """Whether each of the lines that quotes have joined is a whole row by itself. An indented line of code is not."""
    rows = [line.split(layout.delimiter) for line in lines if line.strip()]
    return all(len(cells) == len(layout.names) > 1 for cells in rows) and all(cells[0] for cells in rows[1:])


def _is_unquoted(path: Path, layout: _Layout) -> bool:
    """pandas and Excel quote a TSV's cells as a CSV's, while most scripts just join them with tabs.

    A file is of the second kind if it has a quote that the first would not write, and none that only they would.
    """
    has_stray_quote = False
    for _, lines, cells in _split(path, layout):
        if '"' not in lines[0]:
            continue
        plain = lines[0].rstrip("\n").split("\t")
        if isinstance(cells, csv.Error):
            has_stray_quote |= _are_rows(lines[:1], layout)
        elif len(lines) > 1 or len(plain) != len(cells):
            if not _are_rows(lines, layout):
                return False
            has_stray_quote = True
        elif any(cell.startswith('"') and '""' in cell[1:-1] for cell in plain):
            return False
        else:
            has_stray_quote |= any('"' in cell and not cell.lstrip().startswith('"') for cell in plain)
    return has_stray_quote


def _is_joined_by_a_lone_quote(lines: list[str], layout: _Layout) -> bool:
    """Rather than being a cell that begins with a line break, and goes on in prose or in indented code."""
    first, *others = (line.rstrip("\n").split(layout.delimiter) for line in lines if line.strip())
    is_prose = any(cell.startswith(" ") for cells in others for cell in cells[1:])
    are_rows = all(1 < len(cells) <= len(layout.names) for cells in others) and any(cells[0] for cells in others)
    return '"' in first and are_rows and not is_prose


def _cells(path: Path, layout: _Layout) -> Cells:
    names, width = layout.names, 0  # that of the first row: some programs end each with a delimiter
    for line, lines, cells in _split(path, layout):
        if isinstance(cells, csv.Error):
            yield line, f"its quotes are unbalanced ({cells}). {_QUOTE_IT}"
            continue
        has_unnamed_text = bool("".join(cells[len(names) :]).strip())
        if not has_unnamed_text:
            width = width or len(cells)
        if len(lines) > 2 and _is_joined_by_a_lone_quote(lines, layout):
            yield line, f'a lone " joins it with the rows up to line {line + len(lines) - 1}. {_QUOTE_IT}'
        elif has_unnamed_text or (len(cells) > max(width, len(names)) and any(cells)):
            counts = f"it has {len(cells)} cells, and the header {len(names)}"
            yield line, f"{counts}. Put a cell that holds {layout.delimiter!r} in quotes."
        elif "".join(cells).strip() and cells != ["```"] and [cell.strip("\ufeff ") for cell in cells] != names:
            yield line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}


def csv_rows(path: Path, reading: Reading) -> Iterator[Row]:
    layout = _find_layout(path, reading)
    return table_rows(path, layout.names, lambda: _cells(path, layout), reading)
