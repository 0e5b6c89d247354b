"""Downloading a model from a stand-in for the hub, on loopback."""

import hashlib
import json
import re
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.models.adapters import from_peft
from tests.support.models.oracle import Oracle
from tests.support.models.tiny import edited_copy
from tests.support.runs import column, recipe_for, refusal, run, train_before
from tests.support.samples import conversations, write_records
from vltrain import UserError
from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.checkpoint.folder import ModelFolder
from vltrain.training.export.exporter import Exporter
from vltrain.training.run.retention import find_checkpoint
from vltrain.training.starting.preparation import open_base

COMMIT, NAME = "a" * 40, "some/model"


class Hub(BaseHTTPRequestHandler):
    """Its server has `repositories` by name, and `faults`: a status and an error code, by a part of the URL.

    `branches` name commits, and `commits` have folders of their own.
    """

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        folder = next((folder for name, folder in hub.repositories.items() if name in path), None)
        fault = next((fault for part, fault in hub.faults.items() if part in path), None)
        if not folder or (fault and self.headers["Authorization"] != "Bearer allowed"):
            status, code = fault or (404 if self.headers["Authorization"] else 401, "RepoNotFound")
            self.reply(status, b"", {"X-Error-Code": code, "X-Error-Message": "as the hub says"})
            return
        asked = re.search(r"/(?:revision|tree|resolve)/([^/]+)|$", path)[1] or "main"
        commit = hub.branches.get(asked, asked if asked in hub.commits else COMMIT)
        folder = hub.commits.get(commit, folder)
        if "/resolve/" in path:
            content = (folder / path.rpartition("/")[2]).read_bytes()
        elif "/tree/" in path:
            files = [{"path": each.name, "size": each.stat().st_size} for each in folder.iterdir()]
            content = json.dumps([{"type": "file", "oid": COMMIT, **file} for file in files]).encode()
        else:
            content = json.dumps({"id": NAME, "sha": commit}).encode()
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": commit}
        self.reply(200, content, headers, is_sent=not (hub.hangs_up and path.endswith(".safetensors")))

    do_HEAD = do_GET

    def reply(self, status, content, headers, is_sent=True):
        self.send_response(status)
        for header in {"Content-Length": len(content), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (is_sent and self.command == "GET"))


def point_at(monkeypatch, port):
    monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch, ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        for name in ("NO_PROXY", "no_proxy"):
            patch.setenv(name, "*")
        huggingface_hub.close_session()  # a client reads the proxies as it is made
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


@pytest.fixture
def hub(server, tiny, tmp_path, monkeypatch):
    server.folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    server.repositories, server.faults, server.hangs_up = {NAME: server.folder}, {}, False
    server.branches, server.commits = {}, {}
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's tries
    return server


def fetched():
    return sorted(path.name for path in ModelFolder(NAME).weight_files()[0].parent.iterdir())


def test_files_are_fetched_and_a_fault_is_not_taken_for_absence(hub, monkeypatch):
    (hub.folder / "tokenizer_config.json").unlink()
    hub.faults = {"generation_config.json": (400, "")}
    with pytest.raises(UserError, match=r"the hub did not give it \(400"):
        fetched()
    hub.faults = {}
    assert fetched() == sorted(path.name for path in hub.folder.iterdir())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched() == sorted(path.name for path in hub.folder.iterdir())


@pytest.mark.parametrize(
    ("faults", "token", "message"),
    [
        ({"/resolve/": (401, "GatedRepo")}, None, "is a gated model, and you have no token.*some/model.*HF_TOKEN"),
        ({"/resolve/": (401, "GatedRepo")}, "expired", "is a gated model, and the hub rejects your token"),
        ({"/resolve/": (403, "GatedRepo")}, "other", "gated model, and your token's account has no access"),
        ({"/resolve/": (403, "")}, "narrow", r"denies access to 'some/model' \(as the hub says"),
        ({NAME: (401, "RepoNotFound")}, None, "has no such model, or it is private.*HF_TOKEN"),
        ({NAME: (404, "RepoNotFound")}, "other", "has no such model, or it is private.*a token that may read it"),
        ({NAME: (503, "")}, None, r"did not give it \(503.*Try again later"),
    ],
)
def test_a_refusal_is_explained_until_the_token_is_right(hub, monkeypatch, faults, token, message):
    hub.faults = faults
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(UserError, match=message):
        ModelFolder(NAME)
    monkeypatch.setenv("HF_TOKEN", "allowed")
    assert ModelFolder(NAME).hub_revision == (NAME, COMMIT)


