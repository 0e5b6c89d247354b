"""Saving a run's steps, and their evaluations."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from vltrain.data.dataset import Dataset
from vltrain.models.media_encoder import FeatureCache
from vltrain.training import guards
from vltrain.training.batching.loader import Step
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.callbacks import numbers
from vltrain.training.distributed.world import World
from vltrain.training.evaluation.evaluator import Evaluation
from vltrain.training.export.probes import Probe, Probing, probe_examples, probe_of, probed_records
from vltrain.training.model import TrainingModel
from vltrain.training.objective import Totals
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run import retention
from vltrain.training.run.checkpoints import Checkpoint, Checkpoints, Origin, Progress
from vltrain.training.run.folder import RunFolder


@dataclass
class Saver:
    """Every rank makes the same calls."""

    recipe: Recipe
    origin: Origin
    model: TrainingModel
    data: Dataset
    folder: RunFolder
    checkpoints: Checkpoints
    newest: Checkpoint | None
    world: World

    def save(self, progress: Progress) -> Checkpoint:
        world = self.world
        world.on_first(self.folder.sync_metrics)
        progress.skipped, progress.probes = list(self.data.skipped), self._probes()
        is_finite = self.model.is_finite() and all(np.isfinite(probe.outputs).all() for probe in progress.probes)
        guards.check_update(progress.step, all(world.gather(is_finite)), self.newest)
        self.newest = self.checkpoints.save(self.origin, progress.model_copy(), self.model.write_state)
        self.prune()
        return self.newest

    def add_evaluation(self, progress: Progress, evaluation: Evaluation, fingerprint: Callable[[str], str]) -> None:
        """To `progress`, for `amend` to store."""
        results, best = numbers(evaluation.metrics), self.recipe.eval.best
        progress.evaluation = {name: value for name, value in results.items() if math.isfinite(value)}
        progress.fingerprints = self.world.on_first(lambda: {name: fingerprint(name) for name in results})
        progress.lower_is_better, progress.awaits_evaluation = sorted(evaluation.lower_is_better), False
        progress.plateau = retention.plateau_after(progress, best) if best else None

    def amend(self, progress: Progress) -> None:
        """The newest checkpoint, which is of the same step."""
        world, newest = self.world, self.newest
        assert newest
        if progress.is_provisional and world.on_first(lambda: self._is_best_so_far(newest, progress)):
            progress.is_provisional = False
        world.on_first(self.folder.sync_metrics)
        self.newest = self.checkpoints.amend(newest, self.origin, progress.model_copy())
        self.prune()

    def prune(self) -> None:
        self.world.on_first(lambda: retention.prune(self.checkpoints, self.recipe))

    def _is_best_so_far(self, newest: Checkpoint, progress: Progress) -> bool:
        metric = self.recipe.eval.best
        return bool(metric and retention.is_best_so_far(newest.path, self.origin, progress, metric))

    @torch.no_grad()
    def _probes(self) -> list[Probe]:
        """All ranks run the same records, past the feature cache, so that saving changes no later step."""
        data, encoder, probes = self.data, self.model.encoder, []
        examples = probe_examples(data, probed_records(data))
        readable = set(examples).intersection(*self.world.gather(list(examples)))
        cache, encoder.cache = encoder.cache, FeatureCache(0)
        for index in sorted(readable):
            step, totals = Step(0, [index], micro_batches=1, records=1, tokens=0, weight=1.0, has_media=False), Totals()
            self.model.zero(MicroBatch.of([examples[index]]), Probing(), step, totals)
            probes.append(probe_of(data.record(index), examples[index], totals.outputs[0][1]))
        encoder.cache = cache
        return probes
