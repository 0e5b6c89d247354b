"""From what a caller asks for to the trainer's evaluator, and its results."""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.checkpoint.loading import some_of
from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.index import Scope
from vltrain.data.items import ItemReader
from vltrain.data.records.labels import infer_labels
from vltrain.data.records.reading import Reading
from vltrain.engine.frontend.catalog import open_pipeline
from vltrain.engine.offline.records import files_for, run_settings_of
from vltrain.engine.offline.row_file import RowFile
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.rank import serving_dtype
from vltrain.errors import UserError
from vltrain.models.heads import ScoreConfig
from vltrain.models.media_encoder import FeatureCache
from vltrain.ops.kernels import choose_kernels, using
from vltrain.platform.device import DTYPES, claim_device, dtype_name, release_memory
from vltrain.platform.host import reuse_freed_memory
from vltrain.training.distributed.world import ONE_PROCESS
from vltrain.training.evaluation.coverage import coverage
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.evaluation.settings import check_metrics
from vltrain.training.evaluation.standalone.as_trained import recipe_for, training_records, were_read_as
from vltrain.training.evaluation.standalone.reference import Reference
from vltrain.training.recipe.schema import Recipe
from vltrain.training.recipe.sources import data_files
from vltrain.training.report.page import write_evaluation_report
from vltrain.training.starting.datasets import RunFiles, open_validation
from vltrain.training.tasks import DEFAULT_TASK, TASKS, make_task, task_for_head, task_for_records, task_named
from vltrain.training.tasks.base import Task

if TYPE_CHECKING:
    from vltrain.training.batching.starting_model import StartingModel

logger = logging.getLogger(__name__)

_LOOKED_AT = 20


@dataclass(frozen=True)
class Request:
    """What is None is as in the model's run."""

    source: str | None
    split: str | None
    reading: Reading
    settings: dict[str, Any]  # keys of a recipe's `eval`
    task: str | None
    output: Path | None
    report: Path | None


def evaluate_model(model: str, request: Request, options: EngineOptions) -> dict[str, Any]:
    """The result has the keys of metrics.jsonl."""
    for flag, path in (("--output", request.output), ("--report", request.report)):
        if path:
            _require_new(path, flag)
    if request.output and request.report and request.output.resolve() == request.report.resolve():
        raise UserError("--output and --report are one file. Give each its own.")
    opened, device = OpenedModel(model, options.base_model, options.revision), claim_device()
    options.check_quantisation(opened.folder, device)
    files = _files(opened, request)
    recipe = recipe_for(opened, _task(opened, request.task, files), request.settings)
    check_metrics(recipe, opened.folder)
    if request.settings["json_schema"] and not recipe.answer_metrics():
        raise UserError("--json-schema is for generated answers, and no metric here needs any. Name one as --metrics.")
    dtype = _dtype(opened, options, device)
    reuse_freed_memory()
    with ExitStack() as stack:
        stack.callback(release_memory)
        data = stack.enter_context(closing(_dataset(opened, request, recipe, files, options)))
        column = recipe.eval.split_by if request.settings["split_by"] is None else None
        if column and not any(data.record(index).column(column) for index in range(len(data))):
            logger.info("These records have no column '%s', so the metrics are not split by it.", column)
            recipe.eval.split_by = None
        file = stack.enter_context(RowFile(request.output)) if request.output else None
        evaluator = Evaluator(data, recipe, replace(ONE_PROCESS, device=device), FeatureCache())
        task = make_task(recipe, training_records(opened.run, data.reader))
        with using(choose_kernels(device, dtype, options.kernels)):
            task.start(cast("StartingModel", Reference(opened, evaluator, dtype)))
            evaluation = evaluator(opened.load(options.quantization, dtype, device), task)
        if data.skipped and recipe.data.on_error != "skip":
            _refuse(next(iter(data.skipped)))
        if data.skipped:
            logger.warning(
                "Left out %d bad record(s), as the run does: %s", len(data.skipped), some_of([*data.skipped])
            )
        if not math.isfinite(evaluation.metrics["loss"] or 0):
            raise UserError(
                f"the loss of {model} is not finite in {dtype_name(dtype)}. Check its weights, or give --dtype float32."
            )
        logger.info("Measured %s.", ", with ".join(coverage(evaluation.metrics)))
        if file:
            file.write(evaluation.rows, "Writing", len(evaluation.rows))
        if request.report:
            write_evaluation_report(request.report, model, evaluation, data)
            logger.info("The report is %s.", request.report)
    return {"records": len(data), **{f"eval/{name}": value for name, value in evaluation.metrics.items()}}


def _require_new(path: Path, flag: str) -> None:
    """Now, and not once the records have been measured."""
    nearest = next(filter(os.path.lexists, (path, *path.absolute().parents)))
    if nearest == path:
        raise UserError(f"{path} already exists. Name another {flag}.")
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"{path} can't be written, since {nearest} is no folder that you may write to. Name another.")


