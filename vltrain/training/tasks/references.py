"""DPO's reference log-probabilities, when weights are tuned in full and the starting model would be lost."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from vltrain.data.dataset import Dataset
from vltrain.platform.terminal import counting
from vltrain.training.accumulation import Accumulator
from vltrain.training.batching.loader import Loader
from vltrain.training.run.checkpoints import Origin
from vltrain.training.run.folder import REFERENCES, RunFolder


@dataclass(frozen=True)
class _InOrder:
    """A plan that takes the given records once."""

    indices: Sequence[int]
    batch_size: int

    @property
    def steps(self) -> int:
        return -(-len(self.indices) // self.batch_size)

    def records_of(self, step: int) -> list[int]:
        return list(self.indices[(step - 1) * self.batch_size : step * self.batch_size])


def _keys(dataset: Dataset, origin: Origin) -> list[str]:
    """Of all that decides a record's values, so that no record can get another's."""
    model = [list(origin.sources["model"].values()), origin.export_files, origin.dtype, dataset.reader.max_length]
    readings = [hashlib.sha256(ascii((model, file.reading)).encode()).hexdigest() for file in dataset.files]
    contents = ((readings[each.file], each.digest, [own for _, own in each.media]) for each in dataset.listing())
    return [hashlib.blake2b(ascii(content).encode(), digest_size=12).hexdigest() for content in contents]


def _stored(path: Path) -> Iterator[tuple[str, tuple[float, float]]]:
    with suppress(OSError), path.open("rb") as file:  # the file only spares the work
        for line in file:
            with suppress(ValueError, TypeError):  # a kill may have cut it off
                key, chosen, rejected = json.loads(line)
                yield key, (float(chosen), float(rejected))


@torch.no_grad()
def reference_table(
    wanted: Sequence[int], loader: Loader, accumulator: Accumulator, origin: Origin, folder: RunFolder
) -> np.ndarray:
    """[records, 2]. What is not stored goes through the training ranks, so that none needs room for a second model."""
    dataset, world = loader.dataset, loader.world
    keys = _keys(dataset, origin) if world.rank == 0 else []

    def read() -> np.ndarray:
        stored = dict(_stored(folder.path / REFERENCES))
        return np.array([stored.get(key, (np.nan, np.nan)) for key in keys], np.float32)

    table = np.array(world.on_first(read))
    missing = [index for index in wanted if np.isnan(table[index, 0]) and index not in dataset.lost]
    loader.plan = plan = _InOrder(missing, loader.setting.recipe.train.batch_size)
    computed: set[int] = set()
    with counting("Reference log-probabilities", len(missing), world.rank == 0 and bool(missing)) as advance:
        for step in loader.steps(1, plan.steps):
            shares = world.gather_shares(accumulator.run(loader, step).totals.results())
            for index, result in (each for share in shares for each in share.items()):
                table[index] = result.outputs
                computed.add(index)
                if keys and np.isfinite(result.outputs).all():
                    folder.append(REFERENCES, [keys[index], *table[index].tolist()])
            advance(len(step.indices))
    for index in set(missing) - computed:  # it may be readable again by its step
        dataset.lost[index] = "it could not be read when its reference was computed."
    return table
