"""`vltrain init`: a recipe that suits a model and the first records of a dataset."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.checkpoint.runs.trained import TrainedFolder
from vltrain.data.dataset import Dataset
from vltrain.data.formats.choices import FORMS
from vltrain.data.formats.files import DataFile
from vltrain.data.formats.sources import find_files
from vltrain.data.index import Scope
from vltrain.data.items import ItemReader
from vltrain.data.records.fields import UNUSED
from vltrain.data.records.reading import Reading
from vltrain.data.records.record import Record
from vltrain.data.records.spec import RecordSpec
from vltrain.data.split import SplitHistory
from vltrain.engine.offline.records import run_settings_of
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation, media_contents, sources
from vltrain.inputs.coordinates import find_coordinates
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import FrameSampling, MediaSettings
from vltrain.inputs.run_settings import RunSettings
from vltrain.platform.paths import typed_path
from vltrain.training.evaluation.answer_metrics import is_answer_metric, json_field_accuracy
from vltrain.training.evaluation.metrics.choices import options_in
from vltrain.training.recipe.media_root import find_media_root
from vltrain.training.recipe.proposal import Proposal, propose
from vltrain.training.recipe.sections.tune import Tune
from vltrain.training.run.split_history import stored_in_run
from vltrain.training.tasks import TASKS, task_for_head, task_for_records, task_named

_LOOKED_AT, _IMAGE_TOKENS, _WORDS_OF_A_SHORT_ANSWER = 500, 256, 12
_HELD_OUT_SHARE, _MOST_HELD_OUT, _LEAST_TO_SPLIT = 0.1, 500, 4
_TRANSCRIBES = re.compile(r"transcri|\bocr\b|\bread\b|\btext\b", re.IGNORECASE)


class Starter(NamedTuple):
    recipe: str
    notes: list[str]  # what was chosen, for the user to look over


def starter_recipe(
    model: str, data: str, validation: str | None, task_name: str | None, given: Reading, name: str
) -> Starter:
    """A run's result keeps the settings that it was trained with, unless `task_name` or `given` has others."""
    opened = OpenedModel(model)
    folder, earlier = opened.folder, opened.run.recipe if opened.run else {}
    run, head, start = run_settings_of(folder, opened.run), folder.config.decoder.score, _start(opened)
    given = replace(given, encoding=given.encoding or earlier.get("data", {}).get("encoding"))
    task_name = task_name or (task_for_head(head) if head else None)
    files, proposal = _proposed_files(data, given, run, task_name)
    records, reading = _first_records(files), files[0].reading
    talks = _conversations(records, files[0])
    task = task_named(task_name := task_name or task_for_records(records))
    is_same_task = earlier.get("task") == task_name
    validation = validation or _held_out(data, files) or (_earlier_validation(opened, files) if is_same_task else None)
    held_out = validation and _validation_source(validation, proposal.added_to(given), run, reading.media_root)
    task_settings = task.settings_to_continue(head) if head and task.trains(head) else {}
    image_tokens = run.max_image_tokens if folder.settings else _IMAGE_TOKENS if folder.config.tower else None
    pipeline = Pipeline(folder, MediaSettings(image_tokens)) if folder.has_tokenizer else None
    length, is_all_trained = _measured(pipeline, files, task.records, opened) if pipeline else (2048, False)
    split = None if validation or is_all_trained else _split(files, talks)
    video = pipeline.processor.sampling if pipeline and folder.settings else FrameSampling()
    media = [
        image_tokens and f"  max_image_tokens: {image_tokens}  # more reads finer print, and costs time",
        video != FrameSampling() and f"  video: {_yaml(video._asdict())}",
    ]
    # Not those of a dataset_info.json, which is read anyway.
    named = {*dict(given.columns), *proposal.columns, *FORMS, *(key for each in run.sources for key in each.columns)}
    columns = {ours: theirs for ours, theirs in reading.columns if ours in named}
    kept = _kept_data_keys(opened) if is_same_task else {}
    metrics = (is_same_task and not proposal.columns and _earlier_metrics(opened)) or _metrics(talks)
    *other_tasks, last_task = TASKS
    lines = [
        *start,
        f"task: {task_name}  # {', '.join(other_tasks)} or {last_task}",
        f"output: {_yaml(_output(name, opened))}",
        "data:",
        f"  train: {_yaml(data)}",
        held_out and f"  validation: {_yaml(held_out)}",
        split and f"  validation_split: {split}  # or name a file of held-out records, as validation",
        not validation and not split and "  # validation: a file of held-out records",
        columns and f"  columns: {_yaml(columns)}",
        reading.media_root and f"  media_root: {_yaml(_from_here(reading.media_root, given.media_root))}",
        reading.question and f"  question: {_yaml(reading.question)}",
        reading.system and f"  system: {_yaml(reading.system)}",
        reading.boxes and f"  boxes: {reading.boxes}",
        reading.encoding and f"  encoding: {_yaml(reading.encoding)}",
        *(f"  {key}: {_yaml(value)}" for key, value in kept.items()),
        f"  max_length: {length}  # tokens per record",
        *(["media:", *media] if any(media) else []),
        task_settings and f"{task_name}:",
        *(f"  {key}: {value}" for key, value in task_settings.items()),
        *_tuning(opened),
        f"train:\n  epochs: 1\n  batch_size: 8\n  lr: {task.learning_rates.lora:.1e}",
        (validation or split) and "eval:\n  every: 50\n  at_start: true",
        (validation or split) and task.answer_metrics and f"  metrics: [{', '.join(metrics)}]",
    ]
    notes = _notes(proposal, talks[0], None if given.media_root else reading.media_root, split)
    if is_all_trained and not validation:
        notes.append("None is held out, since the earlier run has trained on all. Give new ones as data.validation.")
    notes += _unread_columns(records[0], proposal)
    return Starter("".join(f"{line}\n" for line in lines if line), notes)


