"""Evaluation during training: the task's loss and metrics, and answers from the serving engine, on the live weights."""

import hashlib
import logging
import math
import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

import torch

from vltrain.data.answer_length import answer_limit, reference_tokens
from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.engine.frontend.generation_config import GenerationConfig
from vltrain.engine.frontend.scoring import Score
from vltrain.engine.offline.answer_file import answer_row, question_and_reference
from vltrain.engine.offline.score_file import score_row
from vltrain.errors import UserError, located, suggestion
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.models.model import Model
from vltrain.platform.chunks import fill_in_order
from vltrain.training.batching.loader import own_share
from vltrain.training.batching.micro_batch import Example, MicroBatch, load_example
from vltrain.training.distributed.world import World
from vltrain.training.evaluation.answer_metrics import AnswerMetric
from vltrain.training.evaluation.answering import FAILED, Answerer, question_of
from vltrain.training.evaluation.judge import Judge
from vltrain.training.evaluation.readable import Readable
from vltrain.training.objective import Objective, Totals
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tasks.losses import Task
from vltrain.training.tasks.metrics import Result, measure
from vltrain.training.tuning import frozen_stages

logger = logging.getLogger(__name__)

Row = dict[str, Any]

MAX_GROUPS = 100
_PASS_TOKENS = 4096  # enough to fill a GPU, and it leaves room for gathered weights and the KV pool


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    rows: list[Row]  # in the order of the records


@dataclass
class Findings:
    """Of one rank's share of the records."""

    loss: float = 0.0
    weight: float = 0.0
    digests: dict[int, str] = field(default_factory=dict)  # of each record that was measured
    results: dict[int, Result] = field(default_factory=dict)
    rows: dict[int, Row] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # by metric


