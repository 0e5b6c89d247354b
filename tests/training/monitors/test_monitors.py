"""The loggers' real clients, offline."""

import json
import struct
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import DEFAULT, patch

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.data import said
from tests.support.runs import column, recipe_for, refusal, run, train_before
from tests.support.samples import noise, read_rows, write_records
from vltrain import Recipe, UserError
from vltrain.training.export.exporter import Exporter
from vltrain.training.monitors.base import Watched
from vltrain.training.monitors.loggers import WeightsAndBiases

MARKUP = '</div><img src=x onerror="document.title=1"><b>$x^$</b> &amp; {{ 7 * 7 }}'


@pytest.fixture
def recipe(tiny, tmp_path, monkeypatch):
    def recipe(name="idefics3", task="sft", **log):
        records = [
            said(MARKUP, answer, image=noise(40, 30, seed), label=answer) for seed, answer in enumerate((MARKUP, "tin"))
        ]
        data = write_records(tmp_path / "x.jsonl", records)
        settings = {"every": 1, "max_new_tokens": 4, "split_by": "label"}
        sections = {"data": {"validation": data}, "eval": settings, "train": {"steps": 3, "save_every": 2}, "log": log}
        return recipe_for(tiny(name), data, tmp_path / "run", task=task, **sections)

    for key in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{key}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("exit", "excepthook"):  # wandb replaces them for good
        monkeypatch.setattr(sys, name, getattr(sys, name))
    return recipe


def test_tensorboard_shows_each_step_once_after_a_resume(recipe):
    settings = recipe(tensorboard=True, report=True)
    train_before(2, settings)
    page = Path(settings.output, "report.html").read_text()
    assert "Step 1 of 3" in page and "The run failed after step 1: CrashError" in page
    finished = run(settings)
    events = EventAccumulator(str(finished.folder / "tensorboard")).Reload()
    for key in ("loss", "eval/loss"):
        assert [(each.step, each.value) for each in events.Scalars(key)] == [
            (step, pytest.approx(value)) for step, value in enumerate(column(finished, key), 1)
        ]


def history(path):
    """From the client's own log: blocks of 32 KiB, of records that may be in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole, rows = path.read_bytes(), 7, b"", []
    while at + 7 <= len(content):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        whole, at = whole + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            items, whole = Record.FromString(whole).history.item, b""
            rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows


def test_weights_and_biases(recipe):
    finished = run(recipe(wandb={"project": "trial"}))
    (own,) = (finished.folder / "wandb").glob("offline-run-*")
    rows = history(next(own.glob("*.wandb")))
    for key in ("loss", "eval/loss"):
        assert [(row["step"], row[key]) for row in rows if key in row] == list(enumerate(column(finished, key), 1))
    tables = [json.loads(path.read_text()) for path in own.glob("files/media/table/*.json")]
    (last,) = (table for table in tables if table["data"][0][0] == 3)
    written = read_rows(finished.folder / "generations/step-3.jsonl")
    assert last["columns"][3:] == ["reference", "answer", "record", "right", "eval/exact_match", "eval/loss"]
    assert [row[3:] for row in last["data"]] == [
        [row["reference"], row["answer"], f"x.jsonl:{row['line']}", False, 0, row["loss"]] for row in written
    ]
    kept = [
        path
        for path in (finished.folder.parent / "home").rglob("*")
        if path.is_file() and path.read_bytes()[:4] == b"\x89PNG"
    ]
    assert {Image.open(path).convert("RGB").tobytes() for path in kept} == {
        noise(40, 30, seed).tobytes() for seed in (0, 1)
    }


def test_a_branch_is_a_run_of_its_own_under_the_same_name(tmp_path):
    def run_id(place, **train):
        (folder := tmp_path / place / "out").mkdir(parents=True, exist_ok=True)
        recipe = Recipe(model="m", output=folder, data={"train": "x"}, train=train, log={"wandb": True})
        with patch("wandb.init") as init:
            WeightsAndBiases(Watched(recipe, SimpleNamespace(started="noon", recipe={}), None, folder, 0))
        return init.call_args.kwargs["id"]

    first, second = (run_id(place, resume_from="a/out") for place in "bc")
    assert run_id("a") == run_id("moved") != first == run_id("b", resume_from="a/out") != second


def test_no_failure_or_hang_stops_training(recipe, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").touch()
    over = threading.Event()
    with (
        patch("wandb.init", side_effect=lambda **_: over.wait() and DEFAULT) as init,
        patch("vltrain.training.monitors.report.write_whole", side_effect=OSError("disk full")),
        patch("vltrain.training.monitors.SECONDS_TO_FINISH", 1),
    ):
        finished = run(recipe(wandb=True, tensorboard=True, report=True))
        over.set()
        for thread in (each for each in threading.enumerate() if each.name.startswith("vltrain-wandb")):
            thread.join()
    assert init.called and len(column(finished, "loss")) == 3 and finished.export.is_dir()


def test_the_report_says_when_the_export_failed(recipe, tmp_path):
    with patch.object(Exporter, "write_export", side_effect=UserError("the disk is full.")):
        assert refusal(recipe(report=True)) == "the disk is full."
    assert "The run failed after step 3: the disk is full." in (tmp_path / "run/report.html").read_text()
