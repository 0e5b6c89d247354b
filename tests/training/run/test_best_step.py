"""`eval.best`: the best step is the one exported, among scores that can be compared."""

import logging

import pytest

from tests.support.runs import column, recipe_for, run, train_before
from tests.support.samples import chat, write_records

# The held-out answer begins like the trained one and then differs, so its loss falls and then rises.
TRAINED, HELD_OUT = [chat(["Say it."], "xxxxxx")], [chat(["Say it."], "xxyz"), chat(["Say it."], "unheard of")]


@pytest.fixture
def recipe(tiny, tmp_path):
    data, held_out = write_records(tmp_path / "train.jsonl", TRAINED), write_records(tmp_path / "held.jsonl", HELD_OUT)

    def recipe(output="run", steps=8, evaluation=(), **sections):
        train = {"steps": steps, "lr": 0.01, "adam_eps": 1e-8, "keep_last": 1}
        evaluation = {"every": 1, "best": "loss", "metrics": [], **dict(evaluation)}
        sections |= {"data": {"validation": held_out}, "tune": {"language": "full"}}
        return recipe_for(tiny("llama"), data, tmp_path / output, train=train, eval=evaluation, **sections)

    return recipe


def weights(finished):
    return (finished.export / "model.safetensors").read_bytes()


def test_the_best_step_is_exported_and_named_unless_the_last_is_asked_for(recipe, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vltrain"), "propagate", True)
    with caplog.at_level(logging.INFO, "vltrain"):
        finished = run(recipe())
    losses = column(finished, "eval/loss")
    best = losses.index(min(losses)) + 1
    assert best < 8
    assert weights(finished) == weights(run(recipe("short", best, {"best": None})))
    assert f"step {best}, the best by loss" in caplog.text
    assert weights(run(recipe(export={"checkpoint": "last"}))) == weights(run(recipe("long", 8, {"best": None})))


def test_a_score_on_other_records_is_not_compared(recipe, tmp_path):
    write_records(tmp_path / "held.jsonl", [*TRAINED, *HELD_OUT[1:] * 5, *TRAINED][::-1])
    train_before(5, recipe(evaluation={"max_records": 1}))
    finished = run(recipe(evaluation={"max_records": 7}))
    losses = column(finished, "eval/loss")
    assert min(losses[:4]) < min(losses[4:])
    best = losses.index(min(losses[4:])) + 1
    assert (finished.folder / "checkpoints/best").resolve().name == f"step-{best}"
    assert weights(finished) == weights(run(recipe("short", best, {"best": None})))
