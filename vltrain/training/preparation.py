"""Everything about a run that can be checked before any weight is read."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

from vltrain.checkpoint.folder import Files, ModelFolder
from vltrain.checkpoint.quantisation import choose_scheme
from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.formats.sources import find_files
from vltrain.data.index import Scope
from vltrain.data.items import ItemReader
from vltrain.data.records.labels import Labels, infer_labels
from vltrain.data.records.reading import Reading
from vltrain.data.records.remembered import source_settings
from vltrain.errors import UserError, located
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import FrameSampling, MediaSettings
from vltrain.inputs.run_settings import RunSettings
from vltrain.inputs.template import find_template, pin_date
from vltrain.models.heads import ScoreConfig
from vltrain.platform.paths import typed_path
from vltrain.training.evaluation.answer_metrics import ANSWER_METRICS, AnswerMetric, metric_name
from vltrain.training.evaluation.evaluator import groups_of
from vltrain.training.evaluation.judge import open_judge
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tasks.metrics import COUNTS, metric_names

logger = logging.getLogger(__name__)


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

    def close(self) -> None:
        for dataset in self.datasets:
            dataset.close()


def check_ranks(recipe: Recipe, ranks: int) -> None:
    tensor, expert = recipe.parallel.tensor, recipe.parallel.expert
    if ranks % (tensor * expert):
        key = "parallel.tensor" if ranks % tensor else "parallel.expert"
        raise UserError(
            f"{recipe.where(key)}: parallel.tensor is {tensor} and parallel.expert is {expert}, but there are {ranks} "
            f"rank(s). Start a multiple of {tensor * expert}, with --num-gpus or your launcher."
        )


def open_model(recipe: Recipe, stand_in: ModelFolder | None = None, earlier_path: str | None = None) -> ModelFolder:
    """A classifier gets its head only in `prepare`, from the data."""
    with located(recipe.where("model")):
        folder = stand_in or ModelFolder(recipe.model, earlier_path)
    _check_against_model(recipe, folder)
    return _with_head(recipe, folder, ScoreConfig(("LABEL_0",), "reward")) if recipe.task == "reward" else folder


def _labels(recipe: Recipe, folder: ModelFolder, files: list[DataFile]) -> Labels:
    """A classifier that is trained further keeps its classes, if the data's are among them."""
    settings, stored = recipe.classify, folder.config.decoder.score
    problem = None if settings.problem == "auto" else settings.problem
    with located(recipe.where("data.train")):
        labels = infer_labels(files, problem, settings.labels)
        is_alike = stored and stored.problem == labels.head.problem and not settings.labels
        if stored and is_alike and set(labels.head.labels) <= set(stored.labels):
            return infer_labels(files, labels.head.problem, stored.labels)
    return labels


def _with_head(recipe: Recipe, folder: ModelFolder, head: ScoreConfig) -> ModelFolder:
    changed = folder.with_head(head)
    if changed.has_new_head and (stored := folder.config.decoder.score):
        outputs = ", ".join(stored.labels[:8])
        logger.warning(
            "%s: the model's head has other outputs (%s), so a new one is trained.", recipe.where("model"), outputs
        )
    return changed


def check_metrics(recipe: Recipe, folder: ModelFolder) -> None:
    own = [] if recipe.task == "sft" else metric_names(folder.config.decoder.score)
    measured = ["loss", *own, *map(metric_name, recipe.answer_metrics())]
    for spelling in (each for each in recipe.answer_metrics() if ":" in each):
        with located(recipe.where("eval.metrics")):
            if [*measured, *COUNTS].count(AnswerMetric(spelling).name) > 1:
                raise UserError(f"two metrics are named {metric_name(spelling)}. Rename the function.")
    if "reward" in measured and recipe.eval.reward_model:
        with located(recipe.where("eval.reward_model")):
            open_judge(recipe.eval.reward_model)
    for name in recipe.eval.metrics or ():
        if (name in ANSWER_METRICS or ":" in name) and recipe.scores:
            logger.warning("%s: %s has no effect: a score head writes no answers.", recipe.where("eval.metrics"), name)
        elif metric_name(name) not in measured:
            cure = (
                "Name one under eval.reward_model."
                if name == "reward"
                else f"Choose from: {', '.join(own if recipe.scores else [*own, *ANSWER_METRICS])}."
            )
            raise UserError(f"{recipe.where('eval.metrics')}: this run can't measure {name}. {cure}")
    if recipe.export.checkpoint == "best" and not recipe.eval.best:
        raise UserError(
            f"{recipe.where('export.checkpoint')}: export.checkpoint is best, but nothing says which step that is. Set "
            f"eval.best to one of: {', '.join(name for name in measured if name != 'confusion_matrix')}."
        )
    if (best := recipe.eval.best) and (
        not recipe.data.validation or best not in measured or best == "confusion_matrix"
    ):
        raise UserError(
            f"{recipe.where('eval.best')}: {best} is never measured as one number. Give data.validation, and choose "
            f"from: {', '.join(name for name in measured if name != 'confusion_matrix')}."
        )


