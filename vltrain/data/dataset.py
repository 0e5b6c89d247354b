"""A checked, indexed set of examples."""

import copy
import hashlib
import logging
import os
import tempfile
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from vltrain.data.cache import cached
from vltrain.data.checking.finding import unpacked
from vltrain.data.checking.refreshing import refresh
from vltrain.data.checking.scan import Scan
from vltrain.data.checking.writing import write_index
from vltrain.data.formats.files import DataFile
from vltrain.data.index import KEY_BYTES, ROW, STAMP_BYTES, BadRecord, Facts, Place, Scope
from vltrain.data.items import Item, ItemReader
from vltrain.data.plan import Plan, Portion
from vltrain.data.records.record import Record
from vltrain.data.split import Keys, SplitHistory
from vltrain.errors import UserError, located

if TYPE_CHECKING:
    from vltrain.data.transform import Transform

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1 << 16
_READINGS = 3


class Listed(NamedTuple):
    """Where a record is, and what it held when it was checked."""

    file: int
    line: int
    entry: int
    digest: str  # of its text
    media: list[tuple[str, str]]  # each file's path and digest
    fault: str | None = None  # if it only keeps its place


def text_digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=12).hexdigest()


class Split(NamedTuple):
    """Of the good records in the training files, by their indices. `data.max_records` may leave some in neither."""

    whole: "Dataset"
    trained: Sequence[int]
    held_out: Sequence[int]


class _Changed(UserError):
    pass


