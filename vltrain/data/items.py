"""What a task takes from a record: one sequence or a pair, the rows that it learns from, and a label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from vltrain.data.packing import shared_tokens
from vltrain.data.records.labels import Labels, encode_label
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation, Source, sources
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import MediaLayout, Processor

TaskName = Literal["sft", "reward", "classify", "dpo"]
SCORING_TASKS, PAIR_TASKS = ("reward", "classify"), ("reward", "dpo")
_NO_LABEL = np.zeros(0, np.float32)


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
    label: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # a reward pair's is its margin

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


@dataclass(frozen=True)
class ItemReader:
    task: TaskName
    pipeline: Pipeline
    max_length: int  # of each sequence
    truncates: bool
    labels: Labels | None = None
    margin: float = 0.0  # for a pair that has none of its own

    @cached_property
    def fingerprint(self) -> Any:
        return self.task, self.pipeline.fingerprint, self.max_length, self.truncates, self.labels, self.margin

    def read(self, record: Record) -> Item:
        return self.encode(self.parse(record))

    def as_written(self, record: Record) -> Conversation:
        """Of a pair, the chosen one. Its boxes are not converted, so no media are opened."""
        return self._conversations(record, None)[0][0]

    def _conversations(self, record: Record, processor: Processor | None) -> tuple[Sequence[Conversation], int]:
        if self.task not in PAIR_TASKS:
            return [record.conversation(processor, label_answers=self.task == "sft")], 0
        chosen, rejected, alike = record.pair(processor)
        return [chosen, rejected], alike

    def parse(self, record: Record, watch: Callable[[Sequence[Source]], None] = lambda media: None) -> Parsed:
        """`watch` sees the media before any is opened."""
        conversations, alike = self._conversations(record, None)
        if media := [source for own in conversations for source in sources(own)]:
            watch(media)
        if record.has_boxes:
            conversations, alike = self._conversations(record, self.pipeline.processor)
        return Parsed(conversations, alike, self._label(record))

    def _label(self, record: Record) -> np.ndarray:
        if self.task not in PAIR_TASKS:
            return encode_label(record.label(), self.labels) if self.labels else _NO_LABEL
        margin = record.margin()
        if self.task == "dpo" and margin:
            raise UserError("a margin has no use in dpo. Remove it.")
        return np.array([self.margin if margin is None else margin] * (self.task == "reward"), np.float32)

    def encode(self, parsed: Parsed) -> Item:
        item = replace(self._item(parsed.conversations), label=parsed.label)
        return self._pair(item, parsed.shared_turns) if self.task in PAIR_TASKS else item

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
        wholes = [self._encode(conversation) for conversation in conversations]
        sequences = [self._fit(whole) for whole in wholes]
        pools = self.task in SCORING_TASKS
        rows = [np.array([len(each) - 1]) if pools else np.flatnonzero(each.trained) - 1 for each in sequences]
        return Item(conversations, sequences, rows, max(map(len, wholes)) > self.max_length)

    def _encode(self, conversation: Conversation) -> Encoded:
        if self.task in SCORING_TASKS:
            return self.pipeline.encode_scored(conversation)
        encoded = self.pipeline.encode_example(conversation)
        if not encoded.trained.any():
            raise UserError("the record has nothing to learn from. Add an assistant's turn to train on, or an answer.")
        if (
            self.task == "dpo" and conversation[-1].role == "assistant"
        ):  # as in TRL, with the line break that may follow
            encoded.trained[np.flatnonzero(encoded.trained)[-1] :] = True
        return encoded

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
