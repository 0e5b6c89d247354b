"""The recipe that a model is measured by: that of its run, as far as the caller says nothing."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.checkpoint.runs.stored import StoredRun
from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.index import Facts
from vltrain.data.items import ItemReader
from vltrain.inputs.run_settings import RunSettings
from vltrain.platform.paths import typed_path
from vltrain.training.evaluation.coverage import JUDGE_METRIC
from vltrain.training.recipe.file import Origins
from vltrain.training.recipe.schema import Recipe
from vltrain.training.user_code import has_been_loaded

logger = logging.getLogger(__name__)

_MEASURED_BY = ("metrics", "split_by", "max_records", "max_new_tokens", "json_schema", "reward_model")


def recipe_for(opened: OpenedModel, task: str, given: Mapping[str, Any]) -> Recipe:
    """`given` has keys of `eval`. None leaves one as the run had it, and an empty text turns it off."""
    values: dict[str, Any] = {"model": opened.name, "task": task, "output": ".", "data": {"train": "."}, "eval": {}}
    origins = Origins("the command")
    if run := opened.run:
        origins.file = f"the recipe of {run.folder}"
        values["data"] = _data_of(run)
        values["train"] = {key: run.recipe["train"][key] for key in ("seed", "micro_batch_tokens")}
    if run and run.recipe["task"] == task:
        values |= {task: _task_settings(run, task)} if task in run.recipe else {}
        values["eval"] = _eval_of(run, given)
        origins.places |= {f"eval.{key}": f"{origins.file} ({_flag(key)} overrides it)" for key in values["eval"]}
        # A task then takes its reference from `start`, which is right for an export and a starting adapter too.
        values["tune"] = {"language": "full"}
    elif not run:
        values["eval"]["metrics"] = RunSettings.of(opened.folder).metrics
    for key, value in given.items():
        if value is not None:
            values["eval"][key], origins.places[f"eval.{key}"] = None if value == "" else value, _flag(key)
    return Recipe.from_values(values, origins)


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _data_of(run: StoredRun) -> dict[str, Any]:
    def placed(part: dict[str, Any]) -> dict[str, Any]:
        return part | {key: run.place(part[key]) for key in ("path", "media_root") if part.get(key)}

    sources = {key: list(map(placed, run.sources(key))) or None for key in ("train", "validation")}
    return placed(run.recipe["data"]) | sources | {"transform": None}


def _task_settings(run: StoredRun, task: str) -> dict[str, Any]:
    own: dict[str, Any] = dict(run.recipe[task])
    if own.get("class_weights") == "balanced" and not run.facts.get("label_sum"):
        logger.warning("%s doesn't say how many records each class had, so the loss has no class weights.", run.folder)
        del own["class_weights"]
    return own


def _eval_of(run: StoredRun, given: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in run.recipe["eval"].items() if key in _MEASURED_BY}
    own |= {key: run.place(own[key]) for key in ("json_schema", "reward_model") if own.get(key)}
    if given["metrics"] is not None:
        return own if JUDGE_METRIC in given["metrics"] else own | {"reward_model": None}
    if own.get("metrics"):
        wanted = [name for name in own["metrics"] if name != JUDGE_METRIC or given["reward_model"] != ""]
        own["metrics"] = _trusted(run, wanted)
    return own


def _trusted(run: StoredRun, metrics: list[str]) -> list[str]:
    """A custom metric is code, and a downloaded run could name any."""
    placed = {name: _placed_function(run, name) if ":" in name else name for name in metrics}
    if run.was_trained_here:
        return list(placed.values())
    known = {
        name: next((each for each in (path, name) if ":" not in each or has_been_loaded(each, "metric")), None)
        for name, path in placed.items()
    }
    if unknown := [name for name in metrics if not known[name]]:
        logger.warning(
            "Leaving out %s: the run was not trained in this folder, and you have not used that code before. If you "
            "trust it, give --metrics %s once.",
            *(", ".join(unknown), shlex.quote(",".join(known[name] or placed[name] for name in metrics))),
        )
    return list(filter(None, known.values()))


def _placed_function(run: StoredRun, spelling: str) -> str:
    """Never a file of the same name in today's working directory, if the run's own is known."""
    home, _, name = spelling.rpartition(":")
    file = home if home.endswith(".py") else f"{home.replace('.', '/')}.py"
    if (placed := run.place(file)) != file:
        return f"{placed}:{name}"
    return f"{run.facts.get('directory', '') / typed_path(file)}:{name}" if file == home else spelling


def were_read_as(key: str, files: Sequence[DataFile], run: StoredRun | None) -> bool:
    """Whether these have the content of the run's `data.train` or `data.validation`."""
    digests = list(run.facts.get("sources", {}).get(key, {}).values()) if run else []
    return len(digests) == len(files) and digests == [file.digest() for file in files]


@dataclass(frozen=True)
class _TrainingRecords:
    reader: ItemReader
    facts: Facts
    count: int

    def __len__(self) -> int:
        return self.count


def training_records(run: StoredRun | None, reader: ItemReader) -> Dataset:
    """What a task asks of them, without their files."""
    facts = run.facts if run else {}
    summary = _TrainingRecords(reader, Facts(counts=[], label_sum=facts.get("label_sum", [])), facts.get("records", 0))
    return cast(Dataset, summary)
