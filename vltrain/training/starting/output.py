"""The run that a recipe's output already holds, and whether the recipe may go on from it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vltrain.data.plan import Position
from vltrain.errors import UserError, located
from vltrain.platform.terminal import activity
from vltrain.training.distributed.world import World
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Checkpoints, Origin
from vltrain.training.run.earlier import EarlierRun
from vltrain.training.run.folder import Finished, Run, RunFolder
from vltrain.training.run.identity import refuse_changes, refuse_other_recipe, source_changes
from vltrain.training.run.requests import PATIENCE

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExistingRun:
    """For a new output, it has neither results nor a checkpoint."""

    folder: Path
    finished: Finished | None = None
    resumed: Checkpoint | None = None
    is_as_asked: bool = False  # its export is the one that the recipe asks for, so no checkpoint is needed

    @classmethod
    def open(cls, recipe: Recipe, folder: RunFolder, checkpoints: Checkpoints, world: World) -> Self:
        with located(recipe.where("output")):
            finished = world.on_first(folder.open)
            _check_shared(folder, world)
            if finished and world.on_first(lambda: _is_as_asked(recipe, finished, Run(folder.path))):
                return cls(folder.path, finished, is_as_asked=True)
            with activity("Checking the newest checkpoint"):
                return cls(folder.path, finished, checkpoints.newest_whole())

    @classmethod
    def inspect(cls, recipe: Recipe, folder: RunFolder, checkpoints: Checkpoints) -> Self:
        """Without claiming the folder or reading any weights."""
        with located(recipe.where("output")):
            finished, newest = folder.inspect(), next(iter(checkpoints.opened()), None)
        return cls(folder.path, finished, newest, is_as_asked=bool(finished and not newest))

    @property
    def origin(self) -> Origin | None:
        return self.resumed.manifest.origin if self.resumed else None

    @property
    def goes_on(self) -> bool:
        """Otherwise the run starts from its beginning."""
        return bool(self.resumed) or self.is_as_asked

    @property
    def start(self) -> Position:
        if self.origin:
            return Position(*self.origin.start)
        return Position(*self.finished.facts.get("start", ())) if self.finished else Position()

    def earlier(self) -> EarlierRun | None:
        """None for a finished run that is trained again. That replaces its results, so no image may have changed."""
        if self.finished and self.is_as_asked:
            return EarlierRun.of_finished(self.finished, self.folder)
        return EarlierRun.of_checkpoint(self.resumed.manifest, self.folder) if self.resumed else None

    def is_done(self, steps: int) -> bool:
        return bool(self.finished and self.is_as_asked and self.finished.facts["steps"] == steps)

    def check_recipe(self, recipe: Recipe) -> None:
        with located(recipe.where("output")):
            if self.finished:
                refuse_other_recipe(recipe, self.finished.recipe, "a finished run")
            if self.origin:
                refuse_other_recipe(recipe, self.origin.recipe, "checkpoints")

    def check_origin(self, recipe: Recipe, origin: Origin) -> None:
        """What is known only once the model's and the data's files have been read."""
        with located(recipe.where("output")):
            if self.origin:
                _compare_with_checkpoints(recipe, origin, self.origin)
            elif self.finished:
                _compare_with_finished(recipe, origin, self.finished)


def _check_shared(folder: RunFolder, world: World) -> None:
    if world.size > 1:
        marker = world.on_first(folder.create_marker)
        sees_it = world.gather(marker.exists())
        world.on_first(marker.unlink)
        if not all(sees_it):
            raise UserError(
                f"rank {sees_it.index(False)} doesn't see rank 0's {folder.path}, so their checkpoints would not be "
                "whole. Put the output on a file system that all hosts share."
            )


def _is_as_asked(recipe: Recipe, finished: Finished, run: Run) -> bool:
    before = Recipe.model_validate(finished.recipe)
    is_as_long = (recipe.train.steps, recipe.train.epochs) == (before.train.steps, before.train.epochs)
    has_export = bool(finished.facts["finished"]) and run.export.exists()
    return has_export and is_as_long and not _other_ending(recipe, finished)


def _other_ending(recipe: Recipe, finished: Finished) -> list[str]:
    """The changes that would stop the run at another step, or export something else."""
    before, changes = Recipe.model_validate(finished.recipe), []
    patience = [(each.eval.patience, each.eval.best) for each in (before, recipe)]
    if finished.facts.get("stopped_by") == PATIENCE and patience[0] != patience[1]:
        changes.append(f"it was stopped early by a patience of {before.eval.patience} for {before.eval.best}")
    if (before.exports_best and before.eval.best) != (recipe.exports_best and recipe.eval.best):
        changes.append("eval.best or export.checkpoint now chooses another step")
    if before.export.base_model != recipe.export.base_model:
        changes.append("export.base_model now names another base")
    return changes


def _compare_with_finished(recipe: Recipe, origin: Origin, finished: Finished) -> None:
    """Of a run that won't resume. If its export is gone, it is trained again, to the same result."""
    changes, steps = source_changes(finished.facts["sources"], origin.sources), finished.facts["steps"]
    refuse_changes(recipe, changes, "a finished run of this recipe on different data or another model")
    changes = [f"{steps} steps, not {origin.steps}"] if steps != origin.steps else []
    refuse_changes(recipe, changes + _other_ending(recipe, finished), "a finished run with no checkpoint")


def _compare_with_checkpoints(recipe: Recipe, origin: Origin, earlier: Origin) -> None:
    changes = source_changes(earlier.sources, origin.sources)
    refuse_changes(recipe, changes, "checkpoints of different data or another model")
    if earlier.head and origin.head and earlier.head.labels != origin.head.labels:
        change = f"the classes were {', '.join(earlier.head.labels[:20])}"
        refuse_changes(recipe, [change], "checkpoints of a classifier of other classes")
    if origin.steps < earlier.steps:
        change = f"it had {earlier.steps} steps, and train.steps or train.epochs now gives {origin.steps}"
        refuse_changes(recipe, [change], "a longer run")
    if origin.dtype != earlier.dtype:
        logger.warning("The run began in %s, and goes on in %s on this device.", earlier.dtype, origin.dtype)
