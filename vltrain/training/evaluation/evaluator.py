"""One evaluation on the live weights: each rank's loss and answers, joined into the run's metrics."""

import logging
from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vltrain.data.dataset import Dataset
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.models.model import Model
from vltrain.training.batching.cost import own_share
from vltrain.training.distributed.world import World
from vltrain.training.evaluation.answer_metrics import is_field
from vltrain.training.evaluation.answer_scores import AnswerScores, Row
from vltrain.training.evaluation.coverage import LOWER_IS_BETTER
from vltrain.training.evaluation.judge import Judge
from vltrain.training.evaluation.loss import Findings, digest, measure_loss
from vltrain.training.evaluation.readable import Readable
from vltrain.training.evaluation.settings import check_best_field, groups_of, require_best
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tasks.base import Task
from vltrain.training.tuning.parameters import frozen_stages

logger = logging.getLogger(__name__)

_PASS_TOKENS = 4096  # enough to fill a GPU, and it leaves room for gathered weights and the KV pool


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    rows: list[Row]  # in the order of the records
    lower_is_better: frozenset[str] = LOWER_IS_BETTER  # names of metrics, each of which holds for its `name/part` too


class Evaluator:
    """Data-parallel ranks take their shares without talking to each other, and meet at the end."""

    def __init__(self, dataset: Dataset, recipe: Recipe, world: World, frozen_cache: FeatureCache | None) -> None:
        """`frozen_cache` is the trainer's, when neither tower nor connector trains and so its features stay true."""
        self.dataset, self.recipe, self.world, self.frozen_cache = dataset, recipe, world, frozen_cache
        tokens = recipe.train.micro_batch_tokens
        self.pass_tokens = _PASS_TOKENS if tokens == "auto" else tokens
        self.share = sorted(own_share(dataset, range(len(dataset)), recipe, world.mesh.data))
        self._groups, self._measured = groups_of(dataset, recipe), ""
        check_best_field(dataset, recipe, self._groups)
        self._answers: AnswerScores | None = None
        if recipe.answer_metrics():
            self._answers = AnswerScores(dataset, self.share, recipe, world, self.pass_tokens)

    @property
    def judge(self) -> Judge | None:
        return self._answers.judge if self._answers else None

    @torch.no_grad()
    def __call__(self, view: Model, task: Task) -> Evaluation:
        """A record that can't be read now is reported to the dataset, which stops all ranks or lists it as skipped."""
        readable = Readable(self.share, self.world)
        own = self.world.together(lambda: self._findings(view, task, readable))
        for _, fault in sorted(ChainMap(*self.world.gather(readable.faults)).items()):
            self.dataset.report(fault)
        found = Findings.joined(self.world.gather_shares(own))
        for failure in found.failures.values():
            logger.warning("%s", failure)
        for name in self._answers.unused(list(found.rows.values())) if self._answers and not self._measured else ():
            logger.warning("The metric %s applies to none of these records, and so has no value.", name)
        self._measured = digest(sorted(found.digests.values()))

        metrics: dict[str, Any] = {"loss": found.loss / found.weight if found.weight else None}
        metrics |= self._metrics(task, found, sorted(found.digests), with_tables=True)
        require_best(self.recipe, metrics)
        by_group = self._by_group(task, found)
        # A group keeps the name that it shares with a field.
        metrics = {f"{name} (field)" if name in by_group else name: each for name, each in metrics.items()} | by_group
        metrics |= {"records": len(found.digests), "records_total": self.dataset.total}

        rows = [found.rows[index] for index in sorted(found.rows)]
        reasons = Counter(row.get("finish_reason") for row in rows)
        if self._answers:
            metrics["cut_answers"] = reasons["length"]
            for row in rows:
                self._answers.blank_failed_scores(row)
        if reasons["error"]:
            metrics["failed_answers"] = reasons["error"]
        return Evaluation(metrics, rows, LOWER_IS_BETTER.union(self._answers.lower_is_better if self._answers else ()))

    def fingerprint(self, metric: str) -> str:
        """Of how the last evaluation measured it. Two scores can be compared only if theirs are equal."""
        return digest((metric, self._measured, self._answers.fingerprint(metric) if self._answers else ()))

    def _findings(self, view: Model, task: Task, readable: Readable) -> Findings:
        """The loss comes last, since a record that goes bad meanwhile can't be taken out of its sum."""
        cache = self.frozen_cache or FeatureCache(self.recipe.media.feature_cache_mb)
        answered = self._answers.generate(view, cache, readable) if self._answers else None
        if task.has_reference and not self.frozen_cache:  # with the adapters off, the features are others
            encoder = MediaEncoder(view, FeatureCache(0), frozen_stages(self.recipe))
        else:
            encoder = MediaEncoder(view, cache)
        findings = measure_loss(task, encoder, self.dataset, self.share, readable, self.pass_tokens, answered)
        if self._answers:
            findings.failures = self._answers.score(findings.rows)
        return findings

    def _by_group(self, task: Task, found: Findings) -> dict[str, Any]:
        """Without JSON's fields, of which each group would have as many again."""
        metrics: dict[str, Any] = {}
        for value, indices in self._groups.items():
            own = self._metrics(task, found, [index for index in indices if index in found.digests])
            metrics |= {f"{name}/{value}": each for name, each in own.items() if not is_field(name)}
        return metrics

    def _metrics(
        self, task: Task, found: Findings, indices: Sequence[int], with_tables: bool = False
    ) -> dict[str, Any]:
        results = {index: found.results[index] for index in indices if index in found.results}
        metrics = task.measure(results, with_tables)
        if self._answers:
            metrics |= self._answers.means([found.rows[index] for index in indices])
        return metrics
