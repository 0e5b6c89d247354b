"""A data file of any format, as rows."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vltrain.data.formats.archives import MediaFinder
from vltrain.data.formats.csv import csv_rows
from vltrain.data.formats.folders import class_rows
from vltrain.data.formats.hub import ClassNames
from vltrain.data.formats.json import as_json, has_a_record_per_line, json_rows, parsed
from vltrain.data.formats.json_tables import with_tables_opened
from vltrain.data.formats.splits import without_suffixes
from vltrain.data.formats.streams import ZIP_START, file_state, open_text, read_faults, stamp, start_of
from vltrain.data.formats.workbook import is_workbook, workbook_rows
from vltrain.data.records.reading import Reading, Row
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.platform.lfs import refuse_lfs_pointer

_ARROW_STARTS = {b"PAR1": "Parquet", b"ARRO": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_OTHER_STARTS = {
    **dict.fromkeys((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle"),
    **dict.fromkeys((ZIP_START, b"7z\xbc\xaf", b"Rar!"), "an archive of another kind"),
    b"SQLite format": "a database",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "an array",
    b"<?xml": "XML",
}


@dataclass(frozen=True)
class DataFile:
    path: Path  # or a folder that has a folder of images for each class
    reading: Reading = Reading()  # noqa: RUF009 (frozen)
    sheet: str | None = None  # of a workbook; by default its first
    places: tuple[Path, ...] = ()  # the other folders and the archives of its dataset, where its media may be
    classes: ClassNames = ()  # from its dataset's card
    is_plain_text: bool = False  # each line is a record's `text`

    @property
    def format(self) -> str:
        """By content, since names often mislead."""
        if self.path.is_dir():
            return "image folder"
        refuse_lfs_pointer(start := start_of(self.path), self.path)
        if self.is_plain_text:
            return "plain text"
        if start[:4] in _ARROW_STARTS:
            return _ARROW_STARTS[start[:4]]
        if is_workbook(self.path):
            return "workbook"
        for mark, kind in _OTHER_STARTS.items():
            if start.startswith(mark):
                raise UserError(f"{self.path} is {kind}, which is not read. Save it as CSV, JSON Lines or Parquet.")
        with open_text(self.path) as file:
            text = file.read(4096).lstrip()
        suffix = self.path.name.removeprefix(without_suffixes(self.path.name)).lower()
        if text and not text.startswith(("{", "[")) and "json" not in suffix:
            return "CSV"
        return "JSON Lines" if has_a_record_per_line(self.path) else "JSON"

    def records(self) -> Iterator[Record]:
        finder = MediaFinder(self.path, self.places, self.reading) if self.places else None
        for row in self.rows():
            yield Record(self.path, *(self._completed(row, finder) if finder or self.classes else row), self.reading)

    def rows(self) -> Iterator[Row]:
        kind = self.format
        if kind in _ARROW_STARTS.values():
            from vltrain.data.formats.arrow import arrow_rows  # it is slow to import

            return arrow_rows(self.path, self.reading)
        if kind == "image folder":
            return class_rows(self.path, self.reading)
        if kind == "workbook":
            return workbook_rows(self.path, self.sheet, self.reading)
        if kind == "plain text":
            return _line_rows(self.path, self.reading.encoding)
        if kind == "CSV":
            return csv_rows(self.path, self.reading)
        return with_tables_opened(json_rows(self.path, self.reading.encoding), self.path, self.reading)

    def _completed(self, row: Row, finder: MediaFinder | None) -> Row:
        """With what the rest of its dataset says of it."""
        if not isinstance(given := parsed(row.text), dict):
            return row
        try:
            record = finder.found_in(given) if finder else given
        except (UserError, RecursionError) as error:
            return row._replace(fault=str(error))
        record = record | {column: _named(record[column], names) for column, names in self.classes if column in record}
        return row if record == given else row._replace(text=as_json(record))

    def digest(self) -> str:
        """Of all its content; of a folder, its names."""
        if self.path.is_dir():
            return hashlib.sha256(ascii([row.text for row in self.rows()]).encode()).hexdigest()
        with read_faults(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def state(self) -> str:
        """Changes when the content does, and is quick to find."""
        if self.path.is_dir():
            return self.digest()
        archives = "".join(f":{file_state(place)}" for place in self.places if not place.is_dir())
        return f"{file_state(self.path)}:{stamp(self.path).hex() if os.access(self.path, os.R_OK) else ''}{archives}"


def _line_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Row(number, as_json({"text": line.removesuffix("\n")}))


def _named(value: Any, names: tuple[str, ...]) -> Any:
    """`datasets` writes -1 for no class."""
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    if type(value) is not int or value >= len(names):
        return value
    return names[value] if value >= 0 else None
