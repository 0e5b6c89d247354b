"""Supervised fine-tuning: the cross-entropy of the answers' tokens."""

from collections.abc import Sequence
from typing import ClassVar

import torch

from vltrain.data.items import Item
from vltrain.data.records.record import Record
from vltrain.data.records.spec import RecordSpec, Sides
from vltrain.inputs.processors.base import Processor
from vltrain.models.model import Model
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.tasks.base import Decode, Outcome, Task


class Conversations(RecordSpec):
    applies_weights = True

    def sides(self, record: Record, processor: Processor | None) -> Sides:
        return Sides([record.demonstration(processor)])


class Supervised(Task):
    records: ClassVar[RecordSpec] = Conversations()
    generates = True
    answer_metrics: ClassVar[Sequence[str]] = ("exact_match",)

    def weight(self, item: Item) -> float:
        return sum(map(len, item.rows))

    def by_record(self) -> Task:
        return RecordLosses()

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()  # the head computes the loss in chunks, so that the logits are never held whole
        return Outcome(model.decoder.head(decoded.hidden, micro.targets, weights=micro.weights), decoded)


class RecordLosses(Supervised):
    """The same loss, with each record's part of it as its output. A backward pass would cost more this way."""

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded = decode()
        losses = -model.decoder.head(decoded.hidden, micro.targets, each=True)
        losses = losses if micro.weights is None else losses * micro.weights
        sums = torch.stack([own.sum() for own in losses.split(list(micro.row_counts))])
        return Outcome(sums.sum(), decoded, sums[:, None])
