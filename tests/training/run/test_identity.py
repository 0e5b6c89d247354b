"""What makes a run the same run, and what keeps one from overwriting another."""

import hashlib
import json
import shutil
from unittest.mock import patch

import pytest

from tests.support.runs import column, recipe_for, refusal, run, snapshot, train_before
from tests.support.samples import chat, write_records
from vltrain.data.items import ItemReader

RECORDS = [chat([f"Say {number}."], "x" * number + "!") for number in range(4)]


@pytest.fixture
def recipe(tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", RECORDS)

    def recipe(output="run", model=None, **sections):
        train = {"steps": 3, "batch_size": 2, "save_every": 1}
        return recipe_for(model or tiny("llama"), data, tmp_path / output, train=train, **sections)

    return recipe


def test_a_key_added_to_a_mapping_is_a_change(recipe, tmp_path):
    rows = [{"question": f"Say {number}.", "other": "Hush.", "label": "ab"[number % 2]} for number in range(4)]
    write_records(tmp_path / "train.jsonl", rows)
    train_before(2, recipe(task="classify", classify={"class_weights": {"a": 2}}))
    message = refusal(recipe(task="classify", classify={"class_weights": {"a": 2, "b": 9}}))
    assert "classify.class_weights.b was unset" in message
    message = refusal(
        recipe(task="classify", classify={"class_weights": {"a": 2}}, data={"columns": {"question": "other"}})
    )
    assert "data.columns.question was unset" in message


def test_a_file_replaced_during_the_scan_is_not_trained_under_the_other_s_digest(recipe, tmp_path):
    real, data = ItemReader.parse, tmp_path / "train.jsonl"
    other = write_records(tmp_path / "other.jsonl", [chat([f"Say {number}."], "else") for number in range(4)])

    def parse(*arguments):
        if other.exists():
            other.replace(data)
        return real(*arguments)

    with patch.object(ItemReader, "parse", parse):
        finished = run(recipe())
    digests = json.loads((finished.folder / "run.json").read_text())["sources"]["data.train"]
    assert digests == {str(data): hashlib.sha256(data.read_bytes()).hexdigest()}
    assert column(finished, "loss") == column(run(recipe("afresh")), "loss")


def test_the_same_model_and_data_resume_from_other_paths(recipe, tiny, tmp_path):
    expected, model = run(recipe("unbroken")), shutil.copytree(tiny("llama"), tmp_path / "model")
    train_before(3, recipe(model=model))
    assert "model file" in refusal(recipe(model=tiny("qwen2")))
    data = {"train": (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")}
    finished = run(recipe(model=model.rename(tmp_path / "moved"), data=data))
    assert column(finished, "loss") == column(expected, "loss")
    assert (finished.export / "model.safetensors").read_bytes() == (expected.export / "model.safetensors").read_bytes()


def test_an_adapter_that_is_all_that_is_left_is_not_overwritten(recipe, tmp_path):
    folder = run(recipe()).folder
    for name in ("export", "checkpoints"):
        shutil.rmtree(folder / name)
    before = snapshot(folder)
    write_records(tmp_path / "train.jsonl", RECORDS[::-1])
    assert "train.jsonl changed" in refusal(recipe())
    assert "tune.lora.rank" in refusal(recipe(tune={"lora": {"rank": 2}}))
    assert snapshot(folder) == before
