"""What a run's weights start from: the base model, perhaps an adapter, and perhaps another run's checkpoint."""

from dataclasses import dataclass
from typing import Self

from vltrain.checkpoint.folder import ModelFolder
from vltrain.errors import UserError
from vltrain.platform.terminal import activity
from vltrain.training.distributed.world import World
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Origin
from vltrain.training.run.folder import Finished
from vltrain.training.starting.branch import check_recipe, find_parent
from vltrain.training.starting.output import ExistingRun
from vltrain.training.starting.preparation import open_base, open_model
from vltrain.training.tuning.adapter import StartingAdapter


@dataclass(frozen=True)
class StartingPoint:
    recipe: Recipe  # with the adapter's settings
    base: ModelFolder
    adapter: StartingAdapter | None
    parent: Checkpoint | None  # of `train.resume_from`, until the run has a checkpoint of its own
    origin: Origin | None  # of the checkpoint that the run resumes or branches from

    @classmethod
    def open(cls, recipe: Recipe, world: World, existing: ExistingRun, base: ModelFolder | None = None) -> Self:
        """`base` stands in for the recipe's model."""
        with activity("Checking the checkpoint to branch from"):
            parent = None if existing.goes_on else find_parent(recipe, world)
        origin = parent.manifest.origin if parent else existing.origin
        with activity("Opening the model"):
            if not base:
                path = _earlier_path(origin or existing.finished, recipe)
                commit = world.on_first(lambda: open_base(recipe, path).commit)
                base = world.together(lambda: open_base(recipe, path, commit))
            adapter = world.together(lambda: StartingAdapter(recipe, base)) if recipe.adapter else None
        if adapter and any(each != adapter.sources for each in world.gather(adapter.sources)):
            raise UserError(
                f"{recipe.where('adapter')}: the ranks read different adapters. Name one checkpoint, on a file system "
                "that all hosts share."
            )
        recipe = adapter.recipe if adapter else recipe
        if parent:
            check_recipe(parent, recipe)
        return cls(recipe, base, adapter, parent, origin)

    def model(self) -> ModelFolder:
        return open_model(self.recipe, self.base, adapter=self.adapter)

    @property
    def adapter_sources(self) -> dict[str, str]:
        return self.adapter.sources if self.adapter else {}


def _earlier_path(earlier: Origin | Finished | None, recipe: Recipe) -> str | None:
    """Where the run found its model, unless the recipe now names another. A hub id so stays at its commit."""
    is_same = earlier and (earlier.recipe["model"], earlier.recipe.get("revision")) == (recipe.model, recipe.revision)
    return earlier.model_path if earlier and is_same else None
