"""The records that a recipe trains and validates on."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from vltrain.checkpoint.folder import SETTINGS_FILE, Files, read_json
from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.index import Scope
from vltrain.data.items import ItemReader
from vltrain.data.records.remembered import source_settings
from vltrain.data.sampling import in_sample_order
from vltrain.data.split import SplitHistory, hold_out
from vltrain.data.transform import Transform
from vltrain.errors import UserError, located
from vltrain.inputs.run_settings import KEY, RunSettings, names_question
from vltrain.platform.paths import typed_path
from vltrain.training.recipe.schema import Recipe
from vltrain.training.recipe.sources import data_files, files_of
from vltrain.training.run.folder import SPLIT_HISTORY, Run
from vltrain.training.run.split_history import earlier_history, split_to_export, stored_in_run
from vltrain.training.user_code import load_named

logger = logging.getLogger(__name__)

_SPLIT = "data.validation_split"
_TRIED = 32  # records, before a transform counts as broken


@dataclass(frozen=True)
class RunFiles:
    """For each source."""

    parts: list[list[DataFile]]
    held_out: list[list[DataFile]]
    omits_options: bool

    @classmethod
    def of(cls, recipe: Recipe, earlier_files: Files | None = None) -> Self:
        """`earlier_files` are the export's, of the run that goes on. It reads its tables as it began to."""
        _check_keys(recipe)
        finished = Run(typed_path(recipe.output)).export / SETTINGS_FILE
        stored: Any = earlier_files[SETTINGS_FILE] if earlier_files else read_json(finished)
        omits = bool(stored) and (KEY not in stored or "omits_options" in stored[KEY])
        return cls(files_of(recipe, "train", omits), files_of(recipe, "validation", omits), omits)

    @property
    def train(self) -> list[DataFile]:
        return list(chain(*self.parts))

    @property
    def validation(self) -> list[DataFile]:
        return list(chain(*self.held_out))


def _check_keys(recipe: Recipe) -> None:
    data, size = recipe.data, recipe.data.validation_split
    if size and data.validation:
        raise UserError(f"{recipe.where(_SPLIT)}: the recipe has both {_SPLIT} and data.validation. Keep one.")
    if isinstance(size, float) and size >= 1 and (size == 1 or not size.is_integer()):
        raise UserError(
            f"{recipe.where(_SPLIT)}: {size} is not supported for '{_SPLIT}'. Give a share below 1, such as 0.1, or a "
            "whole number of records."
        )
    sources = data.sources("train")
    if data.max_records and data.max_records < len(sources) and any(each.weight for each in sources):
        raise UserError(
            f"{recipe.where('data.max_records')}: {data.max_records} record(s) can't be drawn from each of a mixture's "
            f"{len(sources)} sources. Raise data.max_records."
        )


def open_datasets(
    recipe: Recipe,
    files: RunFiles,
    reader: ItemReader,
    scope: Scope = Scope(),  # noqa: B008 (frozen)
    on_fault: Callable[[str], None] | None = None,
    defers_faults: bool = False,
    earlier_files: Files | None = None,
) -> tuple[Dataset, Dataset | None]:
    """For training and for validation. The arguments are those of `prepare`."""
    transform, earlier = _transform(recipe), earlier_history(recipe, reader.pipeline, earlier_files, defers_faults)
    given = [source.weight for source in recipe.data.sources("train")]
    is_all = scope.only is None
    splits, is_mixture = is_all and recipe.data.validation_split, is_all and any(given)
    weights = [(len(own), weight or 1.0) for own, weight in zip(files.parts, given, strict=True)] if is_mixture else []
    if is_all and not splits:  # only a split needs all records checked
        scope = replace(scope, sample=recipe.data.max_records)
    with ExitStack() as on_failure:
        train = Dataset(files.train, reader, _skips(recipe, on_fault), scope, on_fault, weights, defers_faults)
        on_failure.callback(train.close)
        if splits:
            on_failure.callback((train := _divided(recipe, train, earlier)).close)
        train.split_history, train.transform = earlier, transform
        opened = partial(_validation, recipe, reader, recipe.eval.max_records, on_fault, defers_faults)
        validation = opened(files.validation) if files.validation else None
        if train.split:
            validation = opened(files.train, train.whole, train.split.held_out)
        if is_all and not scope.first and not defers_faults:
            _require_media(recipe, train.whole, validation)
        if transform and recipe.data.on_error == "skip" and not defers_faults and not on_fault:
            first = train.plan(min(len(train), _TRIED), recipe.train.seed).records_of(1)
            with located(recipe.where("data.transform")):
                transform.require_a_result(train, first)
        on_failure.pop_all()
    return train, validation


