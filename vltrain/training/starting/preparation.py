"""A run's model folder, input pipeline and datasets, opened and checked before any weight is read."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from vltrain.checkpoint.folder import Files, IsAdapter, ModelFolder
from vltrain.checkpoint.runs.stored import find_run
from vltrain.data.dataset import Dataset
from vltrain.data.index import Scope
from vltrain.data.items import ItemReader
from vltrain.errors import UserError, located
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import FrameSampling, MediaSettings
from vltrain.inputs.run_settings import RunSettings
from vltrain.inputs.template import find_template, pin_date
from vltrain.models.heads import ScoreConfig
from vltrain.platform.paths import typed_path
from vltrain.training.evaluation.settings import check_metrics, groups_of
from vltrain.training.recipe.checks import check_against_model, warn_of_idle_settings
from vltrain.training.recipe.schema import Recipe
from vltrain.training.starting.datasets import RunFiles, open_datasets, run_settings
from vltrain.training.tuning.adapter import StartingAdapter
from vltrain.training.tuning.new_tokens import check_records, pipeline_with_new_tokens
from vltrain.training.tuning.parameters import check_targets

logger = logging.getLogger(__name__)

_FIELDS_LOGGED = 12
_GO_ON = "To train it further, name it as adapter, and its base as model. Or merge it with vltrain export."


@dataclass(frozen=True)
class RunInputs:
    pipeline: Pipeline
    train: Dataset
    validation: Dataset | None
    export_files: Files

    @property
    def datasets(self) -> list[Dataset]:
        return [self.train, *([self.validation] if self.validation else [])]

    @property
    def fingerprint(self) -> str:
        return "+".join(dataset.facts.fingerprint for dataset in self.datasets)

    def log_unused_fields(self) -> None:
        named = zip(("training", "validation"), self.datasets, strict=False)
        if lists := [f"{_listed(data.facts.unused)} in the {name} data" for name, data in named if data.facts.unused]:
            logger.info("Fields that are not used: %s.", "; ".join(lists))

    def close(self) -> None:
        for dataset in self.datasets:
            dataset.close()


def _listed(unused: dict[str, int]) -> str:
    names = [f"{name[:60]!r} ({count:,})" for name, count in islice(unused.items(), _FIELDS_LOGGED)]
    return ", ".join(names) + (f" and {len(unused) - len(names)} more" if len(unused) > len(names) else "")


def open_base(recipe: Recipe, earlier_path: str | None = None, commit: str | None = None) -> ModelFolder:
    """`commit` is what the recipe's revision stood for on the first rank, since a branch may move at any time."""
    with located(recipe.where("revision" if recipe.revision else "model")):
        try:
            return ModelFolder(recipe.model, earlier_path, commit or recipe.revision)
        except IsAdapter:
            raise UserError(f"{recipe.model} is an adapter, and not a whole model. {_GO_ON}") from None
        except UserError:
            if not (found := find_run(typed_path(recipe.model))):
                raise
            cure = _GO_ON if found[0].has_adapter else "Name its export as model, or go on with train.resume_from."
            raise UserError(f"{recipe.model} is a run or a checkpoint, and not a whole model. {cure}") from None


def open_model(
    recipe: Recipe,
    base: ModelFolder | None = None,
    adapter: StartingAdapter | None = None,
) -> ModelFolder:
    """The recipe's new tokens, and a head whose outputs are the data's labels, are added only in `prepare`."""
    folder = base or open_base(recipe)
    folder = adapter.laid_over(folder) if adapter else folder
    check_against_model(recipe, folder)
    check_targets(recipe, folder)
    head = recipe.task_class.head
    return _with_head(recipe, folder, head) if head else folder


def _with_head(recipe: Recipe, folder: ModelFolder, head: ScoreConfig) -> ModelFolder:
    changed = folder.with_head(head)
    if changed.has_new_head and (stored := folder.config.decoder.score):
        outputs = ", ".join(stored.labels[:8])
        logger.warning(
            "%s: the model's head has other outputs (%s), so a new one is trained.", recipe.where("model"), outputs
        )
    return changed


