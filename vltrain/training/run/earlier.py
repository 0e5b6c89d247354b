"""What a run that goes on has stored about its records, and how today's records stand to them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from vltrain.data.dataset import Dataset, Listed
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Manifest
from vltrain.training.run.folder import Finished
from vltrain.training.run.identity import Sources, is_lenient

BEGAN = "the run began"  # in the faults that say nothing of the record itself
NO_PLACE = f"it was bad when {BEGAN}, so it has no place in the run's order."


@dataclass(frozen=True)
class EarlierRun:
    recipe: dict[str, Any]
    sources: Sources
    started: float  # as a file's time
    records: int | None  # that have a place in its order
    skipped: list[str]  # the faults of those that have none come first

    @classmethod
    def of_checkpoint(cls, manifest: Manifest, folder: Path) -> Self:
        origin, records = manifest.origin, None
        with suppress(OSError, ValueError, LookupError):  # checkpoints may be all that is left
            records = json.loads((folder / "run.json").read_bytes())["records"]
        started = datetime.fromisoformat(origin.started).timestamp()
        return cls(origin.recipe, origin.sources, started, records, manifest.progress.skipped)

    @classmethod
    def of_finished(cls, finished: Finished, folder: Path) -> Self:
        skipped: list[str] = []
        with suppress(OSError):
            skipped = (folder / "skipped.txt").read_text("utf-8", "replace").splitlines()
        started = (folder / "recipe.yaml").stat().st_mtime  # each start writes it
        return cls(finished.recipe, finished.facts["sources"], started, finished.facts["records"], skipped)

    def continued(self, recipe: Recipe) -> Recipe:
        """With the boxes as the run has taken them so far, or else all of its records might be refused."""
        if recipe.data.boxes or not (is_lenient(self.recipe) or self.recipe["data"]["boxes"]):
            return recipe
        return recipe.model_copy(update={"data": recipe.data.model_copy(update={"boxes": "as_written"})})


@dataclass
class Alignment:
    label_sum: list[float]
    order: list[int] = field(default_factory=list)  # today's index, for each place
    lost: dict[int, tuple[Listed, str]] = field(default_factory=dict)  # by place, with the fault
    left_out: list[str] = field(default_factory=list)  # the faults of records that have no place
    held_out: list[int] = field(default_factory=list)  # today's indices, under a validation split

    def divided(self, trained: Sequence[int], held_out: Sequence[int]) -> "Alignment":
        """From that of all records, given the places that each side of the split began with."""
        lost = {number: self.lost[place] for number, place in enumerate(trained) if place in self.lost}
        others = [self.lost[place][1] for place in sorted(self.lost.keys() - set(trained))]
        held_out = [self.order[place] for place in held_out if place not in self.lost]
        order = [self.order[place] for place in trained]
        return Alignment(self.label_sum, order, lost, [*self.left_out, *others], held_out)

    def apply(self, dataset: Dataset, validation: Dataset | None) -> None:
        if dataset.split and validation:
            dataset.split = dataset.split._replace(trained=self.order, held_out=self.held_out)
            validation.reopen(dataset.whole.places(self.held_out), validation.scope.sample)
        dataset.facts.label_sum = self.label_sum  # balanced class weights stay as they were
        dataset.rearrange(self.order, self.lost)
        dataset.skipped = dict.fromkeys([*self.left_out, *(fault for _, fault in self.lost.values()), *dataset.skipped])


def place_of(fault: str) -> str:
    return fault.partition(": ")[0]
