"""`train.resume_from`: a run that begins at another run's checkpoint."""

from vltrain.checkpoint.folder import ADAPTER_CONFIG_FILE
from vltrain.data.plan import Plan, Position
from vltrain.errors import UserError, located
from vltrain.platform.paths import typed_path
from vltrain.training.distributed.world import World
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint, Checkpoints, Origin, open_checkpoint
from vltrain.training.run.identity import Sources, compared, recipe_changes, source_changes

_KEY = "train.resume_from"
_SHAPE_THE_STATE = ("task", "new_tokens", "tune")
_CHOOSE_THE_RECORDS = ("train", "max_records", "validation_split")
_NEW_OPTIMIZER = "To start a new optimizer from its weights, name it as `adapter`, or its export as `model`."


def find_parent(recipe: Recipe, world: World) -> Checkpoint | None:
    """Of a run folder, the newest whole checkpoint. One that is named is never replaced by another."""
    if not recipe.train.resume_from:
        return None
    path = typed_path(recipe.train.resume_from)
    with located(recipe.where(_KEY)):
        if world.on_first(lambda: any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG_FILE))):
            raise UserError(
                f"{path} holds weights, but no optimizer's state. Name a checkpoint or a run folder. To start a new "
                "optimizer, name an adapter as `adapter`, or an export as `model`."
            )
        in_folder = path / "checkpoints" if world.on_first((path / "checkpoints").is_dir) else path
        return Checkpoints(in_folder, world).newest_whole() or open_checkpoint(path, world)


def check_recipe(parent: Checkpoint, recipe: Recipe) -> None:
    now, before = compared(recipe), compared(Recipe.model_validate(parent.manifest.origin.recipe))
    for values in (now, before):
        del values["tune"]["lora"]["dropout"]
    with located(recipe.where(_KEY)):
        _refuse(parent, [each for key in _SHAPE_THE_STATE for each in recipe_changes(before[key], now[key], key)])


def refuse_own_output(recipe: Recipe) -> None:
    """The run's later checkpoints would be lost."""
    path, output = (typed_path(each or ".").resolve() for each in (recipe.train.resume_from, recipe.output))
    if recipe.train.resume_from and (path == output or path.is_relative_to(output / "checkpoints")):
        raise UserError(
            f"{recipe.where(_KEY)}: {_KEY} branches into a new output, and this checkpoint is in {recipe.output}. "
            "Choose another output. To resume that run as it is, leave the key out."
        )


def start_of(parent: Checkpoint, recipe: Recipe, sources: Sources, records: int) -> Position:
    """Refuses a branch that would have no step."""
    start = _position(parent, recipe, sources, records)
    if recipe.total_steps(records, start) <= parent.step:
        raise UserError(
            f"{recipe.where(_KEY)}: {parent.path} is of step {parent.step}, so nothing is left to train. Raise "
            f"{'train.steps' if recipe.train.steps else 'train.epochs'}, which counts from the start of that run."
        )
    return start


def _position(parent: Checkpoint, recipe: Recipe, sources: Sources, records: int) -> Position:
    """The same records go on where the parent was among them. Others begin with their first epoch."""
    origin = parent.manifest.origin
    before = Recipe.model_validate(origin.recipe)
    old, new = compared(before)["data"], compared(recipe)["data"]
    is_same = all(old[key] == new[key] for key in _CHOOSE_THE_RECORDS)
    if not is_same or source_changes(origin.sources, {"data.train": sources["data.train"]}):
        return Position(parent.step)
    plan = Plan(records, before.train.batch_size, before.train.seed, start=Position(*origin.start))
    return Position(parent.step, plan.drawn_after(parent.step))


def check_branch(parent: Checkpoint, recipe: Recipe, origin: Origin) -> None:
    before = parent.manifest.origin
    with located(recipe.where(_KEY)):
        weights = {key: origin.sources.get(key, {}) for key in ("model", "adapter")}
        changes = source_changes(before.sources, weights)
        if before.head and origin.head and before.head.labels != origin.head.labels:
            changes.append(f"its classes were {', '.join(before.head.labels[:20])}")
        _refuse(parent, changes)


def _refuse(parent: Checkpoint, changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"{parent.path} is of another model, or trains it in another way ({'; '.join(changes)}). Undo that. "
            f"{_NEW_OPTIMIZER}"
        )