def prepare(
    recipe: Recipe,
    folder: ModelFolder,
    started: datetime | None = None,
    scope: Scope = Scope(),  # noqa: B008 (frozen)
    on_fault: Callable[[str], None] | None = None,
    earlier_files: Files | None = None,
    defers_faults: bool = False,
) -> RunInputs:
    """`started` is the date that the template shows, and `scope` is for the training records.

    With `on_fault`, no bad record is an error, and it hears of each. `earlier_files` are the export's, of the run that
    is resumed. For such a run it `defers_faults` to `continued_sources`.
    """
    files = RunFiles.of(recipe, earlier_files)
    spec = recipe.task_class.records_for(recipe, files.train, folder.config.decoder.score)
    folder = _with_head(recipe, folder, spec.labels.head) if spec.labels else folder
    check_metrics(recipe, folder)
    template = pin_date(_read_template(recipe) or find_template(folder) or "", started or datetime.now())

    def pipeline_of(model: ModelFolder) -> Pipeline:
        with located(recipe.where("media.max_image_tokens" if recipe.media.max_image_tokens else "model")):
            video = _frame_sampling(recipe, model, earlier_files)
            return Pipeline(
                model, MediaSettings(recipe.media.max_image_tokens, video, recipe.media.bit_depth), template
            )

    pipeline = pipeline_with_new_tokens(recipe, folder, pipeline_of)
    max_length = min(recipe.data.max_length, folder.config.decoder.max_length)
    if max_length < recipe.data.max_length:
        logger.warning("data.max_length is lowered to %d, the model's number of positions.", max_length)
    reader = ItemReader(spec, pipeline, max_length, recipe.data.too_long == "truncate")
    train, validation = open_datasets(recipe, files, reader, scope, on_fault, defers_faults, earlier_files)
    check_records(recipe, train)
    if validation:
        groups_of(validation, recipe)
    if scope.only is None and not any(train.patches):
        _check_without_media(recipe)
    warn_of_idle_settings(recipe, folder)
    # A run that has nothing to do with video leaves the model's own frame sampling alone.
    samples_frames = "video" in recipe.media.model_fields_set or any(
        data and data.facts.has_video for data in (train, validation)
    )
    if train.facts.has_thought and recipe.task_class.generates and not pipeline.format.response.separates_thoughts:
        pipeline.run_settings.reasoning_parser = "qwen3"  # so that evaluation, too, gives them back as they came
    run = run_settings(recipe, files, train)
    _tell_of_dropped_settings(recipe, pipeline.run_settings, run)
    return RunInputs(pipeline, train, validation, pipeline.export_files(samples_frames, run))


def _check_without_media(recipe: Recipe) -> None:
    """What a starting adapter has tuned can't be frozen, and stays in the run's adapter."""
    trained = recipe.tune.trained()
    for component in (each for each in trained if each != "language"):
        fault = f"tune.{component} would get no gradient, since no training record has an image or video."
        if not recipe.adapter:
            raise UserError(f"{recipe.where(f'tune.{component}')}: {fault} Set it to frozen.")
        if "language" not in trained:
            cure = "The adapter tunes no language model, so merge it with vltrain export, and name that as model."
            raise UserError(f"{recipe.where('adapter')}: {fault} {cure}")
        logger.info("No training record has an image or video, so the adapter's %s weights get no gradient.", component)


def _frame_sampling(recipe: Recipe, folder: ModelFolder, earlier_files: Files | None) -> FrameSampling:
    """An export's own, as far as the recipe says nothing."""
    given = recipe.media.video
    if not folder.settings:
        return FrameSampling(given.fps, given.max_frames)
    if earlier_files:
        return Pipeline(folder.overlaid(earlier_files)).processor.sampling
    return Pipeline(folder).processor.sampling._replace(**given.model_dump(exclude_unset=True))


def _tell_of_dropped_settings(recipe: Recipe, before: RunSettings, now: RunSettings) -> None:
    """The recipe alone says how its records are read, and the new export is asked as it says."""
    for key in ("system", "question", "boxes"):
        if (old := getattr(before, key)) and getattr(now, key) is None and not getattr(recipe.data, key):
            logger.warning(
                "%s: the model was trained with data.%s: %r. This recipe has none, and so nor will its export.",
                *(recipe.where("model"), key, old),
            )


def _read_template(recipe: Recipe) -> str | None:
    try:
        return typed_path(recipe.chat_template).read_text("utf-8-sig") if recipe.chat_template else None
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"{recipe.where('chat_template')}: the template can't be read ({error}). Name a Jinja file."
        ) from None