def _yaml(value: Any) -> str:
    """JSON is YAML, but for the characters that YAML takes for line breaks or doesn't allow."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _from_here(path: str | Path, typed: str | None = None) -> str:
    """So that the recipe can move with its project."""
    return typed or str(Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path)


def _start(opened: OpenedModel) -> list[str]:
    """The keys that say which weights the run starts from."""
    if isinstance(base := opened.base, TrainedFolder):
        raise UserError(
            f"{opened.name} was tuned in full, and has no export to start from. Write one with vltrain export and name "
            "that, or set train.resume_from in a copy of its recipe."
        )
    if not opened.adapter_path:
        return [f"model: {_yaml(_from_here(base.path) if opened.is_run else opened.name)}"]
    name, revision = base.hub_revision or (_from_here(base.path), None)
    pinned = [f"revision: {_yaml(revision)}"] if revision else []
    return [f"model: {_yaml(name)}", *pinned, f"adapter: {_yaml(opened.name)}"]


def _tuning(opened: OpenedModel) -> list[str]:
    if not opened.adapter_path:
        return ["tune:", "  language: lora  # frozen, lora or full"]
    earlier, defaults = opened.run.recipe["tune"] if opened.run else {}, Tune().model_dump(exclude={"lora"})
    own = [f"  {key}: {earlier[key]}" for key, default in defaults.items() if earlier.get(key, default) != default]
    return ["tune:", *own] if own else []


def _output(name: str, opened: OpenedModel) -> str:
    """Never the folder of a run, if the new one goes on from a run."""
    names = (f"runs/{name}{f'-{number}' * (number > 1)}" for number in count(1))
    return next(each for each in names if not (opened.run and Path(each, "run.json").exists()))


def _placed(opened: OpenedModel, function: str) -> str:
    """A user's file.py:function of the earlier run's, as it is reached from here."""
    file, colon, name = function.rpartition(":")
    return f"{_from_here(opened.run.place(file))}:{name}" if colon and opened.run else function


def _kept_data_keys(opened: OpenedModel) -> dict[str, str]:
    """Those that an export doesn't remember."""
    data = opened.run.recipe["data"] if opened.run else {}
    kept = {"too_long": data["too_long"]} if data.get("too_long") == "truncate" else {}
    return kept | ({"transform": _placed(opened, data["transform"])} if data.get("transform") else {})


