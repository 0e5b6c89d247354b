"""`vltrain init`: a recipe that suits a model and the first records of a dataset."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import islice
from statistics import median
from typing import Any

from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.formats.sources import find_files
from vltrain.data.index import Scope
from vltrain.data.items import ItemReader, TaskName
from vltrain.data.records.reading import Reading
from vltrain.errors import UserError
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import FrameSampling, MediaSettings
from vltrain.inputs.run_settings import RunSettings
from vltrain.inputs.tokenizer import has_tokenizer
from vltrain.platform.paths import typed_path
from vltrain.training.evaluation.answer_metrics import json_field_accuracy
from vltrain.training.recipe.schema import DEFAULT_RATES

_LOOKED_AT, _IMAGE_TOKENS, _WORDS_OF_A_SHORT_ANSWER = 500, 256, 12


def starter_recipe(
    model: str, data: str, validation: str | None, task: TaskName | None, reading: Reading, name: str
) -> str:
    """An export keeps the settings that it was trained with, unless `task` or `reading` gives others."""
    folder = ModelFolder(model)
    run, head = RunSettings.of(folder), folder.config.decoder.score
    files = find_files(data, "train", reading, run=run)
    validation, (suggested, answers) = validation or _held_out(data, files), _look_at(files)
    if validation:
        find_files(validation, "validation")
    task = task or (suggested if not head else "reward" if head.problem == "reward" else "classify")
    image_tokens = run.max_image_tokens if folder.settings else _IMAGE_TOKENS if folder.config.tower else None
    pipeline = Pipeline(folder, MediaSettings(image_tokens)) if has_tokenizer(folder) else None
    length = _room(pipeline, files, task) if pipeline else 2048
    video = pipeline.processor.sampling if pipeline and folder.settings else FrameSampling()
    media = [
        image_tokens and f"  max_image_tokens: {image_tokens}  # more reads finer print, and costs time",
        video != FrameSampling() and f"  video: {_yaml(video._asdict())}",
    ]
    chosen = {*reading.columns, *(pair for source in run.sources for pair in source.columns.items())}
    reading = files[0].reading
    columns = {ours: theirs for ours, theirs in reading.columns if (ours, theirs) in chosen}  # not dataset_info.json's
    lines = [
        f"model: {_yaml(model)}",
        f"task: {task}  # sft, reward, classify or dpo",
        f"output: {_yaml(f'runs/{name}')}",
        "data:",
        f"  train: {_yaml(data)}",
        f"  validation: {_yaml(validation)}" if validation else "  # validation: a file of held-out records",
        columns and f"  columns: {_yaml(columns)}",
        reading.question and f"  question: {_yaml(reading.question)}",
        reading.system and f"  system: {_yaml(reading.system)}",
        reading.boxes and f"  boxes: {reading.boxes}",
        f"  max_length: {length}  # tokens per record",
        *(["media:", *media] if any(media) else []),
        task == "classify" and head and head.problem != "reward" and f"classify:\n  problem: {head.problem}",
        "tune:\n  language: lora  # frozen, lora or full",
        f"train:\n  epochs: 1\n  batch_size: 8\n  lr: {DEFAULT_RATES[task]['lora']:.1e}",
        validation and "eval:\n  every: 50\n  at_start: true",
        validation and task == "sft" and f"  metrics: [{_metrics(answers)}]",
    ]
    return "".join(f"{line}\n" for line in lines if line)


def _yaml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _held_out(data: str, files: Sequence[DataFile]) -> str | None:
    """Another split of the same, or a file that is named like the training file."""
    start, found, end = data.rpartition("train")
    for name in [data, *(start + word + end for word in ("validation", "valid", "val", "dev") if found)]:
        with suppress(UserError):
            if name == data or typed_path(name).exists():
                paths = {file.path for file in find_files(name, "validation")}
                if paths.isdisjoint(file.path for file in files):
                    return name
    return None


def _look_at(files: Sequence[DataFile]) -> tuple[TaskName, list[str]]:
    """The task that most records suggest, and their answers."""
    tasks: list[TaskName] = []
    answers, fault = [], "it has no records."
    for record in islice((record for file in files for record in file.records()), _LOOKED_AT):
        try:
            last = record.conversation()[-1]
            answers += [last.text] * (last.role == "assistant")
            is_labelled = last.role != "assistant" and "label" in record.fields
            paired: TaskName = "reward" if record.margin() else "dpo"
            tasks.append(paired if record.is_pair else "classify" if is_labelled else "sft")
        except UserError as error:
            fault = f"{record.where}: {error}"
    if not tasks:
        raise UserError(f"nothing in {files[0].path} can be read: {fault}")
    return max(dict.fromkeys(tasks), key=tasks.count), answers


def _room(pipeline: Pipeline, files: Sequence[DataFile], task: TaskName) -> int:
    """For a record, with some to spare for those that weren't looked at."""
    positions = pipeline.folder.config.decoder.max_length
    with closing(Dataset(files, ItemReader(task, pipeline, positions, False), True, Scope(first=_LOOKED_AT))) as data:
        return min(max(1 << (max(data.lengths) * 3 // 2).bit_length(), 2048), positions)


def _metrics(answers: Sequence[str]) -> str:
    if (
        sum(
            answer.lstrip().startswith(("{", "[", "```")) and bool(json_field_accuracy(answer, answer))
            for answer in answers
        )
        > len(answers) / 2
    ):
        return "exact_match, json_field_accuracy"
    is_long = answers and median(len(answer.split()) for answer in answers) > _WORDS_OF_A_SHORT_ANSWER
    return "rouge_l" if is_long else "exact_match, anls"
