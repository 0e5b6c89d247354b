"""Writing an index from the findings for all records."""

import hashlib
import logging
import struct
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vltrain.data.checking.finding import Finding, packed
from vltrain.data.checking.scan import Numbered, Scan
from vltrain.data.formats.files import DataFile
from vltrain.data.index import COLUMNS, FILES, KEY_BYTES, ROW, BadRecord, Facts, Scope, printable
from vltrain.data.records.fields import named_columns
from vltrain.data.records.reading import folded
from vltrain.data.records.record import Record
from vltrain.data.records.spec import RecordSpec
from vltrain.data.sampling import in_sample_order
from vltrain.errors import UserError, suggestion

logger = logging.getLogger(__name__)

_PACK = struct.Struct(f"<qqq8s{len(COLUMNS)}i").pack
_RECORDS_AT_ONCE, _CHARACTERS_AT_ONCE = 1 << 14, 1 << 25
_SECONDS_BETWEEN_LINES = 15
_MOST_UNUSED_FIELDS = 1000
_USUAL_BYTES_PER_TOKEN = 4
_CUT = "were cut to data.max_length"
_OTHER_FIELDS = "(other fields)"

Parts = Sequence[tuple[range, float]]
"""The numbers of the files of each part of a mixture, and its weight."""


def write_index(
    folder: Path, files: Sequence[DataFile], parts: Parts, spec: RecordSpec, scope: Scope, open_scan: Callable[[], Scan]
) -> None:
    with ExitStack() as stack:
        outputs = [stack.enter_context((folder / name).open("wb")) for name in FILES]
        writer = _Writer(files, parts, spec, scope, outputs)
        writer.run(scan := stack.enter_context(closing(open_scan())))
        scan.finish()
    if scope.sample or writer.facts.estimated:
        rows = np.fromfile(folder / "index", ROW)
        writer.complete_estimates(rows)
        if scope.sample:  # those that stand in for bad records came last
            rows.sort(order=["file", "line", "entry"])
        rows.tofile(folder / "index")
    writer.facts.sizes = [(folder / name).stat().st_size for name in FILES]
    (folder / "facts.json").write_text(writer.facts.model_dump_json(), "utf-8")


def with_named_columns(file: DataFile) -> Iterator[Record]:
    """A misspelt name would leave its field out of every record."""
    named, seen = {folded(theirs): theirs for _, theirs in named_columns(file.reading)}, set[str]()
    for record in file.records():
        if named and named.keys() - seen:
            with suppress(UserError):
                seen.update(map(folded, record.given))
        yield record
    if seen and (absent := sorted(named.keys() - seen)):
        raise UserError(f"no record of {file.path} has a column '{named[absent[0]]}'. {suggestion(absent[0], seen)}")


def _text_of(numbered: tuple[int, Record]) -> bytes:
    return numbered[1].text.encode(errors="surrogatepass")


