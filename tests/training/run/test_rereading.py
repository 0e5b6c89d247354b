"""Resuming where the files that a recipe leads to are not those that the run read. `tests/released` has more."""

import shutil
from unittest.mock import patch

import pytest

from tests.support.data import said
from tests.support.runs import column, recipe_for, refusal, run, train_before
from tests.support.samples import write_records
from vltrain.data.formats.files import DataFile

pytestmark = pytest.mark.full
RECORDS = [said(f"{number}?", "x" * number + "!") for number in range(6)]
TRAIN = {"steps": 4, "batch_size": 2, "save_every": 2}


def test_a_hub_dataset_s_own_files_stand_in_for_the_copy_that_the_run_read(tiny, tmp_path):
    def found(*paths):
        files = lambda *given, **_: [DataFile(path, given[2]) for path in paths]  # noqa: E731
        return patch("vltrain.training.recipe.sources.find_files", files)

    def recipe(output):
        return recipe_for(tiny("llama"), "someone/answers", tmp_path / output, train=TRAIN, export={"check": False})

    with found(write_records(tmp_path / "copy.jsonl", RECORDS)):
        expected = column(run(recipe("expected")), "loss")
        train_before(3, recipe("run"))
    first, second = write_records(tmp_path / "0.jsonl", RECORDS[:2]), write_records(tmp_path / "1.jsonl", RECORDS[2:])
    with found(first):
        assert "different data" in refusal(recipe("run"))
    with found(first, second):
        assert column(run(recipe("run")), "loss") == pytest.approx(expected, rel=1e-5)


def test_a_file_that_the_user_has_left_out_is_still_a_change(tiny, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    first, second = write_records(folder / "a.jsonl", RECORDS[:3]), write_records(folder / "b.jsonl", RECORDS[3:])
    train_before(3, recipe := recipe_for(tiny("llama"), folder, tmp_path / "run", train=TRAIN))
    assert f"{second} is gone" in refusal(recipe_for(tiny("llama"), first, tmp_path / "run", train=TRAIN))
    shutil.move(second, tmp_path)
    assert f"{second} is gone" in refusal(recipe)