def _files(opened: OpenedModel, request: Request) -> list[DataFile]:
    """None for the run's own validation records."""
    if request.source is not None:
        return files_for(opened, request.source, request.reading, request.split)
    data = opened.run.recipe["data"] if opened.run else {}
    if not (data.get("validation") or data.get("validation_split")):
        cause = "has no validation records" if opened.run else "is no run, and lies in no run's folder"
        raise UserError(f"{opened.name} {cause}. Give the records to measure it on, as --input.")
    if request.split or request.reading != Reading():
        raise UserError(
            "a run's own validation records are read as its recipe says. Give --input, or drop those flags."
        )
    return []


def _task(opened: OpenedModel, asked: str | None, files: Sequence[DataFile]) -> str:
    head, trained = opened.folder.config.decoder.score, opened.run.recipe["task"] if opened.run else None
    if trained and not head and not asked and files and not _reads_any(task_named(trained), files):
        trained = None  # such as the questions of the run before, to see what DPO has done to their answers
    if (task := asked or trained or _likely_task(head, files)) not in TASKS:
        raise UserError(f"there is no task '{task}'. Choose from: {', '.join(TASKS)}.")
    if task != trained and (fault := _why_not(task_named(task), head)):
        raise UserError(f"{opened.name} can't be measured as {task}: {fault}. Leave out --task.")
    return task


def _reads_any(task: type[Task], files: Sequence[DataFile]) -> bool:
    for record in islice((record for file in files for record in file.records()), _LOOKED_AT):
        with suppress(UserError):
            if any(map(task.records.is_trained, task.records.sides(record, None).conversations[0])):
                return True
    return False


def _dtype(opened: OpenedModel, options: EngineOptions, device: torch.device) -> torch.dtype:
    """The run's on its own kind of device, even where that emulates it. An export has a dtype of its own."""
    run = opened.run if opened.is_run or opened.adapter_path else None
    if run and options.dtype == "auto" and run.facts.get("device") == device.type == "cpu":
        return DTYPES[run.dtype]
    return DTYPES[serving_dtype(run.dtype if run else opened.dtype, options.dtype, options.kernels, device).name]


def _dataset(
    opened: OpenedModel, request: Request, recipe: Recipe, files: list[DataFile], options: EngineOptions
) -> Dataset:
    run, sample = opened.run, request.settings["max_records"] and recipe.eval.max_records
    on_fault = (lambda _: None) if recipe.data.on_error == "skip" else _refuse
    # An export is measured on a whole file, as any other model is.
    is_as_in_training = not files or (
        bool(opened.is_run or opened.adapter_path) and were_read_as("data.validation", files, run)
    )
    limit = sample or (recipe.eval.max_records if is_as_in_training else None)
    if files:
        reader = _reader(opened, recipe, files, options)
        data = Dataset(files, reader, True, Scope(limit, decode=True), on_fault)
        if recipe.data.validation_split and were_read_as("data.train", files, run):
            logger.warning("The run trained on most of these records. Leave out --input for those that it held out.")
    else:
        own = RunFiles.of(recipe) if recipe.data.validation_split else None
        key, files = ("data.train", own.train) if own else ("data.validation", data_files(recipe, "validation"))
        if not were_read_as(key, files, run):
            logger.warning("The files of %s have changed since the run read them.", key)
        assert run
        held_out = open_validation(recipe, _reader(opened, recipe, files, options), limit, on_fault, run.folder)
        assert held_out
        data = held_out
    if not sample and limit and data.total > limit:
        logger.info("Taking the run's sample of %d records. For all, give --max-records %d.", limit, data.total)
    return data


def _reader(opened: OpenedModel, recipe: Recipe, files: Sequence[DataFile], options: EngineOptions) -> ItemReader:
    folder, kind, data = opened.folder, recipe.task_class, recipe.data
    if (head := folder.config.decoder.score) and not kind.head:  # its outputs are the records' labels
        spec = replace(kind.records, labels=infer_labels(files, head.problem, head.labels))
    else:
        spec = kind.records_for(recipe, files, head)
    pipeline = open_pipeline(folder, options)
    pipeline.run_settings = run_settings_of(folder, opened.run)
    # A run that would have stopped at a longer record has measured none, so its limit need not hold here.
    truncates, max_length = data.too_long == "truncate", folder.config.decoder.max_length
    if truncates or data.on_error == "skip":
        max_length = min(max_length, data.max_length)
    return ItemReader(spec, pipeline, max_length, truncates)


def _likely_task(head: ScoreConfig | None, files: Sequence[DataFile]) -> str:
    if head:
        return task_for_head(head)
    suggested = task_for_records(islice((record for file in files for record in file.records()), _LOOKED_AT))
    return DEFAULT_TASK if _why_not(task_named(suggested), head) else suggested


def _why_not(task: type[Task], head: ScoreConfig | None) -> str | None:
    if task.has_reference:
        return "that loss needs the model that the run started from, so name the run's folder"
    if head and not task.trains(head):
        return "its score head is of another task"
    if not head and task.records.is_scored:
        return "it has no score head"
    return None


def _refuse(fault: str) -> None:
    raise UserError(fault)