def _files_of(recipe: Recipe, key: str) -> list[list[DataFile]]:
    """For each of the key's sources."""
    data, found = recipe.data, []
    with located(recipe.where(f"data.{key}")):
        for source in data.sources(key):
            if source.weight and key == "validation":
                raise UserError("validation records are each evaluated once. Remove the weight.")
            columns = tuple((data.columns if source.columns is None else source.columns).items())
            reading = Reading(columns, (), source.question or data.question, data.boxes, data.system)
            found.append(find_files(source.path, key, reading, source.split, source.config))
    return found


def data_files(recipe: Recipe, key: str) -> list[DataFile]:
    return [file for own in _files_of(recipe, key) for file in own]


def prepare(
    recipe: Recipe,
    folder: ModelFolder,
    started: datetime | None = None,
    scope: Scope = Scope(),  # noqa: B008 (frozen)
    on_fault: Callable[[str], None] | None = None,
    earlier_files: Files | None = None,
) -> RunInputs:
    """`started` is the date that the template shows, and `scope` is for the training records.

    With `on_fault`, no bad record is an error, and it hears of each. `earlier_files` are the export's, of the run that
    is resumed.
    """
    parts, given = _files_of(recipe, "train"), [source.weight for source in recipe.data.sources("train")]
    held_out = _files_of(recipe, "validation")
    files = {"train": list(chain(*parts)), "validation": list(chain(*held_out))}
    is_mixture = any(given) and scope.only is None
    weights = [(len(own), weight or 1.0) for own, weight in zip(parts, given, strict=True)] if is_mixture else []
    labels = _labels(recipe, folder, files["train"]) if recipe.task == "classify" else None
    folder = _with_head(recipe, folder, labels.head) if labels else folder
    check_metrics(recipe, folder)
    template = pin_date(_read_template(recipe) or find_template(folder) or "", started or datetime.now())
    with located(recipe.where("media.max_image_tokens" if recipe.media.max_image_tokens else "model")):
        video = _frame_sampling(recipe, folder, earlier_files)
        pipeline = Pipeline(folder, MediaSettings(recipe.media.max_image_tokens, video), template)

    max_length = min(recipe.data.max_length, folder.config.decoder.max_length)
    if max_length < recipe.data.max_length:
        logger.warning("data.max_length is lowered to %d, the model's number of positions.", max_length)
    truncates, skips = recipe.data.too_long == "truncate", recipe.data.on_error == "skip" or bool(on_fault)
    reader = ItemReader(recipe.task, pipeline, max_length, truncates, labels, recipe.reward.margin)
    train = Dataset(files["train"], reader, skips, scope, on_fault, weights)
    # Validation images are decoded now: damage found at the last evaluation would cost the whole run.
    validation = (
        Dataset(files["validation"], reader, skips, Scope(recipe.eval.max_records, decode=True), on_fault)
        if files["validation"]
        else None
    )
    if validation:
        groups_of(validation, recipe)
    for component in recipe.tune.trained():
        if component != "language" and not any(train.patches):
            raise UserError(
                f"{recipe.where(f'tune.{component}')}: tune.{component} would get no gradient, since no training "
                "record has an image or video. Set it to frozen."
            )
    _warn_of_idle_settings(recipe, folder)
    # A run that has nothing to do with video leaves the model's own frame sampling alone.
    samples_frames = "video" in recipe.media.model_fields_set or any(
        data and data.facts.has_video for data in (train, validation)
    )
    run = RunSettings(
        system=recipe.data.system,
        boxes=recipe.data.boxes,
        sources=source_settings([*parts, *held_out]),
        max_image_tokens=recipe.media.max_image_tokens or pipeline.run_settings.max_image_tokens,
        longest_answer=0 if recipe.scores else max(train.targets),
    )
    _tell_of_dropped_settings(recipe, pipeline.run_settings, run)
    return RunInputs(pipeline, train, validation, pipeline.export_files(samples_frames, run))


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


