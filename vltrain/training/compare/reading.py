"""What is compared: the rows of a run's or a checkpoint's evaluation, or of a file."""

import json
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from vltrain.checkpoint.runs.ranking import export_order, manifests_in
from vltrain.errors import UserError
from vltrain.platform.paths import cause_and_cure, typed_path
from vltrain.training.report.rows import Row, with_class_names


class _Turn(BaseModel, strict=True):
    role: str
    content: str


class _Scored(BaseModel, strict=True):
    answer: str
    score: float


class _Line(BaseModel, strict=True):
    """The keys that a comparison reads. One with a default may be left out, but not null unless it says so."""

    file: str
    line: int
    record: int = 0
    prompt: list[_Turn]
    media: list[str]
    media_digests: list[str] = []
    answer: str | None = None
    references: list[str] = []
    metrics: dict[str, float | None] = {}
    metric_weights: dict[str, float] = {}
    lower_is_better: list[str] = []
    reward: float | None = None
    loss: float | None = None
    tokens: float = 1
    chosen: _Scored = _Scored(answer="", score=0)
    rejected: _Scored = _Scored(answer="", score=0)
    logits: list[float] = []
    probs: list[float] | None = None
    labels: list[str] = []
    reference_labels: list[str] = []


_NEEDS = {"chosen": {"rejected"}, "probs": {"logits", "label", "labels"}, "reference_labels": {"labels"}}


@dataclass(frozen=True)
class Results:
    name: str  # as it was typed
    rows: list[Row]
    step: int | None = None  # none for a file
    why: str = ""  # that step
    logged: Row = field(default_factory=dict)  # its evaluation in metrics.jsonl, without eval/


def eval_command(model: str, output: str, records: str = " --input FILE") -> str:
    return f"vltrain eval {shlex.quote(model)}{records} --output {output}"


def read_results(name: str) -> Results:
    path = typed_path(name)
    try:
        if not path.exists():
            raise UserError(f"{name} doesn't exist. Name a run folder, a checkpoint, or a file of answers or scores.")
        return _of_run(name, path.resolve()) if path.is_dir() else Results(name, _read_rows(path))
    except OSError as error:
        raise UserError(f"{error.filename or name} can't be read {cause_and_cure(error)}.") from None


def _of_run(name: str, path: Path) -> Results:
    def cure(has_validation: bool = False) -> str:
        command = eval_command(name, shlex.quote(f"{path.name}.jsonl"), "" if has_validation else " --input FILE")
        return f"Compare the file that this writes: {command}"

    is_checkpoint = (path / "checkpoint.json").is_file()
    run = path.parent.parent if is_checkpoint else path.parent if _is_result(path) else path
    if not (run / "run.json").is_file():
        raise UserError(f"{name} is neither a run folder nor in one, so it has no evaluation. {cure()}")
    objects = map(_parsed, (run / "metrics.jsonl").read_bytes().splitlines())  # run.folder's reader imports torch
    logged = {each["step"]: each for each in objects if isinstance(each, dict) and "eval/loss" in each}
    if is_checkpoint:
        step, why = _read_object(path / "checkpoint.json").get("progress", {}).get("step"), ""
    else:
        step, why = _read_object(run / "run.json").get("exported_step"), "which it exported"
        if step is None and path == run:
            step, why = _best_so_far(run / "checkpoints"), "its best so far"
        if step not in logged and path == run:
            why = "its last evaluation" + (f"; the exported step {step} was not evaluated" if step else "")
            step = max(logged, default=None)
    if step not in logged:
        raise UserError(f"{name} was not evaluated{f' at step {step}' if step else ''}. {cure(bool(logged))}")
    if not (file := run / "generations" / f"step-{step}.jsonl").is_file():
        raise UserError(f"{name} has no generations/{file.name}, and so no results by record. {cure(True)}")
    metrics = {key.removeprefix("eval/"): value for key, value in logged[step].items() if key.startswith("eval/")}
    return Results(name, _read_rows(file), step, why, metrics)


def _best_so_far(folder: Path) -> int | None:
    """The step that serving or exporting an unfinished run would take, if that goes by eval.best."""
    if not (manifests := manifests_in(folder)):
        return None
    with suppress(UserError):  # none has a value
        paths, metric = export_order(folder, next(iter(manifests.values()))["origin"]["recipe"])
        return int(manifests[paths[0]]["progress"]["step"]) if metric else None
    return None


def _is_result(path: Path) -> bool:
    return path.name in ("export", "adapter") and not (path / "run.json").is_file()


def _read_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := _parsed(path.read_bytes()), dict):
        raise UserError(f"{path} is cut off or garbled. Name a file in the run's generations/ instead.")
    return content


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None


def _is_row(row: Any) -> bool:
    try:
        _Line.model_validate(row)
    except ValidationError:
        return False
    return all(others <= row.keys() for key, others in _NEEDS.items() if key in row)


def _read_rows(path: Path) -> list[Row]:
    rows = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if _is_row(row := _parsed(line)):
                rows.append(row)
            elif row is None and rows and not line.endswith(b"\n") and line.strip():
                raise UserError(
                    f"{path}:{number} is cut off. Finish the command that was writing it, or delete that line."
                )
            elif line.strip():
                raise UserError(
                    f"{path}:{number} is not a line of answers or scores. Name a run folder, or the --output of "
                    "vltrain eval, generate or score."
                )
    if not rows:
        raise UserError(f"{path} is empty. Name a run folder, or the --output of vltrain eval, generate or score.")
    return with_class_names(rows)
