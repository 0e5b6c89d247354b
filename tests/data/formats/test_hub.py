"""Datasets from a stand-in for the hub."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote

import datasets
import huggingface_hub
import pytest

from tests.data.formats.support import answers_in, lay_out, picture, rows_in, shown_in, zipped
from tests.support.runs import column, recipe_for, run, train_before
from vltrain import Recipe, UserError
from vltrain.data.formats.files import DataFile
from vltrain.training.recipe.sources import data_files

NAME, REVISION, TAGGED = "someone/receipts", "a" * 40, "b" * 40
A, B = picture(0), picture(1)
TABLE = b"question,answer,image\nQ,9.40,images/a.png\nQ,007,images/b.png\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Its `files` are those of main, `tagged` those of the tag v1, and `fetched` those that were downloaded."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            commit, files = (
                (TAGGED, server.tagged) if re.search(f"/(v1|{TAGGED})", self.path) else (REVISION, server.files)
            )
            if "/v9" in self.path:
                self.send_response(404)
                self.send_header("X-Error-Code", "RevisionNotFound")
                self.end_headers()
                return
            if name := unquote(self.path.partition(f"/resolve/{commit}/")[2]):
                content = files[name]
                server.fetched.add(name)
            elif "/tree/" in self.path:
                listing = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in files]
                content = json.dumps(listing).encode()
            else:
                content = json.dumps({"id": NAME, "sha": commit}).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, address = set(), f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
        }
        for key, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, key, value)
        monkeypatch.setenv("NO_PROXY", "*")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


@pytest.mark.full_except("relative", "zipped")
@pytest.mark.parametrize(
    "files",
    [
        pytest.param({"train.csv": TABLE, "images/a.png": A, "images/b.png": B}, id="relative"),
        pytest.param({"data/train.csv": TABLE, "images.zip": zipped({"a.png": A, "b.png": B})}, id="zipped"),
        pytest.param({"data.zip": zipped({"x.csv": TABLE, "images/a.png": A, "images/b.png": B})}, id="whole"),
        pytest.param({"train/9.40/a.png": A, "train/007/b.png": B, "test/007/c.png": B, "logo.png": A}, id="classes"),
    ],
)
def test_its_files_are_read_as_local_ones_and_offline_too(hub, monkeypatch, files):
    hub.files = files
    assert sorted(shown_in(NAME)) == [("007", B), ("9.40", A)]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert sorted(shown_in(NAME)) == [("007", B), ("9.40", A)]


def test_only_the_chosen_config_and_split_are_fetched(hub, tmp_path):
    table = datasets.Dataset.from_dict({"answer": ["A"], "image": [{"bytes": A}]})
    table.cast_column("image", datasets.Image()).to_parquet(tmp_path / "x.parquet")
    card = "---\nconfigs:\n- {config_name: small, data_dir: small}\n- {config_name: large, data_dir: large}\n---\n"
    names = [f"{config}/{split}-00000-of-00001.parquet" for config in ("small", "large") for split in ("test", "train")]
    hub.files = {
        "README.md": card.encode(),
        "raw.zip": b"",
        **dict.fromkeys(names, (tmp_path / "x.parquet").read_bytes()),
    }
    assert answers_in(NAME, "validation", config="small") == ["A"]
    assert hub.fetched == {"README.md", names[0]}
    with pytest.raises(UserError, match=r"several configs. Name one of small, large"):
        rows_in(NAME)
    with pytest.raises(UserError, match=r"has no split 'tests'. Did you mean 'test'"):
        rows_in(NAME, split="tests", config="small")


def test_a_revision_gives_the_files_as_they_were(hub, tmp_path, monkeypatch):
    def answers(revision, path=NAME):
        recipe = Recipe(model="m", output="o", data={"train": {"path": path, "revision": revision}})
        return [record.given["answer"] for file in data_files(recipe, "train") for record in file.records()]

    hub.files, hub.tagged = {"train.csv": TABLE}, {"old/train.csv": b"question,answer\nQ,old\n"}
    assert [answers(each) for each in (None, "v1", TAGGED)] == [["9.40", "007"], ["old"], ["old"]]
    with pytest.raises(UserError, match="no revision 'v9'"):
        answers("v9")
    with pytest.raises(UserError, match="only a hub dataset has a revision"):
        answers("v1", str(lay_out(tmp_path, hub.files) / "train.csv"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert answers("v1") == ["old"]


def test_files_of_no_split_are_for_training_only(hub):
    hub.files = {"labels.csv": TABLE}
    assert answers_in(NAME) == answers_in(NAME, split="train") == ["9.40", "007"]
    with pytest.raises(UserError, match="has no split 'validation'"):
        rows_in(NAME, "validation")


def test_each_line_of_plain_text_is_a_record(hub, tmp_path):
    hub.files = {"train.txt": b'question,answer\n\n {"a": 1} \r\n007', "test.txt": b"No.", "LICENSE.txt": b"MIT"}
    expected = datasets.Dataset.from_text(str(lay_out(tmp_path, hub.files) / "train.txt"), cache_dir=tmp_path / "own")
    assert rows_in(NAME) == [row for row in expected if row["text"]]
    assert rows_in(NAME, "validation") == [{"text": "No."}]


@pytest.mark.full
def test_a_run_that_began_on_the_copy_that_datasets_made_resumes(hub, tiny, tmp_path):
    """The first release read the Arrow files of `load_dataset`."""
    lines = [json.dumps({"question": f"{number}?", "answer": "x" * number + "!"}).encode() for number in range(6)]
    hub.files = {"train_a.jsonl": b"\n".join(lines[:2]), "train_b.jsonl": b"\n".join(lines[2:])}
    copy = datasets.load_dataset(str(lay_out(tmp_path / "repository", hub.files)), cache_dir=tmp_path / "own")["train"]

    def recipe(output):
        train = {"steps": 4, "batch_size": 2, "save_every": 2}
        return recipe_for(tiny("llama"), NAME, tmp_path / output, train=train, export={"check": False})

    def as_released(name, purpose, reading, *_, **__):
        return [DataFile(Path(each["filename"]), reading) for each in copy.cache_files]

    with patch("vltrain.training.recipe.sources.find_files", as_released):
        expected = column(run(recipe("expected")), "loss")
        train_before(3, recipe("run"))
    assert column(run(recipe("run")), "loss") == pytest.approx(expected, rel=1e-5)
    assert hub.fetched == set(hub.files)
