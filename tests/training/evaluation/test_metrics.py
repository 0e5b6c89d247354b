"""The metrics of answers, in a run and in `vltrain eval`."""

import json
from unittest.mock import patch

import pytest

from tests.support.data import said
from tests.support.runs import column, recipe_for, refusal, run
from tests.support.samples import noise, read_rows, write_records
from tests.support.thinking import trying
from vltrain.cli.evaluate import evaluate
from vltrain.engine.frontend.outputs import Answer
from vltrain.training.evaluation.answer_metrics import ANSWER_METRICS, AnswerMetric, Context, score_answer
from vltrain.training.evaluation.answering import Answerer
from vltrain.training.evaluation.metrics.rows import aggregate, lower_is_better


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
        ("valid_json", '{"b": 1}', '{"a": 1}', 1),
        ("valid_json", '```json\n{"a": 1}\n```', '{"a": 1}', 1),
        ("valid_json", 'Here: {"a": 1}', '{"a": 1}', 0),
        ("valid_json", '{"a": 1}}', '{"a": 1}', 0),
        ("valid_json", '{"a": NaN}', '{"a": 1}', 0),
        ("valid_json", "9.40", '{"a": 1}', 0),
        ("valid_json", "Yes", "Yes", None),
        ("valid_json", "As in Smith [1].", "As in Smith [1].", None),
        ("valid_json", "{'a': 1}", "{'a': 1}", 0),
        ("cer", "Kitten", "sitting", 3 / 7),
        ("wer", "a b\nc d e", "a  c", 3 / 2),
        ("box_iou", "[0, 0, 10, 10]", "[5, 0, 15, 10]", 1 / 3),
        ("box_iou", "<|box_start|>(0,0),(10,10)<|box_end|>", "crack(5,0),(15,10)", 1 / 3),
        ("box_iou", "<box>0 0 10 10</box>", "crack5 0 15 10", 1 / 3),
        ("box_iou", "100 20 300 4505 60 70 80", "[[5, 60, 70, 80], [100, 20, 300, 450]]", 1),
        ("box_iou", "(0, 0, 10, 10)", '{"bbox": [[5, 0], [15, 10]]}', 1 / 3),
        ("box_iou", '{"x1": 0, "x2": 10, "y1": 0, "y2": 10}', '{"width": 10, "height": 10, "x": 5, "y": 0}', 1 / 3),
        ("box_iou", '[{"bbox_2d": [0, 0, 0.1, 0.1], "label": "a"}]', "0.05, 0, 0.15, 0.1", 1 / 3),
        ("box_iou", '{"x": 5, "w": 10, "h": 10, "y": 0}', "x1: 0, y1: 0, x2: 10, y2: 10", 1 / 3),
        ("box_iou", '{"xmin": "5", "a": 1, "ymin": "0", "xmax": "15", "ymax": "10", "width": 64}', "0 0 10 10", 1 / 3),
        ("box_iou", "x1=0, y1=0, x2=9, y2=9; x1=20, y1=20, x2=30, y2=30", "[20, 20, 30, 30]", 1 / 2),
        ("box_iou", "[0, 0, 9, 9]", '[{"x": 0, "y": 0}, {"x": 9, "y": 9}]', None),
        ("box_iou", "[0, 0, 9, 9] [0, 0, 9, 9]", "[0, 0, 9, 9]", 1 / 2),
        ("box_iou", "[0, 0, 9, 9]", "(0,0),(9,9)(20,20),(30,30)", 1 / 2),
        # Taking the best pair first would leave 9/11 and 4/16.
        ("box_iou", "[4, 0, 14, 1] [7, 0, 17, 1]", "[5, 0, 15, 1] [1, 0, 11, 1]", (7 / 13 + 8 / 12) / 2),
        ("box_iou", "[10, 10, 0, 0]", "[0, 0, 10, 10]", 0),
        ("box_iou", "None", "[0, 0, 10, 10]", 0),
        ("box_iou", "[0, 0, 10, 10]", "[]", 0),
        ("box_iou", "[]", "[]", 1),
        ("box_iou", "[0, 0, 10, 10]", '{"points": [[1, 2], [3, 4]]}', None),
        ("multiple_choice", "B", "Paris", None),
        ("multiple_choice", "A cat", "A", 0),
        ("multiple_choice", "The answer is (c).", "C. Paris", 1),
        ("rouge_l", "The cat sat.", "the cat was here", 2 * (2 / 3) * (2 / 4) / (2 / 3 + 2 / 4)),
        ("rouge_l", "今天下雨", "今天晴", 2 * (2 / 4) * (2 / 3) / (2 / 4 + 2 / 3)),
    ],
)
def test_by_hand(name, answer, reference, score):
    assert ANSWER_METRICS[name](answer, reference) == pytest.approx(score)


