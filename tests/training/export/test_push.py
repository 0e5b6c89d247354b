"""`vltrain export --push`, to a stand-in for the hub."""

import json
import shlex
import shutil
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.models.adapters import from_peft
from tests.support.models.tiny import edited_copy
from tests.support.runs import recipe_for, run, snapshot
from tests.support.samples import chat, write_records
from tests.training.export.hub import READER, mock_hub
from vltrain import UserError
from vltrain.cli.export import export
from vltrain.training.export.exporter import Exporter
from vltrain.training.export.model_card import is_unedited_card, with_repository

NAME = "me/model"


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("private-home")
    data = write_records(home / "x.jsonl", [chat(["Who?"], "Mrs Hidden")])
    return run(recipe_for(tiny("llama"), data, home / "run", train={"steps": 1}))


@pytest.fixture
def hub():
    with mock_hub() as hub:
        yield hub


def held(folder, **others):
    return {".gitattributes": b"", **{path.name: path.read_bytes() for path in folder.iterdir()}, **others}


def assert_holds(hub, folder):
    files = held(folder)
    files["README.md"] = with_repository(files["README.md"], NAME)
    assert {".gitattributes": b"", **hub.files[NAME]} == files


def refusal_of(*paths, **options):
    with redirect_stderr(said := StringIO()), pytest.raises(SystemExit, match="2"):
        export(*paths, **options)
    return said.getvalue()


def test_a_finished_run_s_export_goes_up_alone_and_private(finished, hub, tmp_path):
    folder = shutil.copytree(finished.folder, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    for name in ("answers.jsonl", ".env", "README.edited-1.md", "train.py", "model-00001-of-00002.safetensors"):
        (folder / "export" / name).write_text("Mrs Hidden")
    before = snapshot(folder)
    export(folder, push="model")
    card = (finished.export / "README.md").read_bytes()
    (tmp_path / "card").write_bytes(pushed := hub.files[NAME]["README.md"])
    assert hub.files[NAME] | {"README.md": card} == held(finished.export) and hub.private[NAME]
    assert b'\npath = "me/model"' in pushed and is_unedited_card(tmp_path / "card") and snapshot(folder) == before


def test_a_push_replaces_the_earlier_model_and_keeps_other_files(finished, hub, tmp_path):
    with patch("vltrain.checkpoint.export.SHARD_BYTES", 50_000):
        export(finished.folder, tmp_path / "shards", push=NAME, public=True)
    assert_holds(hub, tmp_path / "shards")
    assert "model.safetensors.index.json" in hub.files[NAME]
    hub.files[NAME]["NOTES.md"], before = b"Mine", set(finished.folder.parent.rglob("*"))
    for more in ({}, {"folder": tmp_path / "unwritten"}):
        assert "Add --public" in refusal_of(finished.folder, push=NAME, **more)
    assert "Add --public" in refusal_of(finished.folder, push="model")
    assert "model.safetensors.index.json" in hub.files[NAME] and not (tmp_path / "unwritten").exists()
    export(finished.folder, push=NAME, dtype="float16", public=True)
    assert hub.files[NAME].keys() == {*held(finished.export), "NOTES.md"} and not hub.private[NAME]
    assert b'"float16"' in hub.files[NAME]["config.json"] and set(finished.folder.parent.rglob("*")) == before
    export(finished.adapter, push=NAME, public=True)
    assert hub.files[NAME].keys() == {*held(finished.adapter), "NOTES.md"}


@pytest.mark.parametrize("broken", ["/blobs/", "/commit/"])
def test_a_failed_upload_changes_nothing_and_says_how_to_go_on(finished, hub, tmp_path, broken):
    checkpoint = shutil.copytree(finished.folder / "checkpoints/step-1", tmp_path / "step-1")
    hub.files[NAME], hub.broken = dict(old := {"model-00001-of-00002.safetensors": b"old"}), broken
    said = refusal_of(checkpoint, push=NAME, public=True)
    assert "it broke" in said and hub.files[NAME] == old
    *_, kept, flag, name, public = shlex.split(said.rpartition(": ")[2])
    hub.broken = ""
    export(Path(kept), push=name, public=True)
    assert (flag, public) == ("--push", "--public")
    assert_holds(hub, Path(kept))


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", NAME, "needs a token"),
        ("hf_fake_other", NAME, "doesn't let your token write"),
        (READER, NAME, "doesn't let your token write"),
        (READER, "me/there", "doesn't let your token write"),
        (READER, "me/my model", "no repository's name"),
        (READER, "", "no repository's name"),
    ],
)
def test_the_token_and_the_name_are_checked_first(finished, hub, tmp_path, monkeypatch, token, name, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.files["me/there"] = {}
    said = refusal_of(finished.folder, tmp_path / "out", push=name)
    assert message in said and "hf_fake" not in said and not any(tmp_path.iterdir())


def test_a_slip_makes_no_repository(finished, hub, tmp_path):
    cut = shutil.copytree(finished.export, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    old = shutil.copytree(finished.export, tmp_path / "old")
    (old / "README.md").write_text(f"## Recipe\n\n```yaml\n{(finished.folder / 'recipe.yaml').read_text()}```\n")
    assert "cut off" in refusal_of(cut, push=NAME) and "local paths" in refusal_of(old, push=NAME)
    assert "holds no checkpoint" in refusal_of(tmp_path / "nowhere", push=NAME)
    assert f"vltrain export {cut} --push {NAME}" in refusal_of(finished.folder, cut, push=NAME)
    assert "name a FOLDER" in refusal_of(finished.folder)
    with patch.object(Exporter, "write_export", side_effect=UserError("the disk is full.")):
        assert "disk is full" in refusal_of(finished.folder, push=NAME, dtype="float16")
    assert not hub.files and set(tmp_path.iterdir()) == {cut, old}


def test_another_tool_s_adapter_goes_without_its_local_paths(tiny, hub, tmp_path):
    from_peft(tiny("llama"), adapter := tmp_path / "adapter")
    edited_copy(adapter, adapter, "adapter_config.json", base_model_name_or_path=(base := str(tiny("llama"))))
    (adapter / "README.md").write_text(f"---\nbase_model: {base}\n---\n")
    (adapter / "optimizer.pt").write_text("state")
    export(adapter, push=NAME)
    assert hub.files[NAME].keys() == {".gitattributes", "adapter_config.json", "adapter_model.safetensors"}
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert json.loads(hub.files[NAME]["adapter_config.json"]) == config | {"base_model_name_or_path": None}
    edited_copy(adapter, adapter, "adapter_config.json", base_model_name_or_path=NAME)
    assert "which it would replace" in refusal_of(adapter, push=NAME)
