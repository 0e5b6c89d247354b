"""What CSV files and workbooks share: finding the header, and from a row's cells to JSON."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from vltrain.data.formats.choices import OPTION_COLUMNS
from vltrain.data.records.fields import (
    KNOWN_NAMES,
    NAMES,
    SETTING_NAMES,
    SPARE_NAMES,
    UNUSED,
    named_columns,
    structured,
)
from vltrain.data.records.literals import written_number
from vltrain.data.records.reading import Reading, Row, folded
from vltrain.errors import UserError

logger = logging.getLogger(__name__)

Cells = Iterator[tuple[int, dict[str, str] | str]]
"""Each row's first line, and its cells, or what is wrong with it."""

LINES_BEFORE_HEADER = 30
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_AMOUNT = re.compile(r"[^\w-]*(-?[0-9][0-9,.]*)\W*")
_TOTAL = re.compile(r"\s*((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|合计|合計)\s*:?\s*", re.IGNORECASE)
_MAY_HOLD_MESSAGES = ("prompt", "completion", "chosen", "rejected")


def known_names(reading: Reading) -> set[str]:
    return KNOWN_NAMES | {folded(theirs) for _, theirs in named_columns(reading)}


def read_names(reading: Reading) -> set[str]:
    """Of the columns that may change a record, folded."""
    unused = {folded(theirs) for ours, theirs in named_columns(reading) if ours == UNUSED}
    return known_names(reading).union(*SETTING_NAMES.values(), OPTION_COLUMNS) - unused


def names_for(reading: Reading, *fields: str) -> set[str]:
    """What a file may call these fields, folded."""
    named = {folded(theirs): ours for ours, theirs in named_columns(reading)}
    usual = {name for field in fields for name in NAMES[field]}
    return {name for name, ours in named.items() if ours in fields} | (usual - named.keys())


def merit(cells: Iterable[str], reading: Reading) -> int:
    """As a header. Two known names are as good as more, since a row of data may hold such words too."""
    return min(2, len(known_names(reading) & set(map(folded, cells))))


def no_header(path: Path, first: str) -> UserError:
    return UserError(
        f"{path} has no header that names a question, an answer or an image; it begins with {first[:120]!r}. Add one, "
        "or name its columns under data.columns, such as {question: ..., answer: ...}."
    )


def refuse_repeats(where: str, header: Sequence[str], reading: Reading) -> None:
    for name, count in Counter(map(folded, header)).items():
        if count > 1 and name in known_names(reading):
            raise UserError(f"{where}: there are {count} columns named {name}. Rename all but one.")


def _amount(cell: str) -> Decimal | None:
    """Read alike in all rows, so that `9,40` and `1,200.50` add up in any convention with fixed decimals."""
    with suppress(ArithmeticError):
        return Decimal(found[1].replace(",", "")) if (found := _AMOUNT.fullmatch(cell)) else None
    return None


def _without_totals(rows: Cells, path: Path, header: Sequence[str], reading: Reading) -> Cells:
    """A record may ask for a total too. So in a column of text, the word must close the table, beside its sums."""
    texts = names_for(reading, "question", "input", "answer", "label") | set(SPARE_NAMES["question"])
    sums = dict.fromkeys(header, Decimal(0))  # of the columns that have held only numbers
    waiting, count = None, 0

    def tell(line: int) -> None:
        logger.info("%s:%d is a row of totals, and so no record.", path, line)

    for line, cells in rows:
        if waiting:
            yield waiting
        waiting, filled = None, cells if isinstance(cells, dict) else {}
        first = next((name for name, cell in filled.items() if cell.strip()), "")
        if count and first and len(filled) > 1 and _TOTAL.fullmatch(filled[first]):
            amounts = {name: _amount(cell) for name, cell in filled.items() if name != first and cell.strip()}
            if folded(first) not in texts and None not in amounts.values():
                tell(line)
                continue
            if count > 1 and amounts and amounts.items() <= sums.items():
                waiting = line, cells
        for name in [name for name in sums if filled.get(name, "").strip()]:
            if (amount := _amount(filled[name])) is None:
                del sums[name]
            else:
                sums[name] += amount
        count += 1
        if not waiting:
            yield line, cells
    if waiting:
        tell(waiting[0])


def _has_numbers(rows: Cells, name: str) -> bool:
    """Decided for the whole column, so that beside a class 007 the class 12 is a name too.

    A few cells that are no numbers are slips. So are more of them among measurements, which seldom repeat.
    """
    numbers = others = 0
    reals = set()
    for _, cells in rows:
        if isinstance(cells, dict) and (cell := cells.get(name, "").strip()):
            is_number = bool(_NUMBER.fullmatch(cell)) or not isinstance(written_number(cell), str)
            if cell.isdecimal() and not is_number:
                return False
            numbers, others = numbers + is_number, others + (not is_number)
            if is_number and "." in cell:
                reals.add(cell)
    return numbers > 4 * others or len(reals) > (numbers + others) / 2


def table_rows(path: Path, header: Sequence[str], read: Callable[[], Cells], reading: Reading) -> Iterator[Row]:
    """Cells stay text, but for a column of labels that are numbers, and for lists of labels or of messages."""
    ours = {folded(theirs): name for name, theirs in reading.columns if isinstance(theirs, str)}
    joined = {folded(name) for _, theirs in reading.columns if isinstance(theirs, tuple) for name in theirs}
    meanings = {name: ours.get(folded(name), folded(name)) for name in header if folded(name) not in joined}
    labels = {name for name, meaning in meanings.items() if meaning in NAMES["label"]}
    numeric = {name for name in labels if _has_numbers(read(), name)}

    def value(name: str, cell: str) -> str:
        """As JSON."""
        if not cell.strip():
            return "null"
        if name in numeric and _NUMBER.fullmatch(cell.strip()):
            return cell.strip()
        if name in labels:
            return json.dumps(structured(cell.strip()), ensure_ascii=False)
        if meanings.get(name) in _MAY_HOLD_MESSAGES:
            with suppress(LookupError, TypeError, UserError):
                if (messages := structured(cell))[0]["role"]:
                    return json.dumps(messages, ensure_ascii=False)
        return json.dumps(cell, ensure_ascii=False)

    def row(line: int, cells: dict[str, str]) -> Row:
        try:
            # Not one json.dumps, which would write the label 0.50 as 0.5: answer files hold a digest of this text.
            members = ", ".join(f"{json.dumps(name)}: {value(name, cell)}" for name, cell in cells.items())
        except UserError as error:
            return Row(line, "", fault=str(error))
        return Row(line, "{" + members + "}")

    for line, cells in _without_totals(read(), path, header, reading):
        yield Row(line, "", fault=cells) if isinstance(cells, str) else row(line, cells)
