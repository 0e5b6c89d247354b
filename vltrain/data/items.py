"""What a task takes from a record: one sequence or a pair, the rows that it learns from, and a label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vltrain.data.packing import shared_tokens
from vltrain.data.records.record import Record
from vltrain.data.records.spec import RecordSpec
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation, Source, sources
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import MediaLayout


class Parsed(NamedTuple):
    """A record before it is tokenised."""

    conversations: Sequence[Conversation]
    shared_turns: int
    label: np.ndarray


@dataclass(frozen=True)
class Item:
    conversations: Sequence[Conversation]  # one, or the chosen and the rejected
    sequences: Sequence[Encoded]
    rows: Sequence[np.ndarray]  # of each sequence: its last token, or those just before its targets
    was_cut: bool
    shared: Sequence[int] = (0,)  # the tokens that each sequence takes from the first
    shared_turns: int = 0
    label: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences)) - sum(self.shared)

    @property
    def turns(self) -> Conversation:
        """Each once."""
        return [*self.conversations[0], *(turn for own in self.conversations[1:] for turn in own[self.shared_turns :])]

    @property
    def layouts(self) -> list[MediaLayout]:
        """Each once."""
        common = len(sources(self.conversations[0][: self.shared_turns]))
        return [*self.sequences[0].layouts, *(each for own in self.sequences[1:] for each in own.layouts[common:])]

    @property
    def patches(self) -> int:
        return sum(rows * columns for layout in self.layouts for rows, columns in layout.grids)


@dataclass(frozen=True)
class ItemReader:
    spec: RecordSpec
    pipeline: Pipeline
    max_length: int  # of each sequence
    truncates: bool

    @cached_property
    def fingerprint(self) -> Any:
        return self.spec.fingerprint(), self.pipeline.fingerprint, self.max_length, self.truncates

    def read(self, record: Record) -> Item:
        return self.encode(self.parse(record))

    def as_written(self, record: Record) -> Conversation:
        """Of a pair, the chosen one. Its boxes are not converted, so no media are opened."""
        return self.spec.sides(record, None).conversations[0]

    def parse(self, record: Record, watch: Callable[[Sequence[Source]], None] = lambda media: None) -> Parsed:
        """`watch` sees the media before any is opened."""
        sides = self.spec.sides(record, None)
        if media := [source for own in sides.conversations for source in sources(own)]:
            watch(media)
        if record.has_boxes:
            sides = self.spec.sides(record, self.pipeline.processor)
        return Parsed(sides.conversations, sides.shared_turns, self.spec.label(record))

    def encode(self, parsed: Parsed) -> Item:
        item = replace(self._item(parsed.conversations), label=parsed.label)
        return self._pair(item, parsed.shared_turns) if self.spec.is_pair else item

    def _pair(self, item: Item, alike: int) -> Item:
        chosen, rejected = item.conversations
        first, second = item.sequences
        shared = shared_tokens(first, second, len(sources(chosen[:alike])))
        if np.array_equal(first.tokens, second.tokens) and self._same_media(item):
            if item.was_cut and [turn.text for turn in chosen] != [turn.text for turn in rejected]:
                raise UserError(
                    f"cutting to data.max_length ({self.max_length}) makes the chosen and rejected answers identical. "
                    "Raise data.max_length."
                )
            raise UserError("the chosen and rejected answers are identical, so they teach nothing. Correct one.")
        return replace(item, shared=(0, shared), shared_turns=alike)

    @staticmethod
    def _same_media(item: Item) -> bool:
        first, second = ([source.digest() for source in sources(own)] for own in item.conversations)
        return first == second

    def _item(self, conversations: Sequence[Conversation]) -> Item:
        wholes = [self.spec.encode(conversation, self.pipeline) for conversation in conversations]
        sequences = [self._fit(whole) for whole in wholes]
        pools = self.spec.is_scored
        rows = [np.array([len(each) - 1]) if pools else np.flatnonzero(each.trained) - 1 for each in sequences]
        return Item(conversations, sequences, rows, max(map(len, wholes)) > self.max_length)

    def _fit(self, encoded: Encoded) -> Encoded:
        limit = self.max_length
        if len(encoded) <= limit:
            return encoded
        over = f"the record has {len(encoded)} tokens, more than data.max_length ({limit})"
        if encoded.media_end > limit:
            raise UserError(
                f"{over}, and its last image or video, which is never cut, ends at token {encoded.media_end}. "
                "Raise data.max_length, or lower media.max_image_tokens."
            )
        if not self.truncates:
            raise UserError(f"{over}. Raise data.max_length, or set data.too_long to truncate.")
        if encoded.trained.any() and not encoded.trained[:limit].any():
            raise UserError(
                f"{over}, and cutting it removes the whole answer, leaving nothing to learn from. Raise "
                "data.max_length."
            )
        return encoded.truncated(limit)