def _earlier_metrics(opened: OpenedModel) -> list[str]:
    """So that the two runs can be compared."""
    listed = filter(is_answer_metric, (opened.run and opened.run.recipe["eval"].get("metrics")) or ())
    return [_yaml(_placed(opened, each)) if ":" in each else each for each in listed]


def _earlier_validation(opened: OpenedModel, files: Sequence[DataFile]) -> str | None:
    if not opened.run or not isinstance(name := opened.run.recipe["data"].get("validation"), str):
        return None
    path = typed_path(opened.run.place(name))
    return _from_here(path) if path.is_file() and not any(path.samefile(file.path) for file in files) else None


def _proposed_files(
    data: str, given: Reading, run: RunSettings, task_name: str | None
) -> tuple[list[DataFile], Proposal]:
    """Read with the columns, the question and the media root that neither the user nor the run has given."""

    def found(proposal: Proposal) -> list[DataFile]:
        return find_files(data, "train", proposal.added_to(given), run=run)

    files, task = found(Proposal()), task_named(task_name) if task_name else None
    proposal = Proposal()
    if not task or task.records.has_turns:
        asks_nothing = any(each.question == "" for each in run.sources)
        proposal = propose(files[0], task.generates if task else None, asks_nothing)
    if proposal.columns or proposal.question:
        files = found(proposal)
    if proposal.left_out and UNUSED not in dict(files[0].reading.columns) and _read(_first_records(files))[1]:
        proposal.columns[UNUSED] = tuple(proposal.left_out)
        files = found(proposal)
    if root := None if given.media_root else find_media_root(files[0]):
        files = [replace(file, reading=replace(file.reading, media_root=root)) for file in files]
    return files, proposal


def _first_records(files: Sequence[DataFile]) -> list[Record]:
    return list(islice((record for file in files for record in file.records()), _LOOKED_AT))


def _held_out(data: str, files: Sequence[DataFile]) -> str | None:
    """Another split of the same, or a file that is named like the training file."""
    start, found, end = data.rpartition("train")
    for name in [data, *(start + word + end for word in ("validation", "valid", "val", "dev") if found)]:
        with suppress(UserError):
            if name == data or typed_path(name).exists():
                found_there = {(file.path, file.sheet) for file in find_files(name, "validation", files[0].reading)}
                if found_there.isdisjoint((file.path, file.sheet) for file in files):
                    return name
    return None


def _validation_source(name: str, given: Reading, run: RunSettings, root: str | None) -> str | dict[str, str]:
    """Its media may be in another folder than the training data's `root`."""
    file = find_files(name, "validation", given, run=run)[0]
    if given.media_root or file.path.is_dir():
        return name
    own = find_media_root(file) or file.reading.media_root
    if os.path.realpath(own or file.path.parent) == os.path.realpath(root or file.path.parent):
        return name
    return {"path": name, "media_root": _from_here(own or file.path.parent)}


def _split(files: Sequence[DataFile], talks: Sequence[Conversation]) -> float | None:
    """Records with one image, or without media one question, stay together, so it takes a few different ones."""
    asked = ([each.text for each in turns if each.role != "assistant"] or [turns[0].text] for turns in talks)
    groups = {tuple(media_contents(sources(turns)) or texts) for turns, texts in zip(talks, asked, strict=True)}
    if len(groups) < _LEAST_TO_SPLIT:
        return None
    many = round(_MOST_HELD_OUT / _HELD_OUT_SHARE)
    is_large = any(islice((record for file in files for record in file.records()), many, None))
    return _MOST_HELD_OUT if is_large else _HELD_OUT_SHARE