class Evaluator:
    """Data-parallel ranks take their shares without talking to each other, and meet at the end."""

    def __init__(self, dataset: Dataset, recipe: Recipe, world: World, frozen_cache: FeatureCache | None) -> None:
        """`frozen_cache` is the trainer's, when neither tower nor connector trains and so its features stay true."""
        self.dataset, self.recipe, self.world, self.frozen_cache = dataset, recipe, world, frozen_cache
        tokens = recipe.train.micro_batch_tokens
        self.pass_tokens = _PASS_TOKENS if tokens == "auto" else tokens
        self.share = sorted(own_share(dataset, range(len(dataset)), recipe, world))
        self.head = dataset.pipeline.folder.config.decoder.score
        self.judge: Judge | None = None
        self._answerer: Answerer | None = None
        self._groups, self._measured = groups_of(dataset, recipe), ""
        self._metrics = [AnswerMetric(each) for each in recipe.answer_metrics() if each != "reward"]
        if not recipe.answer_metrics():
            return
        GenerationConfig.read(dataset.pipeline.folder)  # it refuses before any training
        added, markers = dataset.pipeline.vocabulary.added, dataset.pipeline.format.tokenizer.aliases
        special = [token for token, entry in added.items() if entry.special and token not in markers]  # those are text
        self._special = re.compile("|".join(map(re.escape, special)))
        given = recipe.eval.max_new_tokens
        needed = max(map(self._reference_tokens, range(len(dataset)))) if given == "auto" else given
        limit = answer_limit(needed, dataset.pipeline) if given == "auto" else given
        if recipe.eval.reward_model:
            with located(recipe.where("eval.reward_model")):
                self.judge = Judge(recipe.eval.reward_model, world, self.pass_tokens)
                self._check_judge(self.judge, needed)
            limit = min(limit, self.judge.max_length)
        self._answerer = Answerer(dataset, limit, self.pass_tokens, recipe.parallel.collectives)

    def _reference_tokens(self, index: int) -> int:
        record = self.dataset.record(index)
        return reference_tokens(record, self.dataset.reader.as_written(record), self.dataset.pipeline)

    def _check_judge(self, judge: Judge, answer_tokens: int) -> None:
        for index in self.share:
            try:
                question = question_of(self.dataset, index)
            except UserError:  # the evaluation reports it
                continue
            with located(self.dataset.record(index).where):
                judge.check(question.turns, answer_tokens)

    @torch.no_grad()
    def __call__(self, twin: Model, task: Task) -> Evaluation:
        """A record that can't be read now is reported to the dataset, which stops all ranks or lists it as skipped."""
        readable = Readable(self.share, self.world)
        own = self.world.together(lambda: self._findings(twin, task, readable))
        for _, fault in sorted(ChainMap(*self.world.gather(readable.faults)).items()):
            self.dataset.report(fault)
        shares = self.world.gather_shares(own)
        digests, results, rows, failures = (
            dict(ChainMap(*(getattr(each, name) for each in shares)))
            for name in ("digests", "results", "rows", "failures")
        )
        for failure in failures.values():
            logger.warning("%s", failure)
        self._measured = _digest(sorted(digests.values()))
        weight = sum(each.weight for each in shares)
        metrics = {"loss": sum(each.loss for each in shares) / weight if weight else None}
        metrics |= self._measure(sorted(digests), results, rows, True)
        for value, indices in self._groups.items():
            part = self._measure([index for index in indices if index in digests], results, rows, False)
            metrics |= {f"{name}/{value}": each for name, each in part.items()}
        ordered = [row for _, row in sorted(rows.items())]
        for row in ordered:  # JSON has no NaN
            row |= {"reward": _mean([row["reward"]])} if self.judge else {}
            if self._metrics:
                row["metrics"] = {name: _mean([score]) for name, score in row["metrics"].items()}
        metrics |= {"records": len(digests), "records_total": self.dataset.total}
        reasons = Counter(row.get("finish_reason") for row in ordered)
        metrics |= {"cut_answers": reasons["length"]} if self._answerer else {}
        metrics |= {"failed_answers": reasons["error"]} if reasons["error"] else {}
        return Evaluation(metrics, ordered)

    def fingerprint(self, metric: str) -> str:
        """Of how the last evaluation measured it. Two scores can be compared only if theirs are equal."""
        scorers = {each.name: each.source_digest for each in self._metrics}
        scorers |= {"reward": self.judge.fingerprint} if self.judge and metric == "reward" else {}
        answered = (self._answerer.limit, scorers[metric]) if self._answerer and metric in scorers else ()
        return _digest((metric, self._measured, answered))

    def _findings(self, twin: Model, task: Task, readable: Readable) -> Findings:
        """The loss comes last, since a record that goes bad meanwhile can't be taken out of its sum."""
        cache = self.frozen_cache or FeatureCache(self.recipe.media.feature_cache_mb)
        answered = self._answered(self._answerer, twin, cache, readable) if self._answerer else {}
        findings = self._loss(twin, task, cache, readable)
        findings.rows |= {index: row for index, row in answered.items() if index in findings.digests}
        for index, row in findings.rows.items() if self._metrics else ():
            row["metrics"] = self._scored(index, row)
        findings.failures = {each.name: failure for each in self._metrics if (failure := each.take_failure())}
        return findings

    def _answered(self, answerer: Answerer, twin: Model, cache: FeatureCache, readable: Readable) -> dict[int, Row]:
        questions = readable.read(self.share, partial(question_of, self.dataset))
        answers, rows = answerer(twin, questions, cache, readable), {}
        for index, answer in answers.items():
            rows[index] = answer_row(self.dataset.record(index), *questions[index][:2], answer)
        if self.judge and rows:
            judged = {
                index: (self.dataset.record(index).where, questions[index].turns, answer.text)
                for index, answer in answers.items()
            }
            for index, reward in self.judge(judged, readable).items():
                rows[index]["reward"] = reward
        return rows

    def _measure(
        self, indices: Sequence[int], results: Mapping[int, Result], rows: Mapping[int, Row], with_matrix: bool
    ) -> dict[str, Any]:
        metrics = measure(self.head, {index: results[index] for index in indices if index in results}, with_matrix)
        for name in (metric.name for metric in self._metrics):
            metrics[name] = _mean([rows[index]["metrics"][name] for index in indices])
        return metrics | ({"reward": _mean([rows[index]["reward"] for index in indices])} if self.judge else {})

    def _scored(self, index: int, row: Row) -> dict[str, float | None]:
        record = self.dataset.record(index)
        answer, references = self._bare(row["answer"]), set(map(self._bare, [row["reference"], *record.references()]))
        return {each.name: each(answer, sorted(references), record.given, record.where) for each in self._metrics}

    def _bare(self, text: str) -> str:
        """Without what no answer shows: special tokens, and a thought that the template opens with."""
        return self._special.sub("", text).strip().removeprefix(self.dataset.pipeline.format.answer_opening).strip()

    def _loss(self, twin: Model, task: Task, cache: FeatureCache, readable: Readable) -> Findings:
        encoder = MediaEncoder(twin, cache)
        if self.recipe.task == "dpo" and not self.frozen_cache:  # with the adapters off, the features are others
            encoder = MediaEncoder(twin, FeatureCache(0), frozen_stages(self.recipe))

        def load(index: int) -> Example:
            example = load_example(self.dataset, index)
            with located(self.dataset.record(index).where):
                encoder.cache.preload(example.media)
            return example

        objective, totals, findings, scored = Objective(encoder, task), Totals(), Findings(), dict[int, Item]()
        for group in fill_in_order([self.dataset.lengths[index] for index in self.share], self.pass_tokens):
            if examples := readable.read(self.share[group], load):
                objective.sums(MicroBatch.of(list(examples.values())), totals)
            for index, example in examples.items():
                findings.weight += task.weight(example.item)
                findings.digests[index] = self._record_digest(example)
                scored |= {index: example.item} if self.head else {}
        findings.loss, findings.results = float(totals.loss), totals.results()
        findings.rows = {index: self._score_row(index, item, findings.results[index]) for index, item in scored.items()}
        return findings

    def _record_digest(self, example: Example) -> str:
        """Of what the model and the metrics see of it, wherever its file is kept."""
        item = example.item
        sequences = [(each.tokens.tolist(), each.trained.tolist()) for each in item.sequences]
        media, text = [each.key for each in example.media], self.dataset.record(example.index).text.strip()
        return _digest((text, sequences, item.label.tolist(), media))

    def _score_row(self, index: int, item: Item, result: Result) -> Row:
        """As `vltrain score` gives it."""
        record, logits = self.dataset.record(index), torch.from_numpy(result.outputs).view(len(item.conversations), -1)
        if not logits.isfinite().all():
            return answer_row(record, *question_and_reference(item.conversations[0]), FAILED)
        row = score_row(record, item.conversations, [Score.of(own, self.head) for own in logits if self.head])
        if item.was_cut:
            row["truncated"] = True
        if self.recipe.task == "classify":
            row["reference"] = record.label()
        return row


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _mean(scores: Sequence[float | None]) -> float | None:
    """Over the records to which a metric applies. It has no value if the metric failed on any of them."""
    given = [score for score in scores if score is not None]
    return fmean(given) if given and all(map(math.isfinite, given)) else None


def groups_of(dataset: Dataset, recipe: Recipe) -> dict[str, list[int]]:
    """The records by their value of `eval.split_by`."""
    if not (column := recipe.eval.split_by):
        return {}
    groups, where = defaultdict(list), recipe.where("eval.split_by")
    for index in range(len(dataset)):
        groups[(dataset.record(index).column(column) or "").strip()].append(index)
    if groups.keys() == {""}:
        cure = suggestion(column, dataset.record(0).given)
        raise UserError(f"{where}: no record to evaluate has a column '{column}'. {cure}")
    if len(groups) > MAX_GROUPS:
        raise UserError(
            f"{where}: '{column}' has {len(groups)} values, and the limit is {MAX_GROUPS}. Use another column."
        )
    return {value or "(none)": indices for value, indices in sorted(groups.items())}
