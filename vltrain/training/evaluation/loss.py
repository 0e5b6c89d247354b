"""A task's loss and outputs on validation records."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.data.records.record import Record
from vltrain.engine.frontend.scoring import Score
from vltrain.engine.offline.answer_file import answer_row, question_and_reference, question_row
from vltrain.engine.offline.score_file import score_row
from vltrain.errors import located
from vltrain.models.heads import ScoreConfig
from vltrain.models.media_encoder import MediaEncoder
from vltrain.platform.chunks import fill_in_order
from vltrain.training.batching.example import Example, load_example
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.evaluation.answer_scores import Row
from vltrain.training.evaluation.answering import FAILED
from vltrain.training.evaluation.readable import Readable
from vltrain.training.objective import Objective, Totals
from vltrain.training.tasks.base import Result, Task


@dataclass
class Findings:
    """Of one rank's share of the records, or of several ranks' together."""

    loss: float = 0.0
    weight: float = 0.0
    digests: dict[int, str] = field(default_factory=dict)  # of each record that was measured
    results: dict[int, Result] = field(default_factory=dict)
    rows: dict[int, Row] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # by metric

    @staticmethod
    def joined(shares: Sequence["Findings"]) -> "Findings":
        whole = Findings(sum(each.loss for each in shares), sum(each.weight for each in shares))
        for share in reversed(shares):  # so that a metric's failure is the first rank's
            whole.digests |= share.digests
            whole.results |= share.results
            whole.rows |= share.rows
            whole.failures |= share.failures
        return whole


def measure_loss(
    task: Task,
    encoder: MediaEncoder,
    dataset: Dataset,
    share: Sequence[int],
    readable: Readable,
    pass_tokens: int,
    answered: Mapping[int, Row] | None = None,
) -> Findings:
    """The findings have a row for each record: its scores or its loss, beside its `answered` one if there is any."""

    def load(index: int) -> Example:
        example = load_example(dataset, index)
        with located(dataset.record(index).where):
            encoder.cache.preload(example.media)
        return example

    task = task.by_record()
    objective, totals, findings = Objective(encoder), Totals(), Findings()
    items: dict[int, Item] = {}
    for group in fill_in_order([dataset.lengths[index] for index in share], pass_tokens):
        if examples := readable.read(share[group], load):
            objective.sums(MicroBatch.of(list(examples.values())), task, totals)
        for index, example in examples.items():
            findings.weight += task.weight(example.item)
            findings.digests[index] = _record_digest(dataset, example)
            items[index] = example.item
    findings.loss, findings.results = float(totals.loss), totals.results()
    for index, item in items.items():
        row = _row(dataset, index, item, findings.results[index], task) if index in findings.results else {}
        if answered is not None:
            row = answered[index] | {key: row[key] for key in ("chosen", "rejected", "loss", "tokens") if key in row}
        findings.rows[index] = row
    return findings


def digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _record_digest(dataset: Dataset, example: Example) -> str:
    """Of what the model and the metrics see of it, wherever its file is kept."""
    item = example.item
    sequences = [(each.tokens.tolist(), each.trained.tolist()) for each in item.sequences]
    media, text = [each.key for each in example.media], dataset.record(example.index).text.strip()
    return digest((text, sequences, item.label.tolist(), media))


def _row(dataset: Dataset, index: int, item: Item, result: Result, task: Task) -> Row:
    record, head = dataset.record(index), dataset.pipeline.folder.config.decoder.score
    question, reference = question_and_reference(item.conversations[0])
    outputs = result.outputs.tolist()
    if not all(map(math.isfinite, outputs)):
        return answer_row(record, question, reference, FAILED)
    if head:
        row = _score_row(record, item, result, head, is_labelled=bool(dataset.reader.spec.labels))
    elif dataset.reader.spec.is_pair:  # the first two outputs are its rewards
        sides = zip(("chosen", "rejected"), item.conversations, outputs, strict=False)
        row = question_row(record, question)
        row |= {side: {"answer": turns[-1].text, "score": reward} for side, turns, reward in sides}
    else:
        tokens = task.weight(item)
        row = question_row(record, question) | {"reference": reference, "loss": outputs[0] / tokens, "tokens": tokens}
    return row | {"truncated": True} if item.was_cut else row


def _score_row(record: Record, item: Item, result: Result, head: ScoreConfig, is_labelled: bool) -> Row:
    """As `vltrain score` gives it."""
    scores = [Score.of(own, head) for own in torch.from_numpy(result.outputs).view(len(item.conversations), -1)]
    row = score_row(record, item.conversations, scores)
    if is_labelled:
        row["reference"] = record.label()
        if head.problem != "regression":
            true = [name for name, value in zip(head.labels, item.label, strict=True) if value > 0]
            row |= {"labels": scores[0].labels, "reference_labels": true}
    return row
