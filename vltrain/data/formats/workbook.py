"""Excel and OpenDocument workbooks. A cell is read as the sheet shows it, but a date as ISO 8601 writes it."""

import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cache
from itertools import chain, repeat, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from vltrain.data.formats.splits import Wanted, chosen_split, word_of
from vltrain.data.formats.streams import ZIP_START, open_bytes, start_of
from vltrain.data.formats.table import (
    LINES_BEFORE_HEADER,
    Cells,
    merit,
    names_for,
    no_header,
    read_names,
    refuse_repeats,
    table_rows,
)
from vltrain.data.records.reading import Reading, Row, folded
from vltrain.errors import UserError

logger = logging.getLogger(__name__)

_XLS_START = b"\xd0\xcf\x11\xe0"
_XLSX_PART = "xl/workbook.xml"
_ODS_PART = "content.xml"
# Quoted text, an escaped sign, a currency, a colour or a locale, and padding.
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]<>=]*\]|[_*].')
_DIGITS = re.compile(r"General|@|(?=\.?[0#?])([0#?]*(?:,[0#?]+)*)(?:\.([0#?]*))?(E\+0+)?")
_ISO_DATE = re.compile(r"yyyy\\?-mm\\?-dd", re.IGNORECASE)


class _Note(NamedTuple):
    """What an .xlsx file says of a cell beyond its value."""

    number_format: str = "General"
    fault: str | None = None


def _parts(path: Path) -> list[str]:
    if not start_of(path).startswith(ZIP_START):
        return []
    with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
        return archive.namelist()


def is_workbook(path: Path) -> bool:
    parts = {_XLSX_PART, "xl/workbook.bin", _ODS_PART}
    return start_of(path).startswith(_XLS_START) or not parts.isdisjoint(_parts(path))


@contextmanager
def _opened(path: Path) -> Iterator[CalamineWorkbook]:
    try:
        with open_bytes(path) as file, CalamineWorkbook.from_filelike(file) as book:
            yield book
    except CalamineError as error:
        raise UserError(f"{path} can't be read as a workbook ({error}). Save it as .xlsx, with no password.") from None


def _header_of(rows: list[list[Any]], reading: Reading) -> tuple[int, list[str]]:
    """Its index, and its names."""
    lines = enumerate([_plain(value).strip() for value in row] for row in rows[:LINES_BEFORE_HEADER])
    return max(lines, key=lambda each: merit(each[1], reading), default=(0, []))


def sheet_top(path: Path, sheet: str | None) -> list[list[str]]:
    with _opened(path) as book:
        table = book.get_sheet_by_name(sheet or book.sheet_names[0], load_merged_cells=False)
        return [list(map(_plain, row)) for row in table.to_python(False, LINES_BEFORE_HEADER)]


def _merits(path: Path, reading: Reading) -> dict[str, int]:
    """The merit of each worksheet's header. That of a hidden one is 0, so that it is read only by name."""
    with _opened(path) as book:
        return {
            each.name: merit(_header_of(top, reading)[1], reading) * (each.visible == SheetVisibleEnum.Visible)
            for each in book.sheets_metadata
            if each.typ == SheetTypeEnum.WorkSheet
            for top in [
                book.get_sheet_by_name(each.name, load_merged_cells=False).to_python(False, LINES_BEFORE_HEADER)
            ]
        }


def chosen_sheet(path: Path, wanted: Wanted, reading: Reading) -> str | None:
    """Sheets are splits, apart from those of notes."""
    merits = _merits(path, reading)
    if wanted.split:
        return chosen_split(merits, str(path), wanted)
    tables = [name for name, own in merits.items() if own == max(merits.values()) or (own and word_of(name))]
    if len(tables) > 1 and any(merits.values()):
        if not any(map(word_of, tables)):
            raise UserError(
                f"{path} has several sheets of records: {', '.join(tables)}. Name one, as in {{path: ..., split: "
                f"{tables[0]}}}, or list each as a source."
            )
        return chosen_split(tables, str(path), wanted, are_stated=False)
    if len(merits) > 1:
        logger.info("Of the sheets of %s (%s), reading only '%s'.", path, ", ".join(merits), tables[0])
    return next(iter(tables), None)


def _notes(path: Path, sheet: str) -> Iterator[list[_Note]]:
    """For each row. calamine gives no formats, and an empty cell for a formula without a result."""
    if _XLSX_PART not in _parts(path):
        return
    import openpyxl

    def rows(data_only: bool) -> Any:
        with open_bytes(path) as file, warnings.catch_warnings(action="ignore"):
            cells = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=data_only)[sheet]
        cells.reset_dimensions()  # some programs write wrong ones
        return cells.iter_rows()

    def note(result: Any, typed: Any) -> _Note:
        if typed.data_type == "f" and result.value is None and result.data_type == "n":
            return _Note(fault="has a formula without a result. Open the workbook in a spreadsheet, and save it.")
        return _Note(result.number_format or "General")

    try:
        yield from (list(map(note, *both)) for both in zip(rows(True), rows(False), strict=True))
    except (ValueError, TypeError, LookupError, SyntaxError) as error:
        raise UserError(f"{path} can't be read as a workbook ({error}). Save it again as .xlsx.") from None


def _refuse_spanned_rows(path: Path) -> None:
    """In an .ods file, where calamine reads such a cell in its first row alone."""
    with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
        if re.search(rb'number-rows-spanned="(?!1")', archive.read(_ODS_PART)):
            raise UserError(f"{path} has cells that are merged over several rows. Unmerge them, or save it as .xlsx.")


