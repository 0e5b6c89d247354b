"""What `eval`, `generate` and `score` write, set beside a run's own evaluation."""

import json
import shutil
import sys
from unittest.mock import patch

import pytest

from tests.support.reports import cards, opened
from tests.support.runs import recipe_for, run, train_before
from tests.support.samples import noise, read_rows, write_records
from vltrain.cli import main


@pytest.fixture
def vltrain(capsys):
    def vltrain(*arguments):
        capsys.readouterr()
        with patch.object(sys, "argv", ["vltrain", *map(str, arguments)]), pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        assert not ending.value.code, printed.err
        return printed.out

    return vltrain


@pytest.mark.full_except("sft")
@pytest.mark.parametrize(
    ("task", "command", "fields", "metric"),
    [
        ("sft", "generate", lambda n: {"question": "Go.", "answers": [f"no. {n}", ""]}, "exact_match"),
        ("classify", "score", lambda n: {"question": "Go.", "answer": "It is.", "label": n % 2}, "accuracy"),
        ("classify", "score", lambda n: {"question": "Go.", "label": n / 3}, "mse"),
        ("reward", "score", lambda n: {"prompt": "Go.", "chosen": "Yes.", "rejected": "No."}, "accuracy"),
    ],
    ids=["sft", "classes", "regression", "reward"],
)
def test_a_moved_and_reversed_file_gives_the_run_s_results(
    tiny, tmp_path, vltrain, browser, task, command, fields, metric
):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    records = [{**fields(n), "images": [noise(30, 30, n)]} for n in range(4)]
    data, moved = (
        write_records(tmp_path / "first/x.jsonl", records[:3]),
        write_records(tmp_path / "second/y.jsonl", records[::-1]),
    )
    settings = {"data": {"validation": data}, "eval": {"max_new_tokens": 3}}
    finished = run(recipe_for(tiny("idefics3"), data, tmp_path / "run", task=task, **settings))
    shutil.rmtree(tmp_path / "first")
    given, report = (finished.export, "--input", moved, "--output"), tmp_path / "new/report.html"
    limits = [["--max-new-tokens", 3], ["--max-tokens", 3]] if command == "generate" else [[], []]
    printed = json.loads(vltrain("eval", *given, tmp_path / "a.jsonl", "--report", report, *limits[0]))
    vltrain(command, *given, tmp_path / "b.jsonl", *limits[1])
    for name in ("a.jsonl", "b.jsonl"):
        result = json.loads(vltrain("compare", finished.folder, tmp_path / name, "--json"))
        assert (result["records"], result["b"]["only_here"], result["different_answers"]) == (3, 1, 0)
        expected = finished.metrics[-1][f"eval/{metric}"]
        assert [result["metrics"][metric][key] for key in "ab"] == pytest.approx([expected] * 2, abs=1e-5)
    page = opened(browser, report)
    assert len(cards(page)) == page.locator("article img").count() == 4
    assert f"{printed[f'eval/{metric}']:.4f}" in page.inner_text("#results")


@pytest.mark.full
def test_an_unfinished_run_stands_for_its_best_step(tiny, tmp_path, vltrain):
    data = write_records(tmp_path / "x.jsonl", [{"question": "Go.", "answer": "tin"}])
    settings = {"every": 1, "best": "exact_match", "max_new_tokens": 1}  # always 0, so the earliest is the best
    sections = {"data": {"validation": data}, "eval": settings, "train": {"steps": 4, "save_every": 1}}
    train_before(4, recipe_for(tiny("llama"), data, folder := tmp_path / "run", **sections))
    result = json.loads(vltrain("compare", folder, folder / "checkpoints/step-3", "--json"))
    assert (result["a"]["step"], result["b"]["step"]) == (1, 3)


@pytest.mark.full
def test_generated_answers_are_scored_without_the_reference_s_special_tokens(tiny, tmp_path, vltrain):
    data = write_records(tmp_path / "x.jsonl", [{"question": "Go.", "answer": "<|box_start|>tin"}])
    given = (tiny("qwen2_vl"), "--input", data, "--output")
    vltrain("eval", *given, tmp_path / "a.jsonl", "--max-new-tokens", 1)
    vltrain("generate", *given, tmp_path / "b.jsonl", "--max-tokens", 1)
    write_records(tmp_path / "b.jsonl", [row | {"answer": "tin"} for row in read_rows(tmp_path / "b.jsonl")])
    result = json.loads(vltrain("compare", tmp_path / "a.jsonl", tmp_path / "b.jsonl", "--json"))
    assert result["metrics"]["exact_match"]["b"] == 1