class _Writer:
    """It takes the findings in the records' order, so nothing depends on where or when they were made."""

    def __init__(
        self, files: Sequence[DataFile], parts: Parts, spec: RecordSpec, scope: Scope, outputs: Sequence[BinaryIO]
    ) -> None:
        self._files, self._parts, self._scope = files, parts, scope
        self._index, self._copy, self._stamps, self._keys, self._media = outputs
        self.facts = Facts(counts=[0] * len(files), digests=[] if scope.first else [file.digest() for file in files])
        self._digest, self._media_digests = hashlib.sha256(), [hashlib.sha256() for _ in files]
        self._shapes: Counter[str] = Counter()
        self._unused: Counter[str] = Counter()
        self._label_sum = [0.0] * (len(spec.labels.head.labels) if spec.labels else 1)
        self._text_bytes, self._target_bytes = array("i"), array("i")
        self._totals = [0] * len(files)
        self._count = self._offset = self._stamp_offset = self._key_offset = 0
        self._estimated = self._counted_bytes = self._counted_tokens = 0

    def run(self, scan: Scan) -> None:
        facts, told = self.facts, time.monotonic()
        for records in self._stretches():
            for (place, number, record), finding in zip(records, scan.findings(records), strict=True):
                if finding.states:
                    index = None if finding.fault or self._scope.sample else self._count
                    self._media.write(packed((index, place, finding.states)))
                if finding.fault is None:
                    self._add(number, record, finding)
                else:
                    facts.faults.append(printable(f"{record.where}: {finding.fault}"))
                    if scan.stops:
                        raise BadRecord(facts.faults[0])
                if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                    told = time.monotonic()
                    logger.info("Checked %s records; at %s.", f"{self._count:,}", record.where)
        facts.media_fingerprints = [digest.hexdigest() for digest in self._media_digests]
        facts.fingerprint, facts.shapes = self._digest.hexdigest(), dict(self._shapes)
        facts.total, facts.estimated, facts.label_sum = sum(self._totals), self._estimated, self._label_sum
        facts.unused = {printable(name): records for name, records in self._unused.most_common()}

    def complete_estimates(self, rows: np.ndarray) -> None:
        per_byte = self._counted_tokens / self._counted_bytes if self._counted_bytes else 1 / _USUAL_BYTES_PER_TOKEN
        for column, sizes in (("tokens", self._text_bytes), ("targets", self._target_bytes)):
            rows[column] += np.ceil(np.asarray(sizes) * per_byte).astype(np.int32)

    def _stretches(self) -> Iterator[list[Numbered]]:
        """As many records as memory may hold, and never more than the scope still wants."""
        scope = self._scope
        wanted = scope.sample or scope.first
        records: list[Numbered] = []
        characters, places = 0, count()
        try:
            for number, record in self._in_order():
                if scope.only is None or record.where in scope.only:
                    records.append((next(places), number, record))
                    characters += len(record.text)
                is_full = len(records) == _RECORDS_AT_ONCE or characters > _CHARACTERS_AT_ONCE
                if is_full or self._count + len(records) == wanted:
                    yield records
                    records, characters = [], 0
                    if self._count == wanted:
                        return
        except UserError:
            yield records  # a bad record is reported before a later fault of its file
            raise
        yield records

    def _in_order(self) -> Iterator[tuple[int, Record]]:
        if not (scope := self._scope).sample:
            return self._records(range(len(self._files)))
        parts = [(partial(self._records, numbers), weight) for numbers, weight in self._parts]
        # Held-out records are drawn by their text, so that a later run with more rows evaluates many of the same.
        return in_sample_order(parts, scope.sample, None if scope.places is None else _text_of)

    def _records(self, numbers: range) -> Iterator[tuple[int, Record]]:
        places = self._scope.places
        for number in numbers:
            self._totals[number] = 0
            for record in with_named_columns(self._files[number]):
                if places is None or (number, record.line, record.entry) in places:
                    self._totals[number] += 1
                    yield number, record

    def _add(self, number: int, record: Record, found: Finding) -> None:
        content = record.text.encode(errors="surrogatepass") + b"\n"
        paths = packed([path for path, _ in found.stamps]) if found.stamps else b""
        tokens, targets, text_bytes, target_bytes, counted_bytes, counted_tokens = found.size
        place = (len(content), len(paths), len(found.keys) // KEY_BYTES, number, record.line, record.entry)
        sizes = (tokens, targets, found.patches, found.media_tokens, found.handling)
        self._index.write(_PACK(self._offset, self._stamp_offset, self._key_offset, found.question, *place, *sizes))
        self._key_offset += self._keys.write(found.keys)
        self._offset += self._copy.write(content + paths)
        self._count += 1
        self.facts.counts[number] += 1
        self._digest.update(content)
        for _, stamp in found.stamps:
            self._media_digests[number].update(stamp)
            self._stamp_offset += self._stamps.write(stamp)

        self._estimated += found.is_estimated
        self._text_bytes.append(text_bytes)
        self._target_bytes.append(target_bytes)
        self._counted_bytes += counted_bytes
        self._counted_tokens += counted_tokens

        self._shapes[found.shape] += 1
        for name in found.unused:
            self._unused[
                name if name in self._unused or len(self._unused) < _MOST_UNUSED_FIELDS else _OTHER_FIELDS
            ] += 1
        for output, value in found.label:
            self._label_sum[output] += value
        if found.has_video:
            self.facts.has_video = True
        if found.has_thought:
            self.facts.has_thought = True
        if found.was_cut:
            cut, first = self.facts.notes.get(_CUT, (0, printable(record.where)))
            self.facts.notes[_CUT] = cut + 1, first
