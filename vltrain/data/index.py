"""Checking every record from its text and its media's headers, and writing down what a run needs of each."""

import hashlib
import json
import logging
import struct
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np
from pydantic import BaseModel

from vltrain.data.estimates import Estimates, Size
from vltrain.data.formats.files import DataFile, file_state, stamp
from vltrain.data.items import ItemReader, Parsed
from vltrain.data.records.reading import folded
from vltrain.data.records.record import Record
from vltrain.data.sampling import in_sample_order
from vltrain.errors import UserError, suggestion
from vltrain.inputs.conversation import Source, media_contents, sources

logger = logging.getLogger(__name__)

_COLUMNS = ("size", "file", "line", "entry", "tokens", "targets", "patches", "media_tokens")
ROW = np.dtype([("offset", "<i8"), ("question", "<i8"), *((name, "<i4") for name in _COLUMNS)])
_PACK = struct.Struct(f"<q8s{len(_COLUMNS)}i").pack
_SECONDS_BETWEEN_LINES = 15
_CUT = "were cut to data.max_length"
_BARE_TAG = "have a media tag that stands for no media, so it stays text"
_UNCONVERTED = "have boxes in their text, which stay as written. Set data.boxes to pixels, or to as_written"


class Facts(BaseModel):
    """Of all records together."""

    counts: list[int]  # of good records, for each file
    total: int = 0  # with the bad ones, and those that a sample left out
    digests: list[str] = []  # of each file, as it was read
    media_fingerprints: list[str] = []  # for each file
    fingerprint: str = ""
    shapes: dict[str, int] = {}
    faults: list[str] = []
    notes: dict[str, tuple[int, str]] = {}  # how many records each holds for, and the first
    label_sum: list[float] = []
    estimated: int = 0
    has_video: bool = False
    copied_bytes: int = 0


@dataclass(frozen=True)
class Scope:
    """Which records are taken, and how closely they are looked at."""

    sample: int | None = None  # so many, drawn from all files
    decode: bool = False  # all media are decoded, and no length is estimated
    only: Collection[str] | None = None  # as `Record.where` names them
    first: int | None = None  # so many, without reading the rest


class BadRecord(UserError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} To leave out such records, set data.on_error to skip.")
        self.fault = fault


def is_current(folder: Path) -> bool:
    facts = Facts.model_validate_json((folder / "facts.json").read_bytes())
    sizes = [(folder / name).stat().st_size for name in ("index", "records")]
    with (folder / "media").open() as media:
        is_unchanged = all(file_state(path) == state for path, state in map(json.loads, media))
    return (
        is_unchanged
        and (folder / "stamps").is_file()
        and sizes == [sum(facts.counts) * ROW.itemsize, facts.copied_bytes]
    )


def write_index(folder: Path, files: Sequence[DataFile], reader: ItemReader, scope: Scope, stops: bool) -> None:
    """If it `stops`, the first bad record is an error."""
    with (
        (folder / "index").open("wb") as index,
        (folder / "records").open("wb") as copy,
        (folder / "media").open("w") as media,
        (folder / "stamps").open("w") as stamps,
    ):
        facts = _Indexer(reader, scope, index, copy, media, stamps).run(files, stops)
    if scope.sample:  # those that stand in for bad records came last
        np.sort(np.fromfile(folder / "index", ROW), order=["file", "line", "entry"]).tofile(folder / "index")
    (folder / "facts.json").write_text(facts.model_dump_json(), "utf-8")


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _with_named_columns(file: DataFile) -> Iterator[Record]:
    """A misspelt name would leave its field out of every record."""
    named, seen = {folded(theirs): theirs for _, theirs in file.reading.columns}, set[str]()
    for record in file.records():
        if named.keys() - seen:
            with suppress(UserError):
                seen.update(map(folded, record.given))
        yield record
    if seen and (absent := sorted(named.keys() - seen)):
        raise UserError(f"no record of {file.path} has a column '{named[absent[0]]}'. {suggestion(absent[0], seen)}")


