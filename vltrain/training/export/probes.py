"""What the trainer's own model gives for a few records, kept in each checkpoint so that an export can be held to it."""

import hashlib
import heapq
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel

from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.data.records.reading import Reading
from vltrain.data.records.record import Record
from vltrain.errors import UserError
from vltrain.inputs.conversation import sources
from vltrain.inputs.pipeline import Pipeline
from vltrain.models.model import Model
from vltrain.training.batching.example import Example, example_of
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.tasks.base import Decode, Outcome, Task

_RECORDS, _ROWS, _SCORES = 3, 96, 8


class Probe(BaseModel, ser_json_inf_nan="constants"):
    file: str
    line: int
    text: str
    reading: Reading
    tokens: str  # a digest, of their positions too
    media: list[str]  # digests
    outputs: list[float]

    @property
    def record(self) -> Record:
        return Record(Path(self.file), self.line, self.text, reading=self.reading)


class Probing(Task):
    """No loss: each row's log-probability of the next token, or its first scores."""

    def __call__(self, model: Model, micro: MicroBatch, decode: Decode) -> Outcome:
        decoded, decoder = decode(), model.decoder
        if decoder.config.score:
            outputs = decoder.score(decoded.hidden)[:, :_SCORES]
        else:
            outputs = decoder.head(decoded.hidden, micro.targets, each=True)
        return Outcome(outputs.sum() * 0, decoded, outputs.reshape(1, -1))


def probe_example(item: Item, pipeline: Pipeline) -> Example:
    """The last rows that text follows, trained or not: an answer alone may be a token of which any model is sure."""
    encoded = item.sequences[0]
    is_text = np.ones(len(encoded), bool)
    for span in encoded.spans:
        is_text[span.start : span.start + span.length] = False
    rows = np.flatnonzero(is_text[1:])[-_ROWS:]
    alone = Item(item.conversations[:1], [encoded], [rows], item.was_cut)
    example = example_of(0, alone, pipeline.processor)
    for media in example.media:
        media.load()
    return replace(example, targets=encoded.tokens[rows + 1])


def token_digest(item: Item) -> str:
    encoded = item.sequences[0]
    return hashlib.sha256(np.vstack([encoded.tokens, encoded.positions]).astype("<i8").tobytes()).hexdigest()


def media_digests(item: Item) -> list[str]:
    return [source.digest().hex() for source in sources(item.conversations[0])]


def probed_records(data: Dataset, count: int = _RECORDS) -> list[int]:
    """Short ones, with and without media if the data has both."""
    lengths, has_media = np.asarray(data.lengths), np.asarray(data.patches) > 0
    kinds = (np.flatnonzero(has_media == sees) for sees in (True, False))
    one_of_each = [int(indices[lengths[indices].argmin()]) for indices in kinds if len(indices)]
    shortest = heapq.nsmallest(count, range(len(data)), key=data.lengths.__getitem__)
    return list(dict.fromkeys([*one_of_each, *shortest]))[:count]


def probe_examples(data: Dataset, indices: Sequence[int]) -> dict[int, Example]:
    examples = {}
    for index in indices:
        with suppress(UserError):  # its own step reports it
            examples[index] = probe_example(data.item(index), data.pipeline)
    return examples


def probe_of(record: Record, example: Example, outputs: torch.Tensor) -> Probe:
    return Probe(
        file=str(record.file.absolute()),
        line=record.line,
        text=record.text,
        reading=record.reading,
        tokens=token_digest(example.item),
        media=media_digests(example.item),
        outputs=outputs.flatten().tolist(),
    )
