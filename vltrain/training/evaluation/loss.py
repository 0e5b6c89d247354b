"""A task's loss and outputs on validation records."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.engine.frontend.scoring import Score
from vltrain.engine.offline.answer_file import answer_row, question_and_reference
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
    task: Task, encoder: MediaEncoder, dataset: Dataset, share: Sequence[int], readable: Readable, pass_tokens: int
) -> Findings:
    """Under a score head, the findings also have a row for each record."""

    def load(index: int) -> Example:
        example = load_example(dataset, index)
        with located(dataset.record(index).where):
            encoder.cache.preload(example.media)
        return example

    head = dataset.pipeline.folder.config.decoder.score
    objective, totals, findings = Objective(encoder), Totals(), Findings()
    scored: dict[int, Item] = {}
    for group in fill_in_order([dataset.lengths[index] for index in share], pass_tokens):
        if examples := readable.read(share[group], load):
            objective.sums(MicroBatch.of(list(examples.values())), task, totals)
        for index, example in examples.items():
            findings.weight += task.weight(example.item)
            findings.digests[index] = _record_digest(dataset, example)
            if head:
                scored[index] = example.item
    findings.loss, findings.results = float(totals.loss), totals.results()
    if head:
        for index, item in scored.items():
            findings.rows[index] = _score_row(dataset, index, item, findings.results[index], head)
    return findings


def digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _record_digest(dataset: Dataset, example: Example) -> str:
    """Of what the model and the metrics see of it, wherever its file is kept."""
    item = example.item
    sequences = [(each.tokens.tolist(), each.trained.tolist()) for each in item.sequences]
    media, text = [each.key for each in example.media], dataset.record(example.index).text.strip()
    return digest((text, sequences, item.label.tolist(), media))


def _score_row(dataset: Dataset, index: int, item: Item, result: Result, head: ScoreConfig) -> Row:
    """As `vltrain score` gives it."""
    record, logits = dataset.record(index), torch.from_numpy(result.outputs).view(len(item.conversations), -1)
    if not logits.isfinite().all():
        return answer_row(record, *question_and_reference(item.conversations[0]), FAILED)
    row = score_row(record, item.conversations, [Score.of(own, head) for own in logits])
    if item.was_cut:
        row["truncated"] = True
    if dataset.reader.spec.labels:
        row["reference"] = record.label()
    return row
