"""A checked, indexed set of training examples."""

import hashlib
import logging
import os
import tempfile
from array import array
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from vltrain.data.files import read_lines, stamp
from vltrain.data.items import Item, ItemReader
from vltrain.data.records import Record
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation, media_files, sources

logger = logging.getLogger(__name__)


class Dataset:
    """Opening one checks every record, from its text and its media's headers.

    The good lines are copied to a temporary file: memory then holds only a few numbers per record, and an edit to
    the data during a run changes nothing.
    """

    def __init__(
        self,
        files: Sequence[Path],
        reader: ItemReader,
        skip_faults: bool = False,
        max_records: int | None = None,
        decode: bool = False,
        only: Collection[str] | None = None,
    ) -> None:
        """`only` names the records to take, as `Record.where` does."""
        self.reader, self.pipeline, self._skips = reader, reader.pipeline, skip_faults
        self.label_sum: np.ndarray | float = 0.0
        self.lengths, self.targets, self.patches = array("q"), array("q"), array("q")
        self.skipped: dict[str, None] = {}  # the faults, in order, each once
        self.has_video = False
        self.files = files
        self._file_numbers, self._lines, self._offsets = array("q"), array("q"), array("q", [0])
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the dataset)
        digest, truncated, bare_tags = hashlib.sha256(), [], []
        media_digests = [hashlib.sha256() for _ in files]
        lines = ((number, *line) for number, path in enumerate(self.files) for line in read_lines(path))
        for number, line, text in lines:
            record = Record(self.files[number], line, text)
            if only is not None and record.where not in only:
                continue
            try:
                with located(record.where):
                    item = reader.read(record)
                    conversation = item.turns
                    for source in sources(conversation):
                        source.check()
                    for layout in item.layouts if decode else ():
                        self.pipeline.processor.decode(layout)
            except UserError as fault:
                self.report(str(fault))
                continue
            truncated += [record.where] * item.was_cut
            bare_tags += [record.where] * _has_bare_tag(conversation)
            self.has_video |= any(source.kind == "video" for source in sources(conversation))
            for path in media_files(conversation):
                media_digests[number].update(stamp(path))
            digest.update(content := text.encode() + b"\n")
            self._offsets.append(self._offsets[-1] + self._copy.write(content))
            self._file_numbers.append(number)
            self._lines.append(line)
            self.lengths.append(item.tokens)
            self.targets.append(sum(map(len, item.rows)))
            self.label_sum += item.label
            self.patches.append(sum(rows * columns for layout in item.layouts for rows, columns in layout.grids))
            if len(self) == max_records:
                break
        self._copy.flush()
        self.fingerprint = digest.hexdigest()
        self.media_fingerprints = [each.hexdigest() for each in media_digests]  # one for each file
        if not self.lengths:
            reason = (
                f"All {len(self.skipped)} records were skipped; the first: {next(iter(self.skipped))}"
                if self.skipped
                else "Add records."
            )
            raise UserError(f"{', '.join(map(str, files))} has nothing to learn from. {reason}")
        if truncated:
            logger.warning(
                "%d record(s) were cut to %d tokens, the first at %s.", len(truncated), reader.max_length, truncated[0]
            )
        if bare_tags:
            logger.warning(
                "%d record(s) have a media tag that stands for no media, so it stays text; the first at %s.",
                len(bare_tags),
                bare_tags[0],
            )

    def __len__(self) -> int:
        return len(self.lengths)

    def close(self) -> None:
        self._copy.close()

    def record(self, index: int) -> Record:
        start, end = self._offsets[index], self._offsets[index + 1]
        text = os.pread(self._copy.fileno(), end - start, start).decode()
        return Record(self.files[self._file_numbers[index]], self._lines[index], text)

    def item(self, index: int) -> Item:
        with located((record := self.record(index)).where):
            return self.reader.read(record)

    def report(self, fault: str) -> None:
        """Stop at a bad record, or note that it is skipped."""
        if not self._skips:
            raise UserError(f"{fault} To leave out such records, set data.on_error to skip.") from None
        self.skipped[fault] = None


def _has_bare_tag(conversation: Conversation) -> bool:
    questions = "".join(turn.text for turn in conversation if turn.role == "user")
    return "<image>" in questions or "<video>" in questions
