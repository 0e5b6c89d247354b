"""Patience, the time limit, and what callbacks hear and ask."""

import json
import re
import shutil
import time
from unittest.mock import patch

import pytest

from tests.support.ranks import run_ranks
from tests.support.runs import column, recipe_for, refusal, scoring, snapshot
from tests.support.samples import chat, write_records
from vltrain import Callback, Run, UserError, train

RECORDS = [chat([f"Which is {number}?"], "x" * number + "!") for number in range(6)]


@pytest.fixture
def recipe(tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", RECORDS)

    def recipe(output="run", train=(), **eval):
        sections = {"data": {"validation": data}, "eval": {"metrics": [], **eval}}
        settings = {"steps": 8, "batch_size": 2, **dict(train)}
        return recipe_for(tiny("qwen2"), data, tmp_path / output, train=settings, **sections)

    return recipe


def kept(run):
    return sorted(path.name for path in (run.folder / "checkpoints").iterdir())


def facts(run):
    return json.loads((run.folder / "run.json").read_text())


def trained_steps(run):
    return [row["step"] for row in run.metrics if "loss" in row]


def test_patience_stops_exports_the_best_and_can_be_raised(recipe):
    with scoring(3.0, 3.5, 2.0, 2.0, 2.5, 2.4):
        run = train(recipe(every=1, patience=2))
        assert trained_steps(run) == [1, 2, 3, 4, 5] and kept(run) == ["best", "step-1", "step-3", "step-5"]
        assert (facts(run)["finished"], facts(run)["exported_step"]) == (True, 3)
        before = snapshot(run.folder)
        assert train(recipe(every=1, patience=2)) == run and snapshot(run.folder) == before
        assert trained_steps(train(recipe(every=1, patience=3))) == [1, 2, 3, 4, 5, 6]  # the count was kept
    shutil.rmtree(run.folder / "checkpoints")
    assert "no checkpoint (it was stopped early by a patience of 3" in refusal(recipe(every=1, patience=4))


def test_an_export_that_is_worse_than_the_start_is_named_so(recipe, caplog):
    with scoring(1.0, 3.0, 2.0):
        run = train(recipe(every=1, patience=2, at_start=True))
    assert facts(run)["exported_step"] == 2 and "By loss, the export is worse than the model that" in caplog.text


@pytest.mark.full
def test_patience_stops_all_ranks_at_one_step(recipe):
    run = run_ranks(2, train, recipe(train={"lr": 0}, every=2, patience=1))[0]
    assert trained_steps(run) == [1, 2, 3, 4] and facts(run)["exported_step"] == 2


@pytest.mark.full_except("1")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_time_limit_saves_and_the_same_recipe_goes_on(recipe, ranks, caplog):
    limited = recipe(train={"max_hours": 1e-9, "steps": 2}, every=1)
    run = train(limited) if ranks == 1 else run_ranks(ranks, train, limited)[0]
    assert column(run, "step") == [1] and kept(run) == ["step-1"] and not run.is_finished
    assert facts(run)["stopped_by"] == "train.max_hours" and not run.export.exists()
    assert column(train(limited), "step") == [1, 1, 2, 2] and run.is_finished and "stopped_by" not in facts(run)
    assert "earlier step" not in caplog.text
    with patch("vltrain.training.api.time", monotonic=lambda: time.monotonic() - 2 * 3600):  # it began two hours ago
        whole = train(recipe("whole", {"steps": 2, "max_hours": 2.5}))
        assert column(run, "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)
        assert not train(limited, {"train.steps": 4, "train.max_hours": 1.9}).is_finished
    assert "is still that of an earlier step" in caplog.text


class Steering(Callback):
    def __init__(self, folder):
        self.folder, self.heard = folder, []

    def on_step(self, metrics):
        self.heard.append(f"step {metrics['step']}")
        if metrics["step"] == 1:
            self.request_save()
        if metrics["step"] == 5:
            self.request_stop()
        metrics.clear()

    def on_save(self, checkpoint):
        self.heard.append(checkpoint.name)

    def on_evaluation(self, metrics, records):
        self.heard.append(f"evaluation {metrics['step']} of {metrics['eval/records']}")
        if metrics["step"] == 2:
            self.request_save()
        metrics.clear()

    def on_end(self, ending):
        self.heard.append((ending.step, ending.stopped_by, ending.error, Run(self.folder).export.exists()))


def steered(recipe):
    (callback := Steering(recipe.output)).request_stop()  # as an earlier run has left it
    train(recipe, callbacks=[callback, second := Steering(recipe.output)])
    assert second.heard == callback.heard, "what one does to the metrics is its own affair"
    return callback.heard


@pytest.mark.full_except("1")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_callback_hears_everything_and_may_save_and_stop(recipe, ranks):
    recipe = recipe(every=2, train={"steps": 6})
    heard, *others = run_ranks(ranks, steered, recipe) if ranks > 1 else [steered(recipe)]
    assert heard == [
        *("step 1", "step-1", "step 2", "step-2", "evaluation 2 of 6", "step 3"),
        *("step 4", "step-4", "evaluation 4 of 6", "step 5", "step-5", "evaluation 5 of 6"),
        (5, "the callback Steering", None, True),
    ]
    run = Run(recipe.output)
    assert not any(others) and kept(run) == ["step-1", "step-2", "step-5"] and trained_steps(run) == [1, 2, 3, 4, 5]
    assert not run.is_finished and facts(run)["exported_step"] == 5
    assert trained_steps(train(recipe)) == [1, 2, 3, 4, 5, 6] and "stopped_by" not in facts(run)


def failure(recipe, overrides):
    with pytest.raises(UserError) as caught:
        train(recipe, overrides)
    return str(caught.value)


@pytest.mark.full_except("step-1")
@pytest.mark.parametrize(("event", "ranks"), [("step", 1), ("step", 2), ("save", 2), ("evaluation", 2)])
def test_a_callback_that_fails_costs_no_step(recipe, tmp_path, event, ranks):
    body = "1 / (told[0]['step'] - 2)" if event == "step" else "1 / 0"
    source = f"import vltrain\nclass Broken(vltrain.Callback):\n def on_{event}(self, *told): {body}\n"
    (tmp_path / "own.py").write_text(source)
    arguments = (recipe(every=50 if event == "step" else 2), {"callbacks": [f"{tmp_path}/own.py:Broken"]})
    for message in run_ranks(ranks, failure, *arguments) if ranks > 1 else [failure(*arguments)]:
        assert re.search(rf"Broken.on_{event} failed \(ZeroDivisionError.*resumes from .*step-2", message)
    assert kept(Run(recipe().output)) == ["step-2"]


class Awaiting(Callback):
    async def on_step(self, metrics):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (print, "subclass of vltrain.Callback"),
        (Awaiting, "without async"),
        (type("Old", (Callback,), {"on_step_end": print})(), "on_step_end would never be called"),
        (type("Short", (Callback,), {"on_end": lambda self: None})(), r"must take \(self, ending\)"),
    ],
)
def test_a_callback_that_would_not_work_is_refused_before_training(recipe, callback, message):
    with pytest.raises(UserError, match=message):
        train(recipe(), {"data.train": "not-read-yet.jsonl"}, callbacks=callback)
    assert not Run(recipe().output).folder.exists()