def open_validation(
    recipe: Recipe,
    reader: ItemReader,
    max_records: int | None,
    on_fault: Callable[[str], None] | None = None,
    folder: Path | None = None,
) -> Dataset | None:
    """That of a run which has begun, and whose result the `reader` is for. Its `folder` is by default the output."""
    opened = partial(_validation, recipe, reader, max_records, on_fault, False)
    if not recipe.data.validation_split:
        files = data_files(recipe, "validation", reader.pipeline.run_settings.omits_options)
        return opened(files) if files else None
    if not (stored := stored_in_run(folder or typed_path(recipe.output))):
        raise UserError(f"the run's {SPLIT_HISTORY} is missing, so its held-out records are not known. Give --input.")
    with closing(Dataset(data_files(recipe, "train"), reader, True)) as whole:  # a bad one may be a training record
        is_held = hold_out(whole.keys(), np.zeros(len(whole), int), 0, SplitHistory.of(stored))
        if not is_held.any():
            raise UserError(f"{whole.files[0].path} no longer has the records that the run held out. Put them back.")
        return opened(whole.files, whole, np.flatnonzero(is_held).tolist())


def _require_media(recipe: Recipe, train: Dataset, validation: Dataset | None) -> None:
    """Without its media's column, a sheet would be learned from its question alone."""
    has_root = any(file.reading.media_root for file in train.files) and not train.scope.sample
    if has_root and not any(any(data.patches) or data.skipped for data in (train, validation) if data):
        raise UserError(
            f"{recipe.where('data.media_root')}: there is a media root, but no record has an image or a video. Name "
            "their column, as in data.columns: {image: id}, or remove that key."
        )


def _skips(recipe: Recipe, on_fault: Callable[[str], None] | None) -> bool:
    return recipe.data.on_error == "skip" or bool(on_fault)


def _transform(recipe: Recipe) -> Transform | None:
    if not (name := recipe.data.transform):
        return None
    with located(recipe.where("data.transform")):
        function, digest = load_named(name, "function")
        try:
            inspect.signature(function).bind({}, None)
        except (TypeError, ValueError):  # as a fault of each record, it could be skipped
            raise UserError(f"{name} must take two arguments, as in `def augment(record, rng)`.") from None
        return Transform(name, function, digest, recipe.train.seed)


def _validation(
    recipe: Recipe,
    reader: ItemReader,
    max_records: int | None,
    on_fault: Callable[[str], None] | None,
    defers_faults: bool,
    files: Sequence[DataFile],
    whole: Dataset | None = None,
    held_out: Sequence[int] = (),
) -> Dataset:
    """Its images are decoded now: damage found at the last evaluation would cost the whole run."""
    scope = Scope(max_records, decode=True, places=whole.places(held_out) if whole else None)
    data = Dataset(files, reader, _skips(recipe, on_fault), scope, on_fault, defers_faults=defers_faults)
    if whole and whole.facts.digests != data.facts.digests:  # the lines may now be those of training records
        data.close()
        raise UserError("the training files changed while they were read. Wait until they are written.")
    return data


