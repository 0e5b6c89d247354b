"""A checked, indexed set of examples."""

import logging
import os
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from vltrain.data.cache import cached
from vltrain.data.files import DataFile
from vltrain.data.index import ROW, Facts, Scope, is_current, skippable, write_index
from vltrain.data.items import Item, ItemReader
from vltrain.data.plan import Plan, Portion
from vltrain.data.records import Record
from vltrain.errors import UserError, located

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1 << 16


class Dataset:
    """The first time, opening one checks every record. The good ones are copied into the cache, with an index.

    Memory then holds three numbers per record, and an edit to the data during a run changes nothing.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        reader: ItemReader,
        skip_faults: bool = False,
        scope: Scope = Scope(),  # noqa: B008 (frozen)
        on_fault: Callable[[str], None] | None = None,
        weights: Sequence[tuple[int, float]] = (),
    ) -> None:
        """`on_fault` hears of each bad record. `weights` has the file count and weight of each part of a mixture."""
        self.files, self.reader, self.pipeline, self._skips = files, reader, reader.pipeline, skip_faults
        only = None if scope.only is None else sorted(scope.only)
        key = ([(file, Path.cwd() / file.path, file.state()) for file in files], reader.fingerprint)
        write = partial(write_index, files=files, reader=reader, scope=scope, stops=not skip_faults)
        with cached((key, scope.max_records, scope.decode, only), write, is_current) as folder:
            self.facts = facts = Facts.model_validate_json((folder / "facts.json").read_bytes())
            self._index, self._copy = ((folder / name).open("rb") for name in ("index", "records"))
        self.skipped: dict[str, None] = {}  # the faults, in order, each once
        try:
            for fault in facts.faults:
                self.report(fault)
                if on_fault:
                    on_fault(fault)
            self._portions = self._weighed(weights or [(len(files), 1.0)])
        except UserError:
            self.close()
            raise
        self.lengths, self.targets, self.patches = (
            array("i", self.column(name).tobytes()) for name in ("tokens", "targets", "patches")
        )
        for note, (count, first) in facts.notes.items():
            logger.warning("%d record(s), the first at %s, %s.", count, first, note)

    def _weighed(self, weights: Sequence[tuple[int, float]]) -> tuple[Portion, ...]:
        portions = []
        for ends, (_, weight) in zip(pairwise(accumulate((n for n, _ in weights), initial=0)), weights, strict=True):
            if not (records := sum(self.facts.counts[slice(*ends)])):
                names = [str(file.path) for file in self.files[slice(*ends)]]
                own = [fault for fault in self.skipped if fault.startswith(tuple(names))]
                reason = f"All {len(own)} records were skipped; the first: {own[0]}" if own else "Add records."
                raise UserError(f"{', '.join(names)} has nothing to learn from. {reason}")
            portions.append(Portion(records, weight))
        return tuple(portions)

    def __len__(self) -> int:
        return len(self.lengths)

    def close(self) -> None:
        self._index.close()
        self._copy.close()

    def plan(self, batch_size: int, seed: int) -> Plan:
        return Plan(len(self), batch_size, seed, self._portions if len(self._portions) > 1 else ())

    def _rows(self, start: int, count: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._index.fileno(), count * ROW.itemsize, start * ROW.itemsize), ROW)

    def column(self, name: str) -> np.ndarray:
        starts = range(0, sum(self.facts.counts), _ROWS_AT_ONCE)
        return np.concatenate([self._rows(start, _ROWS_AT_ONCE)[name].copy() for start in starts])

    def record(self, index: int) -> Record:
        (row,) = self._rows(index, 1)
        content, file = os.pread(self._copy.fileno(), row["size"] - 1, row["offset"]), self.files[row["file"]]
        text = content.decode(errors="surrogatepass")
        return Record(file.path, int(row["line"]), text, int(row["entry"]), reading=file.reading)

    def item(self, index: int) -> Item:
        with located((record := self.record(index)).where):
            return self.reader.read(record)

    def report(self, fault: str) -> None:
        """Stop at a bad record, or note that it is skipped."""
        if not self._skips:
            raise skippable(fault) from None
        self.skipped[fault] = None
