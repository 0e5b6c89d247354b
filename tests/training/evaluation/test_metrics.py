"""The metrics of answers, in a run and in `vltrain eval`."""

import json

import pytest

from tests.support.data import said
from tests.support.runs import column, recipe_for, refusal, run
from tests.support.samples import noise, read_rows, write_records
from vltrain.cli.evaluate import evaluate
from vltrain.training.evaluation.answer_metrics import ANSWER_METRICS, AnswerMetric


@pytest.mark.parametrize(
    ("name", "answer", "reference", "score"),
    [
        ("exact_match", "Tin", "tin", 0),
        ("anls", "Kitten ", "sitting", 1 - 3 / 7),
        ("anls", "ab", "ac", 0),
        ("anls", "", "", 1),
        ("relaxed_accuracy", "1.05", "1", 1),
        ("relaxed_accuracy", "1.06", "1", 0),
        ("relaxed_accuracy", "$1,250.", "1200", 1),
        ("relaxed_accuracy", "50%", "0.5", 1),
        ("relaxed_accuracy", "0.01", "0", 0),
        ("relaxed_accuracy", "Yes", "yes", 1),
        (
            "json_field_accuracy",
            '```json\n{"b": [1.0, 3], "a": "x", "c": 1}\n```',
            '{"a": "x", "b": [1, 2], "c": true}',
            0.5,
        ),
        ("json_field_accuracy", '{"a": ', '{"a": null}', 0),
        ("json_field_accuracy", "{}", "plain words", None),
        ("rouge_l", "The cat sat.", "the cat was here", 2 * (2 / 3) * (2 / 4) / (2 / 3 + 2 / 4)),
        ("rouge_l", "今天下雨", "今天晴", 2 * (2 / 4) * (2 / 3) / (2 / 4 + 2 / 3)),
    ],
)
def test_by_hand(name, answer, reference, score):
    assert ANSWER_METRICS[name](answer, reference) == pytest.approx(score)


def test_the_best_reference_counts():
    assert AnswerMetric("anls")("tin", ["can", "tins"], {}, "") == 0.75


OWN = """
def weighed(answer, reference, record):
    return record["worth"] + len(reference)

def broken(answer, reference):
    return 1 / 0

def lazy(answer):
    return 0
"""


@pytest.fixture
def data(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    fields = [("total", 1, "tin"), ("date", 2, "a"), ("total", 5, "paper")]
    records = [
        said("What?", answer, image=noise(30, 30, worth), Field=field, worth=worth, label=field)
        for field, worth, answer in fields
    ]
    return write_records(tmp_path / "x.jsonl", records)


@pytest.mark.parametrize(("task", "ranks"), [("sft", 2), ("classify", 1)])
def test_a_run_and_the_command_agree(tiny, data, tmp_path, capsys, task, ranks):
    metrics = [*ANSWER_METRICS, f"{tmp_path}/own.py:weighed", f"{tmp_path}/own.py:broken"] if task == "sft" else None
    settings = {"metrics": metrics, "split_by": "field", "max_new_tokens": 5}
    finished = run(
        recipe_for(tiny("idefics3"), data, tmp_path / "run", task=task, data={"validation": data}, eval=settings), ranks
    )
    last = finished.metrics[-1]
    if task == "sft":
        assert [last[f"eval/weighed{part}"] for part in ("", "/total", "/date")] == pytest.approx([17 / 3, 7, 3])
        assert column(finished, "eval/broken") == column(finished, "eval/json_field_accuracy") == [None]
    else:
        assert last["eval/accuracy"] == pytest.approx(
            (2 * last["eval/accuracy/total"] + last["eval/accuracy/date"]) / 3
        )
    capsys.readouterr()
    evaluate(str(finished.export), str(data), metrics, "field", tmp_path / "rows.jsonl", max_new_tokens=5)
    printed = json.loads(capsys.readouterr().out)
    assert printed.pop("eval/loss") == pytest.approx(last.pop("eval/loss"), rel=1e-4)
    assert {**printed, "step": 2} == {**last, "records": 3} and last["eval/records"] == 3
    ours, theirs = read_rows(tmp_path / "rows.jsonl"), read_rows(finished.folder / "generations/step-2.jsonl")
    assert [(row["answer"], row.get("label")) for row in ours] == [(row["answer"], row.get("label")) for row in theirs]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["{}/own.py:weighd"]}, "Did you mean 'weighed'"),
        ({"metrics": ["{}/own.py:lazy"]}, "must take (answer, reference)"),
        ({"metrics": ["{}/gone.py:f"]}, "can't be loaded"),
        ({"split_by": "feld"}, "Did you mean 'Field'"),
    ],
)
def test_a_slip_shows_before_training(tiny, data, tmp_path, settings, message):
    settings = {**settings, "metrics": [each.format(tmp_path) for each in settings.get("metrics", [])]}
    assert message in refusal(
        recipe_for(tiny("idefics3"), data, tmp_path / "run", data={"validation": data}, eval=settings)
    )
    assert not (tmp_path / "run").exists()
