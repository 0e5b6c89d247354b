"""A data file of any format, as rows."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from vltrain.data.formats.csv import csv_rows
from vltrain.data.formats.json import has_a_record_per_line, json_rows, open_text
from vltrain.data.records.fields import MEDIA_SUFFIXES
from vltrain.data.records.reading import Reading, Row
from vltrain.data.records.record import Record
from vltrain.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather")
_ARROW_STARTS = {b"PAR1": "Parquet", b"ARRO": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_OTHER_STARTS = {b"PK\x03\x04": "a spreadsheet or a zip archive", b"\x1f\x8b\x08": "compressed"}
_STAMP_STRETCHES, _STRETCH_BYTES = 4, 1 << 16


def stamp(content: Path | bytes) -> bytes:
    """A digest of a small file, or of a large one's size and some stretches, so that all videos needn't be read."""
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        file.seek(0)
        for index in range(_STAMP_STRETCHES):
            file.seek(max(file.tell(), (size - _STRETCH_BYTES) * index // (_STAMP_STRETCHES - 1)))
            digest.update(file.read(_STRETCH_BYTES))
    return digest.digest()


def visible_files(folder: Path) -> list[Path]:
    """At any depth, without what systems and editors leave behind."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    return sorted(found)


@dataclass(frozen=True)
class DataFile:
    path: Path  # or a folder that has a folder of images for each class
    reading: Reading = Reading()  # noqa: RUF009 (frozen)

    @property
    def format(self) -> str:
        """By content, since names often mislead."""
        if self.path.is_dir():
            return "image folder"
        with self.path.open("rb") as file:
            start = file.read(4)
        if start in _ARROW_STARTS:
            return _ARROW_STARTS[start]
        for mark, kind in _OTHER_STARTS.items():
            if start.startswith(mark):
                raise UserError(f"{self.path} is {kind}. Unpack it, or save it as CSV or JSON Lines.")
        with open_text(self.path) as file:
            text = file.read(4096).lstrip()
        if text and not text.startswith(("{", "[")) and self.path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
            return "CSV"
        return "JSON Lines" if has_a_record_per_line(self.path) else "JSON"

    def records(self) -> Iterator[Record]:
        try:
            for row in self._rows():
                yield Record(self.path, *row, reading=self.reading)
        except (OSError, UnicodeError) as error:
            raise UserError(f"{self.path} can't be read ({error}). If it is text, save it as UTF-8.") from None

    def _rows(self) -> Iterator[Row]:
        kind = self.format
        if kind in _ARROW_STARTS.values():
            from vltrain.data.formats.arrow import arrow_rows  # it takes a second to import

            return arrow_rows(self.path, self.reading)
        if kind == "image folder":
            return _class_rows(self.path)
        return csv_rows(self.path, self.reading) if kind == "CSV" else json_rows(self.path)

    def digest(self) -> str:
        """Of all its content; of a folder, its names."""
        try:
            if self.path.is_dir():
                return hashlib.sha256(ascii([row.text for row in self._rows()]).encode()).hexdigest()
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"{self.path} can't be read ({error.strerror}).") from None

    def state(self) -> str:
        """Changes when the content does, and is quick to find."""
        if self.path.is_dir():
            return self.digest()
        return f"{file_state(self.path)}:{stamp(self.path).hex() if os.access(self.path, os.R_OK) else ''}"


def file_state(path: Path | str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (quicker, for a million of them)
    except (OSError, ValueError):
        return "absent"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _class_rows(folder: Path) -> Iterator[Row]:
    """The classes take turns, so that the first so many records have some of each."""
    by_class: dict[str | None, list[Path]] = {}
    for path in (each.relative_to(folder) for each in visible_files(folder)):
        if path.suffix.lower() in MEDIA_SUFFIXES:
            by_class.setdefault(path.parts[0] if len(path.parts) > 1 else None, []).append(path)
    in_turn = (zip(by_class, paths, strict=True) for paths in zip_longest(*by_class.values()))
    for number, (label, path) in enumerate(((label, path) for turn in in_turn for label, path in turn if path), 1):
        yield Row(number, json.dumps({MEDIA_SUFFIXES[path.suffix.lower()]: str(path), "label": label}))