class _Indexer:
    def __init__(
        self, reader: ItemReader, scope: Scope, index: BinaryIO, copy: BinaryIO, media: TextIO, stamps: TextIO
    ) -> None:
        self._reader, self._scope, self._index, self._copy = reader, scope, index, copy
        self._media, self._stamps = media, stamps
        self._estimates, self._facts = Estimates(reader), Facts(counts=[])
        self._digest = hashlib.sha256()
        self._shapes: Counter[str] = Counter()
        self._label_sum: np.ndarray | float = 0.0
        self._offset = self._count = self._estimated = 0

    def run(self, files: Sequence[DataFile], stops: bool) -> Facts:
        facts, scope, told = self._facts, self._scope, time.monotonic()
        facts.counts, self._media_digests = [0] * len(files), [hashlib.sha256() for _ in files]
        facts.digests = [] if scope.first else [file.digest() for file in files]
        read = partial(self._records, files)
        for number, record in in_sample_order(read, scope.sample) if scope.sample else read():
            try:
                if scope.only is None or record.where in scope.only:
                    self._add(number, record)
            except UserError as error:
                facts.faults.append(_printable(f"{record.where}: {error}"))
                if stops:
                    raise BadRecord(facts.faults[0]) from None
            if self._count == (scope.sample or scope.first):
                break
            if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                told = time.monotonic()
                logger.info("Checked %s records; at %s.", f"{self._count:,}", record.where)
        facts.media_fingerprints = [digest.hexdigest() for digest in self._media_digests]
        facts.fingerprint, facts.shapes = self._digest.hexdigest(), dict(self._shapes)
        facts.label_sum, facts.copied_bytes = np.atleast_1d(self._label_sum).tolist(), self._offset
        facts.estimated = self._estimated
        return facts

    def _records(self, files: Sequence[DataFile]) -> Iterator[tuple[int, Record]]:
        self._facts.total = 0
        for number, file in enumerate(files):
            for record in _with_named_columns(file):
                self._facts.total += 1
                yield number, record

    def _add(self, number: int, record: Record) -> None:
        parsed = self._reader.parse(record, self._watch)
        size, patches, media_tokens = None if self._scope.decode else self._estimates.guess(parsed), 0, 0
        if size:
            self._estimated += 1
        else:
            size, patches, media_tokens = self._measure(number, record, parsed)
        self._take_notes(record, parsed)
        content, question = record.text.encode(errors="surrogatepass") + b"\n", self._question_key(parsed)
        place = (len(content), number, record.line, record.entry)
        self._index.write(_PACK(self._offset, question, *place, *size, patches, media_tokens))
        self._offset, self._count = self._offset + self._copy.write(content), self._count + 1
        self._facts.counts[number] += 1
        self._digest.update(content)
        if len(parsed.label):
            self._label_sum += parsed.label

    def _watch(self, media: Sequence[Source]) -> None:
        """Also of a record that turns out bad: mending its image must renew the index."""
        for path in media_contents(media):
            if isinstance(path, Path):
                print(json.dumps([str(path.absolute()), file_state(path)]), file=self._media)

    def _measure(self, number: int, record: Record, parsed: Parsed) -> tuple[Size, int, int]:
        item = self._reader.encode(parsed)
        for source in (media := sources(item.turns)):
            source.check()
        for layout in item.layouts if self._scope.decode else ():
            self._reader.pipeline.processor.decode(layout)
        self._estimates.learn(parsed, item)
        self._facts.has_video |= any(source.kind == "video" for source in media)
        self._shapes[record.shape] += 1
        if stamps := [(str(path), stamp(path)) for path in media_contents(media) if isinstance(path, Path)]:
            self._media_digests[number].update(b"".join(each for _, each in stamps))
            print(json.dumps([self._offset, [(path, each.hex()[:16]) for path, each in stamps]]), file=self._stamps)
        if item.was_cut:
            self._note(_CUT, record)
        media_tokens = sum(layout.tokens for layout in item.layouts)
        return Size(item.tokens, sum(map(len, item.rows))), item.patches, media_tokens

    def _take_notes(self, record: Record, parsed: Parsed) -> None:
        turns = parsed.conversations[0]
        if any(turn.role == "user" and ("<image>" in turn.text or "<video>" in turn.text) for turn in turns):
            self._note(_BARE_TAG, record)
        if not record.reading.boxes and '"bbox_2d"' in turns[-1].text and not record.fields.get("objects"):
            self._note(_UNCONVERTED, record)
        if warning := self._reader.spec.warning(record, turns):
            self._note(warning, record)

    def _note(self, note: str, record: Record) -> None:
        count, first = self._facts.notes.get(note, (0, _printable(record.where)))
        self._facts.notes[note] = count + 1, first

    @staticmethod
    def _question_key(parsed: Parsed) -> bytes:
        """The same for the same question about the same media, wherever they are kept and however it is answered."""
        turns = parsed.conversations[0]
        asked = turns[:-1] if turns[-1].role == "assistant" else turns
        key = hashlib.blake2b("\0".join([turn.text.strip() for turn in asked]).encode(), digest_size=8)
        for content in media_contents(sources(asked)):
            key.update(stamp(content))
        return key.digest()
