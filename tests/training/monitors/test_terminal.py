"""What the progress bar says around an evaluation that comes before the first step."""

import logging
import os
import sys
import time
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest

from tests.support.commands import call_forked, write_recipe
from tests.support.runs import CrashError, recipe_for, run
from tests.support.samples import chat, write_records
from vltrain.platform import terminal
from vltrain.platform.terminal import activity
from vltrain.training.callbacks import Ending
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.monitors.terminal import ProgressDisplay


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
        display = ProgressDisplay(0, steps=11)
        clock.return_value += 600
        display.on_evaluation({"step": 0, "eval/loss": 1.0}, [])
        clock.return_value += 2
        update = {"step": 1, "loss": 1.0, "lr": 2e-4, "grad_norm": 0.5}
        display.on_step(update | {"epoch": 0.25, "tokens_per_s": 1.0, "memory_gb": 1.5})
        display.on_end(Ending(1))
    line = "step 1/11  loss 1.0000  lr 2.00e-04  grad norm 0.5  epoch 0.25  1 tokens/s  memory 1.5 GB  0:00:20 left"
    assert line in capsys.readouterr().err


def test_long_work_is_named_for_as_long_as_it_lasts(caplog):
    caplog.set_level("INFO", "vltrain")
    with activity("Quick"):
        pass
    with patch.multiple(terminal, _SECONDS_OF_SILENCE=0, _SECONDS_BETWEEN_LINES=0.01), activity("Loading"):
        while len(caplog.messages) < 2:
            time.sleep(0.01)
    assert all(message.startswith("Loading... (") for message in caplog.messages)


def test_a_long_log_is_not_filled_with_what_is_routine():
    def lines(work, seconds):
        """The times at which it is named."""
        now, named = [0], []

        def wait(_, duration):
            now[0] += duration
            return now[0] > seconds

        with (
            patch("threading.Event.wait", wait),
            patch("threading.Thread.start", lambda thread: thread.run()),
            patch("time.monotonic", lambda: now[0]),
            patch.object(terminal.logger, "info", lambda *words: named.append(words[-1])),
            work,
        ):
            return named

    display = ProgressDisplay(0, steps=2)
    assert lines(display.showing("Evaluating"), 200) == [2, 12, 24, 48, 96, 156]
    assert lines(display.showing("Evaluating"), 200) == [60, 120, 180]


def test_a_warning_is_printed_above_the_bar_and_stdout_stays_in_its_file(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    logger, (screen, device) = logging.getLogger("vltrain"), os.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(device, "w") as tty, redirect_stderr(tty):
        monkeypatch.setattr(logger, "handlers", [handler := logging.StreamHandler()])
        display = ProgressDisplay(0, steps=2)
        logger.warning("Skipped [3] records.")
        print("a callback's")
        display.on_end(Ending(0))
        print("the end", file=sys.stderr, flush=True)
        text = b""
        while b"the end" not in text:
            text += shown.read(4096)
    assert b"\x1b[2KSkipped [3] records.\r\nTraining" in text, "the bar is erased first, and drawn again below"
    assert handler.stream is tty and capsys.readouterr().out == "a callback's\n"


def test_a_run_says_when_it_saves_and_ends_by_naming_its_results(tiny, tmp_path):
    data = write_records(tmp_path / "x.jsonl", [chat(["Hello?"], "yes")])
    recipe = recipe_for(tiny("qwen2"), data, folder := tmp_path / "run", log={"report": True})
    status, output = call_forked("train", write_recipe(recipe, tmp_path / "recipe.yaml"))
    assert status == 0 and f"Saved the checkpoint {folder}/checkpoints/step-2." in output
    named = [f"Report: {folder}/report.html", f"Adapter: {folder}/adapter", f"Export: {folder}/export"]
    assert output.splitlines()[-4:-1] == named