def scored(names, *answers):
    metrics = list(map(AnswerMetric, names))
    return [score_answer(metrics, answer, references, Context()) for answer, *references in answers]


def test_the_best_reference_counts():
    assert aggregate(scored(["anls", "cer"], ("tin", "can", "tins"))) == {"anls": 0.75, "cer": 0.25}


def test_an_error_rate_is_all_edits_over_all_lengths():
    rows = scored(["cer", "wer"], ("x", "a"), ("one two six", "one two six"), ("no no", ""))
    assert aggregate(json.loads(json.dumps(rows))) == pytest.approx({"cer": (1 + 5) / 12, "wer": (1 + 2) / 4})
    assert lower_is_better(rows) == {"cer", "wer"}


def test_json_is_scored_by_field():
    right = {"total": 9, "shop": {"name": "A", "city": "B"}, "items": [{"price": 1}, {"price": 2, "tax": 0}]}
    given = {"total": 9, "shop": {"name": "A"}, "items": [{"price": 1}, {"price": 3}], "more": 1}
    rows = scored(["json_field_accuracy"], (json.dumps(given), json.dumps(right)), ("?", '{"total": 1}'), ("a", "a"))
    fields = {"total": 0.5, "shop": 0.5, "shop.name": 1, "shop.city": 0, "items": 1 / 3, "items.price": 0.5}
    expected = {f"json_field_accuracy/{name}": value for name, value in {**fields, "items.tax": 0}.items()}
    assert aggregate(rows) == pytest.approx({"json_field_accuracy": 0.25, **expected})


def test_keys_that_are_data_give_a_bounded_number_of_fields():
    texts = [json.dumps({"goods": {f"{row}-{key}": 1 for key in range(99)}, "total": 1}) for row in range(3)]
    rows = scored(["json_field_accuracy"], *zip(texts, texts, strict=True))
    assert len(rows[0]["metrics"]) == len(aggregate(rows)) == 51 and "json_field_accuracy/total" in aggregate(rows)


@pytest.mark.parametrize(
    ("attribute", "is_lower"),
    [("lower_is_better = True", 1), ("greater_is_better = False", 1), ("higher_is_better = True", 0), ("x = 0", 0)],
)
def test_a_custom_metric_has_a_direction_and_keys(tmp_path, attribute, is_lower):
    body = "return None if answer == 'skip' else {'size': len(reference), 'odd': 1 / int(answer) if answer else None}"
    (tmp_path / "own.py").write_text(f"def f(answer, reference):\n    {body}\nf.{attribute}")
    names = [f"{tmp_path}/own.py:f"]
    rows = scored(names, ("2", "a", "abc"), ("", "abcde"), ("skip", "a"))
    assert aggregate(rows) == {"f/size": 3 if is_lower else 4, "f/odd": 0.5}
    assert lower_is_better(rows) == ({"f"} if is_lower else set())
    assert aggregate(rows + scored(names, ("0", "a"))) == {"f": None}


