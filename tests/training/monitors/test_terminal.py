"""What the progress bar says around an evaluation that comes before the first step."""

from unittest.mock import patch

import pytest

from tests.support.runs import CrashError, recipe_for, run
from tests.support.samples import chat, write_records
from vltrain.training.callbacks import Ending
from vltrain.training.evaluation.evaluator import Evaluation, Evaluator
from vltrain.training.monitors.terminal import ProgressDisplay
from vltrain.training.run.checkpoints import Progress


def test_the_bar_says_that_the_starting_model_is_being_evaluated(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    data = write_records(tmp_path / "x.jsonl", [chat(["Hello?"], "yes")])
    recipe = recipe_for(tiny("idefics3"), data, tmp_path / "run", data={"validation": data}, eval={"at_start": True})
    with patch.object(Evaluator, "__call__", side_effect=CrashError), pytest.raises(CrashError):
        run(recipe)
    assert "evaluating" in capsys.readouterr().err


def test_the_time_left_leaves_that_evaluation_out(capsys):
    with patch("rich.console.monotonic", return_value=1000.0) as clock:
        display = ProgressDisplay(progress := Progress(awaits_evaluation=True), steps=11)
        clock.return_value += 600
        display.on_evaluation(0, Evaluation({"loss": 1.0}, []))
        clock.return_value += 2
        display.on_step({"step": 1, "loss": 1.0, "tokens_per_s": 1.0, "memory_gb": 1.0}, progress)
        display.on_end(Ending(1))
    assert "0:00:20 left" in capsys.readouterr().err
