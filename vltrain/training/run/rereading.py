"""A run's order of records from its unchanged files alone, which this version may read otherwise than the run's did.

Each row had a place in that order, but for the rows that the run skipped at its start.
"""

import csv
import glob
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vltrain.data.dataset import Dataset, Listed
from vltrain.data.formats.files import DataFile
from vltrain.data.formats.streams import open_text, stamp
from vltrain.data.index import printable
from vltrain.data.records.fields import media_kind, structured
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.platform.paths import find_path, typed_path
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.earlier import BEGAN, NO_PLACE, Alignment, EarlierRun, place_of

logger = logging.getLogger(__name__)

_UNREAD = f"its file was read when {BEGAN}, but is not among the training files that this version finds."


class _Row(NamedTuple):
    name: str  # of its file, in the run
    file: int  # today's, or one of the same source
    line: int
    entry: int
    where: str
    today: int | None  # its index, if it is good


class Rereading:
    def __init__(self, run: EarlierRun, recipe: Recipe, key: str, dataset: Dataset) -> None:
        self.dataset, self._run, self._recipe, self._key = dataset, run, recipe, key
        self._begun, self._today = run.sources[f"data.{key}"], [str(file.path) for file in dataset.files]

    @cached_property
    def unread(self) -> list[str]:
        """The run's files that are unchanged, but that the same recipe no longer leads to."""
        earlier = Recipe.model_validate(self._run.recipe).data.sources(self._key)
        if [each.path for each in earlier] != [each.path for each in self._recipe.data.sources(self._key)]:
            return []
        gone = [name for name in self._begun if name not in self._today]
        with suppress(UserError):
            return gone if all(DataFile(Path(name)).digest() == self._begun[name] for name in gone) else []
        return []

    @cached_property
    def _names(self) -> list[str | None] | None:
        """For each of today's files, its name in the run. A hub dataset's have none if the run read copies of them."""
        if not self.unread:
            distinct = dict.fromkeys(self._today)
            moved = dict(zip(distinct, self._begun, strict=False))
            return [moved[name] for name in self._today] if len(distinct) == len(self._begun) else None
        paths = [str(each.path) for each in self._recipe.data.sources(self._key)]
        uses_hub = any(not glob.has_magic(path) and not typed_path(path).exists() for path in paths)
        names = [name if name in self._begun else None for name in self._today]
        return names if uses_hub or None not in names else None

    @cached_property
    def edited(self) -> set[int] | None:
        """Today's files whose content is not the run's. None if they are other files altogether."""
        if self._names is None:
            return None
        digests = enumerate(zip(self._names, self.dataset.facts.digests, strict=True))
        return {number for number, (name, digest) in digests if name and self._begun[name] != digest}

    @property
    def has_same_files(self) -> bool:
        return self.edited == set()

    def excused_faults(self) -> list[str]:
        """Those that lie in this version's rules, since neither the record nor its media have changed."""
        if not self.has_same_files:
            return []
        return [fault for fault, record in self._refused.values() if not self._blames_changed_media(fault, record)]

    @cached_property
    def _refused(self) -> dict[str, tuple[str, Record]]:
        """By place."""
        faults = {place_of(fault): fault for fault in self.dataset.facts.faults}
        records = (record for file in self.dataset.files for record in file.records()) if faults else ()
        return {
            where: (faults[place_of(where)], record)
            for record in records
            if place_of(where := printable(record.where)) in faults
        }

    def _blames_changed_media(self, fault: str, record: Record) -> bool:
        return any(str(path) in fault and not self._is_as_old_as_the_run(path) for path in _named_media(record))

    def _is_as_old_as_the_run(self, path: Path | str) -> bool:
        return os.access(path, os.R_OK) and Path(path).stat().st_mtime <= self._run.started

    def alignment(self) -> Alignment | None:
        """None if today's records are the run's as they stand, or if their files or media have changed."""
        run, dataset = self._run, self.dataset
        if dataset.split or dataset.scope.sample:  # then not each row had a place
            return None
        bad = list(map(place_of, dataset.facts.faults))
        is_as_long = run.records == len(dataset) or (run.records is None and len(run.skipped) == len(bad))
        is_alike = is_as_long and not self.unread and bad == list(map(place_of, run.skipped[: len(bad)]))
        if not self.has_same_files or is_alike or (rows := self._rows()) is None:
            return None
        placed, others = self._divided(rows)
        if not all(self._has_its_media(name, placed) for name in self._begun):
            return None
        alignment = Alignment(self._label_sum(placed), [row.today or 0 for row in placed])
        told = {place_of(fault): fault for fault in run.skipped}
        alignment.left_out = [self._fault(row) or told.get(row.where, f"{row.where}: {NO_PLACE}") for row in others]
        for place, row in enumerate(placed):
            if fault := self._fault(row):
                alignment.lost[place] = Listed(row.file, row.line, row.entry, "", [], fault), fault
        return alignment

    def _fault(self, row: _Row) -> str | None:
        if row.today is not None:
            return None
        return self._refused[row.where][0] if row.where in self._refused else f"{row.where}: {_UNREAD}"

    def _rows(self) -> list[_Row] | None:
        """In the run's order of files. None if a hub dataset no longer has as many as the run's copy of it."""
        dataset, names = self.dataset, self._names or []
        places = zip(*(dataset.column(name).tolist() for name in ("file", "line", "entry")), strict=True)
        indices = {place: index for index, place in enumerate(places)}

        def rows_of(name: str | None) -> Iterator[_Row]:
            for number in (number for number, each in enumerate(names) if each == name):
                for record in dataset.files[number].records():
                    place = number, record.line, record.entry
                    yield _Row(name or "", *place, printable(record.where), indices.get(place))

        rows: list[_Row] = []
        originals = rows_of(None)
        for name in self._begun:
            rows += rows_of(name)
            if name in self.unread:
                shared = [len(os.path.commonprefix([name, each])) for each in self._today]  # noqa: RUF071
                nearest = shared.index(max(shared))
                for record in DataFile(Path(name), dataset.files[nearest].reading).records():
                    row = _Row(name, nearest, record.line, record.entry, printable(record.where), None)
                    if None in names:
                        if not (original := next(originals, None)):
                            return None
                        row = original._replace(name=name)
                    rows.append(row)
        return None if next(originals, None) else rows

    def _divided(self, rows: list[_Row]) -> tuple[list[_Row], list[_Row]]:
        """Those with a place, and the others. The records that the run skipped only at their steps have one."""
        numbers = {}
        for number, row in enumerate(rows):
            numbers[row.where] = numbers[printable(Record(Path(row.name), row.line, "", row.entry).where)] = number
        skipped = list(dict.fromkeys(numbers[where] for where in map(place_of, self._run.skipped) if where in numbers))
        count = len(skipped) if self._run.records is None else len(rows) - self._run.records
        if count > len(skipped):
            skipped = list(dict.fromkeys([*self._inside_quotes(rows), *skipped]))
        if not 0 <= count <= len(skipped):
            logger.warning(
                "The run's files are unchanged, but this version finds %s records in them, where the run had %s. "
                "The remaining steps are drawn from the records as they are read now.",
                *(f"{len(rows) - len(skipped):,}", f"{self._run.records:,}"),
            )
            count = len(skipped)
        without = set(skipped[:count])
        return [row for number, row in enumerate(rows) if number not in without], [rows[n] for n in skipped[:count]]

    def _inside_quotes(self, rows: list[_Row]) -> list[int]:
        """The rows of a TSV that were part of an earlier row's cell, when a quote was taken to open that."""
        starts: dict[int, set[int]] = {}
        for number, file in enumerate(self.dataset.files):
            if file.format == "CSV":
                with open_text(file.path) as text:
                    lines = csv.reader(text, delimiter="\t")
                    starts[number] = {1, *(lines.line_num + 1 for _ in lines)}
        return [number for number, row in enumerate(rows) if row.file in starts and row.line not in starts[row.file]]

    def _has_its_media(self, name: str, placed: list[_Row]) -> bool:
        """The run has one digest for all media of a file. A refused record's part in that can only be guessed."""
        begun, names = self._run.sources["the media of"][name], self._names or []
        if name in self.unread or self.dataset.facts.media_fingerprints[names.index(name)] == begun:
            return True
        digest, paths, is_guess = hashlib.sha256(), list[Path | str](), False
        for row in (row for row in placed if row.name == name):
            if row.today is None:
                fault, record = self._refused[row.where]
                if self._blames_changed_media(fault, record):
                    return False
                own = [(str(path), stamp(path)) for path in _named_media(record) if _is_readable(path)]
                is_guess = True
            else:
                own = list(self.dataset.stamps(row.today))
            digest.update(b"".join(each for _, each in own))
            paths += [path for path, _ in own]
        return digest.hexdigest() == begun or (is_guess and all(map(self._is_as_old_as_the_run, paths)))

    def _label_sum(self, placed: list[_Row]) -> list[float]:
        dataset = self.dataset
        if not (spec := dataset.reader.spec).labels:
            return dataset.facts.label_sum
        total = np.zeros(len(dataset.facts.label_sum))
        for row in placed:
            with suppress(UserError, KeyError):  # its label is refused too, or its file is not read
                total += spec.label(self._refused[row.where][1] if row.today is None else dataset.record(row.today))
        return list(total.tolist())


def _is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 (never raises)


def _named_media(record: Record) -> list[Path]:
    """Whatever looks like a media file's name, in a record that may not be readable as a conversation."""

    def names(value: Any) -> Iterator[str]:
        if isinstance(value := structured(value), dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from names(each)
        elif media_kind(value) and not value.startswith("data:") and "\0" not in value:
            yield value

    folder = record.file if record.file.is_dir() else record.file.parent
    with suppress(UserError, RecursionError):
        return [find_path(folder, name.removeprefix("file://")) for name in names(record.given)]
    return []