def test_a_revision_that_is_gone_is_named(hub):
    hub.faults = {"b" * 40: (404, "RevisionNotFound")}
    with pytest.raises(UserError, match=f"no revision '{'b' * 40}' of 'some/model'"):
        ModelFolder(NAME, f"/gone/snapshots/{'b' * 40}")


@pytest.fixture
def on_a_branch(hub, tiny, tmp_path):
    """A recipe for the branch v1, which has another model than main has."""
    hub.branches["v1"], hub.commits["1" * 40] = "1" * 40, tiny("qwen3")
    data = write_records(tmp_path / "train.jsonl", conversations(with_images=False))
    recipe = recipe_for(NAME, data, tmp_path / "run", train={"save_every": 1})
    recipe.revision = "v1"
    return recipe


def test_a_run_stays_on_the_commit_that_its_revision_stood_for(hub, on_a_branch, tiny, tmp_path):
    train_before(2, on_a_branch)
    hub.branches["v1"] = COMMIT
    shutil.rmtree(tmp_path / "cache")  # as on another host
    finished = run(on_a_branch)
    first = Oracle(tiny("qwen3")).loss(conversations(with_images=False)).item()
    assert column(finished, "loss")[0] == pytest.approx(first, rel=1e-5)
    for model in (None, NAME):
        next(tmp_path.glob("cache/*/snapshots/*/model.safetensors")).unlink()
        Exporter(find_checkpoint(finished.folder), model).write_adapter(tmp_path / "adapter")
        config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
        assert (config["base_model_name_or_path"], config["revision"]) == (NAME, "1" * 40)
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == ["1" * 40]


def test_another_rank_opens_the_first_one_s_commit(hub, on_a_branch, tiny):
    commit, hub.branches["v1"] = open_base(on_a_branch).commit, COMMIT
    (weights,) = open_base(on_a_branch, commit=commit).weight_files()
    assert weights.read_bytes() == (tiny("qwen3") / weights.name).read_bytes()


def test_a_recipe_s_revision_must_be_the_hub_s(hub, on_a_branch):
    hub.faults = {"v1": (404, "RevisionNotFound")}
    assert "the hub has no revision 'v1' of 'some/model'" in refusal(on_a_branch)
    on_a_branch.model = hub.folder
    assert "is a local folder, and only a hub model has a revision" in refusal(on_a_branch)


def test_an_interrupted_download_is_named_online_and_offline_and_then_completed(hub, monkeypatch):
    hub.hangs_up = True
    with pytest.raises(UserError, match="the download of 'some/model' was interrupted"):
        fetched()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        for name in (NAME, "never/fetched"):
            with pytest.raises(UserError, match="cache lacks all or part of it, while offline mode is on"):
                ModelFolder(name).weight_files()
    with monkeypatch.context() as patch, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(patch, deaf.getsockname()[1])
        with pytest.raises(UserError, match=r"127\.0\.0\.1:\d+ can't be reached \(.*refused"):
            fetched()
    hub.hangs_up = False
    assert ModelFolder(NAME).weight_files()[0].read_bytes() == (hub.folder / "model.safetensors").read_bytes()


@pytest.mark.full
def test_offline_mode_needs_no_more_than_transformers_fetches(hub, monkeypatch):
    (hub.folder / "LICENSE").write_text("Free.")
    huggingface_hub.snapshot_download(NAME, ignore_patterns="LICENSE")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "model.safetensors" in fetched()


def test_only_the_chosen_weights_are_fetched(hub):
    stale = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    edited_copy(hub.folder, hub.folder, "model.safetensors.index.json", **stale)
    for name in ("model-00001-of-00002.safetensors", "consolidated.safetensors"):
        (hub.folder / name).write_text(name)
    assert [name for name in fetched() if "safetensors" in name] == ["model.safetensors"]


@pytest.mark.full
def test_an_adapter_comes_with_its_own_files_and_its_base(hub, tiny, tmp_path):
    from_peft(tiny("llama"), adapter := tmp_path / "adapter", target_modules=["q_proj"])
    edited_copy(adapter, adapter, "adapter_config.json", base_model_name_or_path=NAME, revision="v1")
    (adapter / "chat_template.jinja").write_text("its own")
    for name in ("config.json", "model.safetensors"):  # often a merge, which transformers passes over too
        (adapter / name).write_bytes((tiny("llama") / name).read_bytes())
    hub.repositories["some/adapter"], hub.faults = adapter, {"model/revision/main": (404, "RevisionNotFound")}
    opened = OpenedModel("some/adapter")
    assert opened.base.hub_revision == (NAME, COMMIT) and opened.base.weight_files()[0].is_file()
    assert opened.folder.chat_templates()[0] == "its own"