def _divided(recipe: Recipe, whole: Dataset, earlier: SplitHistory) -> Dataset:
    """Its training split."""
    size, count, portions, keys = recipe.data.validation_split, len(whole), whole.portions(), whole.keys()
    assert size
    wanted = max(1, round(size * count)) if size < 1 else int(size)
    parts = np.repeat(np.arange(len(portions)), [each.records for each in portions])
    is_held = hold_out(keys, parts, wanted, earlier)
    held_out, trained = np.flatnonzero(is_held).tolist(), np.flatnonzero(~is_held).tolist()
    has_trained = bool(earlier.were_trained(keys.values).any())
    if cause := _why_no_split(size, count, len(held_out), earlier if has_trained else None):
        whole.excuse(())  # a bad record is the likelier cause, and so comes first
        skipped = f" {len(whole.skipped):,} bad record(s) are skipped, such as {next(iter(whole.skipped), '')}"
        raise UserError(f"{recipe.where(_SPLIT)}: {cause}{skipped * bool(whole.skipped)}")

    reason = "the earlier run's split is kept" if has_trained else "those that share media or a question stay together"
    note = "" if len(held_out) == wanted else f" rather than {wanted:,}, since {reason}"
    logger.info("Holding out %s of %s records for validation%s.", f"{len(held_out):,}", f"{count:,}", note)
    if earlier.held_out is not None and len(
        moved := np.setdiff1d(keys.records[earlier.were_held_out(keys.values)], held_out)
    ):
        logger.warning(
            "%s record(s), the first at %s, have an image that was held out before, but are now trained on: a new "
            "record shows it together with one that was trained on.",
            *(f"{len(moved):,}", whole.record(int(moved[0])).where),
        )
    if (most := recipe.data.max_records) and most < len(trained):
        own = [np.flatnonzero(~is_held & (parts == number)).tolist() for number in range(len(portions))]
        reads = [(each.copy, portion.weight) for each, portion in zip(own, portions, strict=True)]
        trained = list(islice(in_sample_order(reads, most), most))
    return whole.training_split(trained, held_out)


def _why_no_split(size: float, count: int, held_out: int, earlier: SplitHistory | None) -> str | None:
    """`earlier` is given if some of the records may have been trained on."""
    cure = f"Add records, or give data.validation in place of {_SPLIT}."
    if size >= count or count == 1:
        return f"{_SPLIT} is {size:g}, which would leave none of the {count:,} record(s) to train on. {cure}"
    if held_out == count:
        return f"the earlier run held out all of these {count:,} records, so none is left to train on. {cure}"
    if held_out:
        return None
    if earlier and earlier.listed_below < 1:
        return (
            "no record can be held out: the model has left its run folder, so any of them may have been trained on. "
            f"Name it inside that folder, or give data.validation in place of {_SPLIT}."
        )
    if earlier:
        return f"no record can be held out: the earlier run has trained on their images or questions. {cure}"
    return (
        f"no record can be held out: the {count:,} records, or those of each source of a mixture, are all linked by "
        f"the images and videos that they share, or ask the same question without any. {cure}"
    )


def run_settings(recipe: Recipe, files: RunFiles, train: Dataset) -> RunSettings:
    """What the export remembers of them."""
    pipeline, sources = train.pipeline, source_settings([*files.parts, *files.held_out])
    return RunSettings(
        reasoning_parser=pipeline.run_settings.reasoning_parser,
        system=recipe.data.system,
        boxes=recipe.data.boxes,
        sources=sources,
        omits_options=files.omits_options and names_question(sources),
        max_image_tokens=recipe.media.max_image_tokens or pipeline.run_settings.max_image_tokens,
        bit_depth=pipeline.processor.settings.bit_depth,
        longest_answer=max(train.targets) if recipe.task_class.generates else 0,
        metrics=None if recipe.eval.metrics is None else [name for name in recipe.eval.metrics if ":" not in name],
        split=split_to_export(train),
    )