OWN = """
def weighed(answer, reference, record):
    return record["worth"] + len(reference)

def broken(answer, reference):
    return 1 / 0

def sizes(answer, reference):
    return {"reference": len(reference)}

sizes.lower_is_better = True

def unsure(answer, reference):
    return 0

unsure.lower_is_better = "no"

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
    own = [f"{tmp_path}/own.py:{name}" for name in ("weighed", "broken", "sizes")]
    metrics = [*ANSWER_METRICS, *own] if task == "sft" else None
    settings = {"metrics": metrics, "split_by": "field", "max_new_tokens": 5}
    finished = run(
        recipe_for(tiny("idefics3"), data, tmp_path / "run", task=task, data={"validation": data}, eval=settings), ranks
    )
    last = finished.metrics[-1]
    if task == "sft":
        assert [last[f"eval/weighed{part}"] for part in ("", "/total", "/date")] == pytest.approx([17 / 3, 7, 3])
        assert [last[f"eval/sizes/reference{part}"] for part in ("", "/total")] == [3, 4] and "eval/sizes" not in last
        assert column(finished, "eval/broken") == column(finished, "eval/json_field_accuracy") == [None]
    else:
        assert last["eval/accuracy"] == pytest.approx(
            (2 * last["eval/accuracy/total"] + last["eval/accuracy/date"]) / 3
        )
    capsys.readouterr()
    evaluate(str(finished.export), str(data), metrics, "field", tmp_path / "rows.jsonl", max_new_tokens=5)
    printed, warned = capsys.readouterr()
    printed = json.loads(printed)
    assert ("json_field_accuracy applies to none" in warned) == (task == "sft") and "anls applies" not in warned
    assert printed.pop("eval/loss") == pytest.approx(last.pop("eval/loss"), rel=1e-4)
    assert {**printed, "step": 2} == {**last, "records": 3} and last["eval/records"] == 3
    ours, theirs = read_rows(tmp_path / "rows.jsonl"), read_rows(finished.folder / "generations/step-2.jsonl")
    assert [(row["answer"], row.get("label")) for row in ours] == [(row["answer"], row.get("label")) for row in theirs]


@pytest.mark.full
@pytest.mark.parametrize(("best", "step"), [("cer", 2), ("json_field_accuracy/total", 3), ("sizes/answer", 1)])
def test_the_best_step_goes_by_a_part_or_by_the_lowest(tiny, tmp_path, best, step):
    (tmp_path / "own.py").write_text(OWN.replace('"reference": len(reference)', '"answer": len(answer)'))
    data = write_records(tmp_path / "x.jsonl", [said("What?", '{"total": 1}')])
    answers = [
        {0: Answer(text, finish_reason="stop")} for text in ("?", '{"total": 2}', 'Here it is: {"total": 1}', "??")
    ]
    settings = {"every": 1, "best": best, "metrics": ["cer", "json_field_accuracy", f"{tmp_path}/own.py:sizes"]}
    sections = {"data": {"validation": data}, "eval": settings, "train": {"steps": 4}}
    with patch.object(Answerer, "__call__", side_effect=answers):
        finished = run(recipe_for(tiny("llama"), data, tmp_path / "run", **sections))
    assert f"Step {step} of 4" in (finished.export / "README.md").read_text()


@pytest.mark.full
def test_a_mapping_s_missing_key_stops_the_run_until_it_is_corrected(tiny, data, tmp_path):
    def recipe(best):
        settings = {"every": 1, "best": best, "metrics": [f"{tmp_path}/own.py:sizes"], "max_new_tokens": 1}
        return recipe_for(tiny("idefics3"), data, tmp_path / "run", data={"validation": data}, eval=settings)

    assert "Choose from: sizes/reference" in refusal(recipe("sizes"))
    assert column(run(recipe("sizes/reference")), "eval/sizes/reference") == [3, 3]


def test_under_a_schema_every_answer_counts_for_valid_json(tiny, data, tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["tin"]}')
    evaluate(str(tiny("idefics3")), str(data), ["valid_json"], json_schema=schema)
    assert json.loads(capsys.readouterr().out)["eval/valid_json"] == 1


def test_a_field_and_a_group_of_one_name_are_both_given(tiny, tmp_path, capsys):
    records = [said("What?", json.dumps({"total": n, "date": 1}), field=each) for n, each in enumerate(["total", "b"])]
    with trying(tiny("qwen2"), '{"total": 0}'):
        evaluate(
            str(tiny("qwen2")), str(write_records(tmp_path / "x.jsonl", records)), ["json_field_accuracy"], "field"
        )
    printed = json.loads(capsys.readouterr().out)
    parts = {name.partition("accuracy")[2]: value for name, value in printed.items() if "json" in name}
    assert parts == {"": 0.25, "/total (field)": 0.5, "/date": 0, "/total": 0.5, "/b": 0}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": ["{}/own.py:weighd"]}, "Did you mean 'weighed'"),
        ({"metrics": ["{}/own.py:lazy"]}, "must take (answer, reference)"),
        ({"metrics": ["{}/gone.py:f"]}, "can't be loaded"),
        ({"metrics": ["{}/own.py:unsure"]}, "to True or False"),
        ({"metrics": ["json_field_accuracy"], "best": "json_field_accuracy/total"}, "the references give no"),
        ({"metrics": ["anls"], "best": "anls/total"}, "never measured"),
        ({"split_by": "feld"}, "Did you mean 'Field'"),
    ],
)
def test_a_slip_shows_before_training(tiny, data, tmp_path, settings, message):
    settings = {**settings, "metrics": [each.format(tmp_path) for each in settings.get("metrics", [])]}
    assert message in refusal(
        recipe_for(tiny("idefics3"), data, tmp_path / "run", data={"validation": data}, eval=settings)
    )
    assert not (tmp_path / "run").exists()