def _read(records: Sequence[Record]) -> tuple[list[Conversation], list[str]]:
    """Their conversations, and the faults of the others."""
    talks: list[Conversation] = []
    faults = []
    for record in records:
        try:
            talks.append(record.conversation())
        except UserError as error:
            faults.append(f"{record.where}: {error}")
    return talks, faults


def _conversations(records: Sequence[Record], file: DataFile) -> list[Conversation]:
    talks, faults = _read(records)
    if not talks:
        raise UserError(f"nothing in {file.path} can be read: {faults[0] if faults else 'it has no records.'}")
    return talks


def _measured(pipeline: Pipeline, files: Sequence[DataFile], spec: RecordSpec, opened: OpenedModel) -> tuple[int, bool]:
    """Room for a record, with some to spare, and whether the earlier run has left none that could be held out."""
    positions = pipeline.folder.config.decoder.max_length
    with closing(Dataset(files, ItemReader(spec, pipeline, positions, False), True, Scope(first=_LOOKED_AT))) as data:
        stored = opened.run and len(data) < _LOOKED_AT and stored_in_run(opened.run.folder)
        is_all_trained = bool(stored and SplitHistory.of(stored).were_trained(data.keys().values).all())
        return min(max(1 << (max(data.lengths) * 3 // 2).bit_length(), 2048), positions), is_all_trained


def _metrics(talks: Sequence[Conversation]) -> list[str]:
    answered = [turns for turns in talks if len(turns) > 1 and turns[-1].role == "assistant"]

    def mostly(test: Callable[[str, str], Any], has_media: bool = False) -> bool:
        own = (turns for turns in answered if not has_media or sources(turns))
        return sum(bool(test(turns[-2].text, turns[-1].text)) for turns in own) > len(answered) / 2

    if mostly(lambda question, answer: answer.strip("( ")[:1] in options_in(question) and not answer[1:2].islower()):
        return ["multiple_choice"]
    is_json = mostly(lambda _, answer: re.match(r"\s*([{\[]|```)", answer) and json_field_accuracy(answer, answer))
    if mostly(lambda _, answer: _has_box(answer), has_media=True):
        return ["valid_json", "box_iou"] if is_json else ["box_iou"]
    if is_json:
        return ["exact_match", "valid_json", "json_field_accuracy"]
    is_long = answered and median(len(turns[-1].text.split()) for turns in answered) > _WORDS_OF_A_SHORT_ANSWER
    rates = ["cer", "wer"] if mostly(lambda question, _: _TRANSCRIBES.search(question), has_media=True) else []
    return [*(["rouge_l"] if is_long else ["exact_match", "anls"]), *rates]


def _has_box(answer: str) -> bool:
    return "<bbox>" in answer or any(
        len(each.order) == 4 and each.form != "points" for each in find_coordinates(answer)
    )


def _unread_columns(record: Record, proposal: Proposal) -> list[str]:
    """Where a column is named like an answer, the user may still have meant others."""
    with suppress(UserError):
        known = {*record.fields.key_of.values(), *proposal.left_out}
        if record.fields.is_table and (names := [key for key in record.unused() if key not in known]):
            return [f"These columns are not read: {', '.join(names)}. To take them, edit data.columns."]
    return []


def _notes(proposal: Proposal, first: Conversation, root: str | None, split: float | None) -> list[str]:
    answer = proposal.columns.get("answer") or proposal.columns.get("label")
    left_out = ", ".join(f"{key} ({reason})" for key, reason in proposal.left_out.items())
    notes = [
        isinstance(answer, tuple) and f"The columns {', '.join(answer)} make one JSON answer.",
        isinstance(answer, str) and f"The column {answer} holds the answers.",
        answer and first[-1].role == "assistant" and f"The first is: {first[-1].text[:300]}",
        left_out and f"Left out: {left_out}. To take other columns, edit data.columns.",
        proposal.question and "The records have no question, so all are asked data.question.",
        root and f"The media are in {_from_here(root)}.",
        split
        and f"There is no validation file, so {f'{split:.0%} of the' if split < 1 else split} records are held out.",
    ]
    return [note for note in notes if isinstance(note, str) and note]
