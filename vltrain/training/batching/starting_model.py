"""The starting model's outputs for a dataset, such as DPO's reference when tuning in full would lose that model."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vltrain.data.dataset import Dataset
from vltrain.data.plan import Plan
from vltrain.platform.terminal import counting
from vltrain.training.batching.accumulation import Accumulator
from vltrain.training.batching.source import DatasetSource
from vltrain.training.run.checkpoints import Origin
from vltrain.training.run.folder import RunFolder
from vltrain.training.tasks.base import Task

_TOKENS_VERSION = 2  # raised when a record may come to give other tokens, so that stored outputs are computed again


@dataclass(frozen=True)
class StartingModel:
    """The training ranks before a checkpoint is restored, so that no layout needs room for a second model."""

    dataset: Dataset
    accumulator: Accumulator
    origin: Origin
    folder: RunFolder
    plan: Plan | None = None  # without one, every record is needed
    steps_done: int = 0

    @torch.no_grad()
    def outputs(self, task: Task, cache_name: str) -> np.ndarray:
        """[records, k] of the task's outputs, with NaN for records that no step will use.

        Each record's are added to the run folder's file `cache_name` as they are computed, and read from it later.
        """
        dataset, loader = self.dataset, self.accumulator.loader
        world, recipe = loader.world, loader.execution.recipe
        keys = self._keys() if world.rank == 0 else []
        known = world.on_first(lambda: _stored(self.folder.read(cache_name), keys))
        missing = [index for index in self._needed() if index not in known and index not in dataset.lost]
        size = recipe.train.batch_size
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        source = DatasetSource(dataset, lambda step: batches[step - 1], recipe, world.mesh.data)
        with counting("Reference log-probabilities", len(missing), world.rank == 0 and bool(missing)) as advance:
            for step in loader.steps(source, task, 1, len(batches)):
                for share in world.gather_shares(self.accumulator.run(step, task).totals.results()):
                    for index, result in share.items():
                        known[index] = result.outputs.tolist()
                        if keys and np.isfinite(result.outputs).all():
                            self.folder.append(cache_name, [keys[index], *known[index]])
                advance(len(step.indices))
        for index in set(missing) - known.keys():  # it may be readable again by its step
            dataset.lost[index] = "it could not be read when its reference was computed."
        table = np.full((len(dataset), max(map(len, known.values()), default=0)), np.nan, np.float32)
        for index, values in known.items():
            table[index] = values
        return table

    def _needed(self) -> Sequence[int]:
        if not (plan := self.plan):
            return range(len(self.dataset))
        last = self.origin.steps
        if not plan.mixture:  # two epochs' steps cover every record, wherever they begin
            last = min(last, self.steps_done + 2 * plan.steps_per_epoch)
        return sorted({index for step in range(self.steps_done + 1, last + 1) for index in plan.records_of(step)})

    def _keys(self) -> list[str]:
        """Of all that decides a record's outputs, so that no record can get another's."""
        dataset, origin = self.dataset, self.origin
        weights = [*origin.sources["model"].values(), *origin.sources.get("adapter", {}).values()]
        model = [weights, origin.export_files, origin.dtype, dataset.reader.max_length]
        readings = [
            hashlib.sha256(ascii((_TOKENS_VERSION, model, file.reading)).encode()).hexdigest() for file in dataset.files
        ]
        contents = ((readings[each.file], each.digest, [own for _, own in each.media]) for each in dataset.listing())
        return [hashlib.blake2b(ascii(content).encode(), digest_size=12).hexdigest() for content in contents]


def _stored(lines: Sequence[Any], keys: Sequence[str]) -> dict[int, list[float]]:
    by_key = {}
    for line in lines:
        with suppress(ValueError, TypeError):  # the file only spares the work, so a garbled line is computed again
            key, *values = line
            by_key[key] = list(map(float, values))
    return {index: by_key[key] for index, key in enumerate(keys) if key in by_key}
