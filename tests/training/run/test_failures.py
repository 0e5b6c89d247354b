"""An evaluation, a log or a last update that fails costs no finished step, and says so."""

import json
import stat
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.ranks import run_ranks
from tests.support.runs import column, recipe_for, refusal, run
from tests.support.samples import chat, write_records
from vltrain import Run, train
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.trainer import Trainer

RECORDS = [chat([f"Say the secret {number}."], "x" * number + "!") for number in range(4)]


@pytest.fixture
def recipe(tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", RECORDS)

    def recipe(output="run", train=(), **sections):
        settings = {"steps": 4, "batch_size": 2, **dict(train)}
        sections = {"data": {"validation": data}, "eval": {"every": 2, "metrics": []}, **sections}
        return recipe_for(tiny("llama"), data, tmp_path / output, train=settings, **sections)

    return recipe


def kept(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def strict_rows(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.mark.full_except("2")
@pytest.mark.parametrize("every", [2, 50])
def test_a_failed_evaluation_loses_no_step_and_is_made_up(recipe, tmp_path, every):
    settings = {"eval": {"every": every, "metrics": []}}
    with patch.object(Evaluator, "__call__", side_effect=MemoryError), pytest.raises(MemoryError):
        run(recipe(**settings))
    assert (tmp_path / f"run/checkpoints/step-{min(every, 4)}").is_dir()
    first_steps = Run(tmp_path / "run").metrics
    finished, unbroken = run(recipe(**settings)), run(recipe("unbroken", **settings))
    assert finished.metrics[: len(first_steps)] == first_steps
    assert all(column(finished, key) == column(unbroken, key) for key in ("step", "loss", "eval/loss"))
    assert kept(finished.folder) == kept(unbroken.folder) == ["step-4"]


def train_with_full_logs(recipe):
    """The terminal's log is full throughout, and metrics.jsonl during steps 2 and 3."""
    sys.stderr = sys.stdout = Path("/dev/full").open("w")  # noqa: SIM115
    real, metrics, aside = Trainer._step, Path(recipe.output, "metrics.jsonl"), Path(recipe.output, "aside")

    def step(self, current):
        if current.number == 2:
            metrics.rename(aside)
            metrics.symlink_to("/dev/full")
        if current.number == 4:
            aside.replace(metrics)
        return real(self, current)

    with patch.object(Trainer, "_step", step):
        return train(recipe)


def test_a_full_log_does_not_stop_training(recipe):
    (finished,) = run_ranks(1, train_with_full_logs, recipe())
    assert column(finished, "step") == [1, 2, 2, 3, 4, 4] and (finished.export / "server.py").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_last_update_that_ruins_the_model_is_named_and_not_saved(recipe, tmp_path, dtype):
    real = Trainer._step

    def step(self, current):
        self.recipe.train.lr = 1e30 if current.number == 4 else 0.01
        return real(self, current)

    with patch.object(Trainer, "_step", step):
        message = refusal(recipe(train={"dtype": dtype, "save_every": 1, "keep_last": 1}))
    assert "diverged" in message and "step 4" in message and "export" not in message.replace(str(tmp_path), "")
    assert kept(tmp_path / "run") == ["step-3"] and strict_rows(tmp_path / "run/metrics.jsonl")


def test_a_result_that_is_not_finite_is_null(recipe):
    real = Evaluator.__call__

    def evaluate(*arguments):
        (evaluation := real(*arguments)).metrics["loss"] = float("nan")
        return evaluation

    with patch.object(Evaluator, "__call__", evaluate):
        finished = run(recipe())
    assert strict_rows(finished.folder / "metrics.jsonl")[-1]["eval/loss"] is None


@pytest.mark.parametrize("is_shared", [False, True])
def test_no_other_user_can_read_a_run_s_records(recipe, tmp_path, is_shared):
    """A folder that holds other things keeps its permissions, and the run's own files are private."""
    (folder := tmp_path / "run").mkdir()
    folder.chmod(0o755)
    if is_shared:
        (folder / "notes.txt").touch()
    run(recipe(eval={"max_new_tokens": 2}, log={"report": True}))

    def is_open(path):
        ways = [path, *(parent for parent in path.parents if parent.is_relative_to(folder))]
        return all(each.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for each in ways)

    holders = [path for path in folder.rglob("*") if path.is_file() and b"the secret" in path.read_bytes()]
    assert {path.name for path in holders} >= {"checkpoint.json", "report.html", "step-4.jsonl"}
    assert not list(filter(is_open, holders)) and is_open(folder) == is_shared