class Dataset:
    """Opening one checks each record that has not been checked as it is now. The good ones are copied into the cache.

    Memory then holds three numbers per record, and an edit to the data during a run changes nothing.
    """

    # These are for a run's training records.
    split: Split | None = None
    split_history = SplitHistory.first(0)  # of the runs that it goes on from
    transform: "Transform | None" = None

    def __init__(
        self,
        files: Sequence[DataFile],
        reader: ItemReader,
        skip_faults: bool = False,
        scope: Scope = Scope(),  # noqa: B008 (frozen)
        on_fault: Callable[[str], None] | None = None,
        weights: Sequence[tuple[int, float]] = (),
        defers_faults: bool = False,
    ) -> None:
        """`on_fault` hears of each bad record. `weights` has the file count and weight of each part of a mixture.

        If it `defers_faults`, no bad record is an error before `excuse` is called.
        """
        self.files, self.reader, self.pipeline, self._skips = files, reader, reader.pipeline, skip_faults
        self._on_fault, self._defers_faults = on_fault, defers_faults
        weights = weights or [(len(files), 1.0)]
        ends = pairwise(accumulate((count for count, _ in weights), initial=0))
        self._parts = [(range(*own), weight) for own, (_, weight) in zip(ends, weights, strict=True)]
        self._load(scope)

    def reopen(self, places: Collection[Place], sample: int | None = None) -> None:
        """With other records of its files."""
        self.close()
        self._load(replace(self.scope, places=frozenset(places), sample=sample))

    def _load(self, scope: Scope) -> None:
        self.scope, on_fault, defers_faults = scope, self._on_fault, self._defers_faults
        for readings_left in reversed(range(_READINGS)):
            try:
                self._open(scope, stops=not (self._skips or defers_faults))
                break
            except _Changed:
                if not readings_left:
                    raise
        self.total = self.facts.total
        self.skipped: dict[str, None] = {}  # the faults, in order, each once
        self.lost: dict[int, str] = {}  # records that keep their place but can't be used, and why
        self.excused: Collection[str] = ()
        self.is_rearranged = False
        defers_faults &= any(self.facts.counts)
        try:
            for fault in self.facts.faults:
                if not defers_faults:
                    self.report(fault)
                self.skipped[fault] = None
                if on_fault:
                    on_fault(fault)
            if not defers_faults:
                self.portions()
            self._measure()
        except UserError:
            self.close()
            raise
        for note, (count, first) in self.facts.notes.items():
            logger.warning("%d record(s), the first at %s, %s.", count, first, note)

    def _open(self, scope: Scope, stops: bool) -> None:
        files, states = self.files, [file.state() for file in self.files]

        def open_scan() -> Scan:
            return Scan(files, self.reader, lasting / "findings", scope.decode, stops)

        def write(folder: Path) -> None:
            write_index(folder, files, self._parts, self.reader.spec, scope, open_scan)
            for file, state in zip(files, states, strict=True):
                if file.state() != state:  # its digest may then be of other records than were read
                    raise _Changed(f"{file.path} keeps changing while it is read. Wait until it is written.")

        places = [(file, Path.cwd() / file.path) for file in files]
        chosen = [None if each is None else sorted(each) for each in (scope.only, scope.places)]
        taken = (scope.sample, scope.first, scope.decode, chosen, scope.sample and self._parts[1:] and self._parts)
        settings = (self.reader.fingerprint, taken)
        with (
            # The findings outlast edits, and files that are added to the end of the list.
            cached(([path for _, path in places[:1]], settings), lambda _: None, Path.is_dir) as lasting,
            cached((places, states, settings), write, lambda folder: refresh(folder, files, open_scan)) as folder,
        ):
            self.facts = Facts.model_validate_json((folder / "facts.json").read_bytes())
            self._index: BinaryIO = (folder / "index").open("rb")
            self._copy, self._stamps, self._keys = (
                (folder / name).open("rb") for name in ("records", "stamps", "keys")
            )

    def _measure(self) -> None:
        self.lengths, self.targets, self.patches = (
            array("i", self.column(name).tobytes()) for name in ("tokens", "targets", "patches")
        )

    def portions(self) -> tuple[Portion, ...]:
        portions = []
        for numbers, weight in self._parts:
            if not (records := sum(self.facts.counts[number] for number in numbers)):
                names = [str(self.files[number].path) for number in numbers]
                own = [fault for fault in self.skipped if fault.startswith(tuple(names))]
                reason = f"All {len(own)} records were skipped; the first: {own[0]}" if own else "Add records."
                raise UserError(f"{', '.join(names)} has nothing to learn from. {reason}")
            portions.append(Portion(records, weight))
        return tuple(portions)

    def __len__(self) -> int:
        return len(self.lengths)

    def close(self) -> None:
        for file in (self._index, self._copy, self._stamps, self._keys):
            file.close()
        if self.split:
            self.split.whole.close()

    @property
    def whole(self) -> "Dataset":
        """With the records that are held out."""
        return self.split.whole if self.split else self

    def training_split(self, trained: Sequence[int], held_out: Sequence[int]) -> "Dataset":
        """It takes this one over: they share the bad records and the cache's files, and are closed together."""
        train = copy.copy(self)
        train.split, train.facts = Split(self, trained, held_out), self.facts.model_copy()
        train._take(self._all_rows()[trained])
        train.facts.estimated = int(np.count_nonzero(train.column("handling") & 2))
        if self.reader.spec.labels:  # a label is not in the index, so the smaller number of records is read
            others = np.delete(np.arange(len(self)), trained).tolist()
            is_smaller = len(trained) < len(others)
            total = np.zeros(len(self.facts.label_sum))
            for index in trained if is_smaller else others:
                total += self.reader.spec.label(self.record(index))
            train.facts.label_sum = (total if is_smaller else np.asarray(self.facts.label_sum) - total).tolist()
        return train

    def plan(self, batch_size: int, seed: int) -> Plan:
        portions = self.portions()
        return Plan(len(self), batch_size, seed, portions if len(portions) > 1 else ())

    def _rows(self, start: int, count: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._index.fileno(), count * ROW.itemsize, start * ROW.itemsize), ROW)

    def column(self, name: str) -> np.ndarray:
        starts = range(0, sum(self.facts.counts), _ROWS_AT_ONCE)
        return np.concatenate([self._rows(start, _ROWS_AT_ONCE)[name].copy() for start in starts])

    def _all_rows(self) -> np.ndarray:
        return np.concatenate([self._rows(start, _ROWS_AT_ONCE) for start in range(0, len(self), _ROWS_AT_ONCE)])

    def places(self, indices: Sequence[int]) -> frozenset[Place]:
        return frozenset(zip(*(self.column(name)[indices].tolist() for name in ("file", "line", "entry")), strict=True))

    def keys(self) -> Keys:
        counts, starts = self.column("key_count"), self.column("keys") // KEY_BYTES
        self._keys.seek(0)
        stored, shifts = np.frombuffer(self._keys.read(), "<i8"), starts - (np.cumsum(counts) - counts)
        records = np.repeat(np.arange(len(counts)), counts)
        return Keys(records, stored[np.arange(len(records)) + shifts[records]])

    def record(self, index: int) -> Record:
        (row,) = self._rows(index, 1)
        text, file = self._text(row).decode(errors="surrogatepass"), self.files[row["file"]]
        return Record(file.path, int(row["line"]), text, int(row["entry"]), self.lost.get(index), file.reading)

    def _text(self, row: np.void) -> bytes:
        return os.pread(self._copy.fileno(), row["size"] - 1, row["offset"])

    def stamps(self, index: int) -> Sequence[tuple[str, bytes]]:
        """The path and digest of each of a record's media files, as it was checked."""
        return self._media(self._rows(index, 1)[0])

    def _media(self, row: np.void) -> Sequence[tuple[str, bytes]]:
        if not row["paths"]:
            return ()
        paths = unpacked(os.pread(self._copy.fileno(), row["paths"], row["offset"] + row["size"]))
        stamps = os.pread(self._stamps.fileno(), len(paths) * STAMP_BYTES, row["stamps"])
        return [(path, stamps[number * STAMP_BYTES :][:STAMP_BYTES]) for number, path in enumerate(paths)]

    def listing(self) -> Iterator[Listed]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            for index, row in enumerate(self._rows(start, _ROWS_AT_ONCE), start):
                place = int(row["file"]), int(row["line"]), int(row["entry"])
                digest = text_digest(self._text(row))
                media = [(path, stamp.hex()[:16]) for path, stamp in self._media(row)]
                yield Listed(*place, digest, media, self.lost.get(index))

    def rearrange(self, order: Sequence[int], lost: Mapping[int, tuple[Listed, str]]) -> None:
        """The whole's record `order[i]` becomes record i, unless `lost` has a record and its fault for that place."""
        rows = self.whole._all_rows()[order]
        for index, (record, fault) in lost.items():
            rows[["size", "paths", "file", "line", "entry"]][index] = 1, 0, record.file, record.line, record.entry
            rows["key_count"][index], self.lost[index] = 0, fault
        self._index.close()
        self._take(rows)
        self.is_rearranged = True

    def _take(self, rows: np.ndarray) -> None:
        self._index = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the dataset)
        self._index.write(rows.tobytes())
        self._index.flush()
        self.facts.counts = np.bincount(rows["file"], minlength=len(self.files)).tolist()
        self._measure()

    def item(self, index: int) -> Item:
        with located((record := self.record(index)).where):
            return self.reader.read(record)

    def excuse(self, faults: Collection[str]) -> None:
        """Stop at the first bad record that is not among these, unless all are skipped."""
        self.excused = set(faults)
        for fault in self.facts.faults:
            if fault not in self.excused:
                self.report(fault)

    def report(self, fault: str) -> None:
        """Stop at a bad record, or note that it is skipped."""
        if not self._skips:
            raise BadRecord(fault) from None
        self.skipped[fault] = None