def _plain(value: Any) -> str:
    if isinstance(value, CellError):
        return value.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{Decimal(f'{value:.15g}'):f}"  # a spreadsheet's precision, at which 0.1 + 0.2 is 0.3
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def _shown(value: float, number_format: str) -> str | None:
    """None if the format is beyond us. A negative number always has a minus, even where a colour would mark it."""

    def literal(start: int, end: int | None) -> str:
        return _LITERAL.sub(lambda found: "".join(found.groups("")), number_format[start:end])

    masked = _LITERAL.sub(lambda found: " " * len(found[0]), number_format).partition(";")[0]
    number, runs = abs(Decimal(_plain(value))).scaleb(2 * masked.count("%")), list(_DIGITS.finditer(masked))
    if not runs or re.search(r"[\[/,]", _DIGITS.sub("", masked)):  # a condition, a fraction or a scale
        return None
    if len(runs) > 1:  # such as 00000-0000
        width = sum(len(run[0]) for run in runs)
        if any(run[0].strip("0") for run in runs) or value < 0 or value % 1 or len(f"{number:.0f}") > width:
            return None
        digits = iter(f"{number:0{width}.0f}")
        filled = "".join(
            next(digits) if mark == "0" else sign for mark, sign in zip(masked, number_format, strict=False)
        )
        return _LITERAL.sub(lambda found: "".join(found.groups("")), filled).strip()
    whole, decimals, exponent = runs[0].groups("")
    if runs[0][0] in ("General", "@"):
        text = f"{number:f}"
    elif exponent:
        text = f"{float(number):.{len(decimals)}E}"
    else:
        with localcontext(rounding=ROUND_HALF_UP):
            before, _, after = f"{number:{',' if ',' in whole else ''}.{len(decimals)}f}".partition(".")
        after = after.rstrip("0").ljust(decimals.count("0"), "0")
        text = before.zfill(whole.count("0")) + f".{after}" * bool(after)
    return "-" * (value < 0) + (literal(0, runs[0].start()) + text + literal(runs[0].end(), len(masked))).strip()


def _text(value: Any, note: _Note, is_label: bool) -> str:
    """A label keeps its exact value, unless its format makes a code of it, such as 007."""
    if isinstance(value, CellError):
        raise UserError(f"holds {f'the error {value.value}' if value.value else 'an error'}. Correct it.")
    if note.fault:
        raise UserError(note.fault)
    if type(value) not in (int, float) or (is_label and not re.fullmatch("00+", note.number_format)):
        return _plain(value)
    if (text := _shown(value, note.number_format)) is None:
        raise UserError(f"has the number format {note.number_format}, which is not supported. Store it as text.")
    return text


@cache
def _tell_of_dates(path: Path, column: str) -> None:
    """Once. What a date looks like depends on the reader's locale, which the file doesn't hold."""
    logger.warning(
        '%s: the dates under "%s" are read in the form 2017-09-23, whatever the sheet shows. To have them as they are '
        "shown, store them as text, or save the sheet as CSV.",
        *(path, column),
    )


def workbook_rows(path: Path, sheet: str | None, reading: Reading) -> Iterator[Row]:
    if is_ods := _ODS_PART in _parts(path):
        _refuse_spanned_rows(path)
    with _opened(path) as book:
        table = book.get_sheet_by_name(sheet := sheet or book.sheet_names[0], load_merged_cells=not is_ods)
        rows: list[list[Any]] = table.to_python(skip_empty_area=False, preserve_errors=True)
        merged = [] if is_ods else table.merged_cell_ranges
    top, names = _header_of(rows, reading)
    if not merit(names, reading):
        raise no_header(path, next((", ".join(map(_plain, row)) for row in rows if any(row)), ""))
    refuse_repeats(f"{path}:{top + 1}", names, reading)
    used, labels = read_names(reading), names_for(reading, "label")
    # A cell that spans rows, such as an image with several questions, belongs to each of them.
    spanned = {(row, left) for (first, left), (last, _) in merged if first > top for row in range(first + 1, last + 1)}

    def cell(name: str, value: Any, note: _Note) -> str | UserError:
        if isinstance(value, date) and folded(name) in used and not _ISO_DATE.match(note.number_format):
            _tell_of_dates(path, name)
        try:
            return _text(value, note, folded(name) in labels)
        except UserError as error:
            return UserError(f'its cell under "{name}" {error}') if folded(name) in used else _plain(value)

    def read() -> Cells:
        cells: list[str | UserError] = []
        for index, (row, notes) in enumerate(zip(rows, chain(_notes(path, sheet), repeat([])), strict=False)):
            own = zip(names, row, chain(notes, repeat(_Note())), strict=False)
            cells = [cells[at] if (index, at) in spanned else cell(*each) for at, each in enumerate(own)]
            if index <= top:
                continue
            texts = list(map(str, cells))
            if fault := next((each for each in cells if isinstance(each, UserError)), None):
                yield index + 1, str(fault)
            elif "".join(texts).strip() and [text.strip() for text in texts] != names:
                pairs = enumerate(zip_longest(names, texts, fillvalue=""), 1)
                yield index + 1, {name or f"column {at}": text for at, (name, text) in pairs if name or text}

    return table_rows(path, names, read, reading)