def _check_against_model(recipe: Recipe, folder: ModelFolder) -> None:
    trained = recipe.tune.trained()
    if folder.config.decoder.score and not recipe.scores:
        raise UserError(
            f"{recipe.where('model')}: {folder.name} has a score head, and {recipe.task} needs a language head. Name "
            "the model that it was trained from."
        )
    if not trained and not recipe.scores:
        raise UserError(f"{recipe.where('tune')}: every component is frozen. Set tune.language to lora or full.")
    for component in trained:
        if component != "language" and not folder.config.tower:
            raise UserError(
                f"{recipe.where(f'tune.{component}')}: {folder.name} has no {component} component. Set it to frozen."
            )
    config = folder.raw_config
    for part in filter(None, (config, config.get("text_config"), config.get("vision_config"))):
        if dropout := part.get("attention_dropout"):
            raise UserError(
                f"{recipe.where('model')}: attention_dropout = {dropout} is not implemented for training. Set it to 0 "
                f"in a copy of {folder.path / 'config.json'}."
            )
    _check_quantisation(recipe, folder)
    with located(recipe.where("parallel.tensor")):
        folder.config.check_tensor_parallel(recipe.parallel.tensor)
    with located(recipe.where("parallel.expert")):
        folder.config.check_expert_parallel(recipe.parallel.expert)


def _check_quantisation(recipe: Recipe, folder: ModelFolder) -> None:
    published = folder.quantisation
    with located(recipe.where("tune.quantize")):
        if not (choose_scheme(recipe.tune.quantize, published) or published):
            return
    refusals = {
        "tune.language": (
            recipe.tune.language == "full",
            "quantised weights can't be tuned in full. Set tune.language to lora, or train unquantised ones.",
        ),
        "parallel.zero": (
            recipe.parallel.zero == 3,
            "ZeRO 3 can't divide quantised weights. Set parallel.zero to 1 or 2; parallel.tensor does divide them.",
        ),
        "parallel.expert": (
            published and recipe.parallel.expert > 1,
            "a quantised checkpoint's experts can't be spread in training. Name the plain model, with tune.quantize.",
        ),
        "model": (
            published and published.quantises_inputs,
            "the checkpoint rounds its layers' inputs, which passes no gradient. Name the plain model.",
        ),
    }
    for key, (applies, message) in refusals.items():
        if applies:
            raise UserError(f"{recipe.where(key)}: {message}")


def _read_template(recipe: Recipe) -> str | None:
    try:
        return typed_path(recipe.chat_template).read_text("utf-8-sig") if recipe.chat_template else None
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"{recipe.where('chat_template')}: the template can't be read ({error}). Name a Jinja file."
        ) from None


def _warn_of_idle_settings(recipe: Recipe, folder: ModelFolder) -> None:
    trained, rates = recipe.tune.trained(), recipe.train.lr
    idle = {
        "train.lr": (isinstance(rates, dict) and rates.keys() - recipe.rates().keys(), "it names a frozen component"),
        "train.router_aux_loss": (
            recipe.train.router_aux_loss not in ("auto", 0) and not folder.config.decoder.sparse_layers,
            "the model has no experts",
        ),
        "tune.lora": (
            recipe.tune.lora.model_fields_set and "lora" not in trained.values(),
            "no component is tuned by LoRA",
        ),
        "media": (recipe.media.model_fields_set and not folder.config.tower, "the model takes no media"),
        "eval": (recipe.eval.model_fields_set and not recipe.data.validation, "there is no data.validation"),
        "eval.reward_model": (recipe.eval.reward_model and recipe.scores, "a score head writes no answers"),
        **{
            task: (
                task != recipe.task and getattr(recipe, task).model_dump(exclude_defaults=True),
                f"the task is {recipe.task}",
            )
            for task in ("reward", "classify", "dpo")
        },
    }
    for key, (applies, reason) in idle.items():
        if applies:
            logger.warning("%s: %s has no effect: %s.", recipe.where(key), key, reason)
