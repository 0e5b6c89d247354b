"""A checkpoint or a run folder answers as transformers does on its export, and is left as it was."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.test_hub import COMMIT, NAME, hub, server  # noqa: F401 (fixtures)
from tests.support.models.oracle import Oracle
from tests.support.runs import FULL, LORA, recipe_for, run, scoring, snapshot, train_before
from tests.support.samples import chat, conversations, noise, write_records
from tests.support.server import running
from vltrain import Engine, UserError
from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.checkpoint.runs import manifest
from vltrain.training.export.exporter import Exporter
from vltrain.training.run.retention import find_checkpoint

ASK = chat([noise(64, 48), "What is it?"])
TUNINGS = {"lora": {**LORA, "connector": "full"}, "full": FULL, "mixed": {"vision": "lora", "language": "full"}}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """Three steps, and the export of the first in `first`."""

    @cache
    def train(tuning):
        folder = tmp_path_factory.mktemp(tuning)
        model = shutil.copytree(tiny("qwen2_5_vl"), folder / "model")
        data, steps = write_records(folder / "data.jsonl", conversations(True)), {"steps": 3, "save_every": 1}
        sections = {"tune": TUNINGS[tuning], "train": steps, "export": {"check": False}}
        done = run(recipe_for(model, data, folder / "run", **sections)).folder
        exporter = Exporter(find_checkpoint(done / "checkpoints/step-1"))
        exporter.write_export(folder / "first", torch.device("cpu"), check=False)
        return done

    return train


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained("lora"), tmp_path / "run", symlinks=True)


def answer(engine, model=None):
    return engine.chat([ASK], model, max_tokens=4, temperature=0, logprobs=True, ignore_eos=True)[0]


def assert_as_in_transformers(given, export):
    oracle = Oracle(export)
    inputs, count = oracle.inputs(ASK, prompt=True), len(given.token_ids)
    settings = {"max_new_tokens": count, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.cat(oracle.model.generate(**inputs, **settings, eos_token_id=None).logits).log_softmax(-1)
    assert [each.logprob for each in given.logprobs] == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)


def unfinish(folder):
    facts = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({**facts, "finished": False}))


@pytest.mark.full_except("lora")
@pytest.mark.parametrize("tuning", TUNINGS)
def test_a_checkpoint_and_a_run_answer_as_their_exports(trained, tuning):
    folder = trained(tuning)
    before = snapshot(folder)
    for model, export in ((folder / "checkpoints/step-1", folder.with_name("first")), (folder, folder / "export")):
        with Engine(model, max_model_len=128) as engine:
            assert_as_in_transformers(answer(engine), export)
    assert snapshot(folder) == before


@pytest.mark.full
@pytest.mark.gpus(2)
@pytest.mark.parametrize("tuning", TUNINGS)
def test_tensor_parallel_ranks_open_a_checkpoint(trained, tuning):
    with Engine(trained(tuning) / "checkpoints/step-1", max_model_len=128, tensor_parallel_size=2) as engine:
        assert_as_in_transformers(answer(engine), trained(tuning).with_name("first"))


@pytest.mark.full
def test_a_checkpoint_of_full_tuning_is_quantised_as_its_export_is(trained):
    found = []
    for model in (trained("full") / "checkpoints/step-1", trained("full").with_name("first")):
        with Engine(model, max_model_len=128, quantization="int8") as engine:
            found.append([each.logprob for each in answer(engine).logprobs])
    assert found[0] == found[1]


@pytest.mark.full
def test_checkpoints_and_runs_are_served_beside_their_base(trained):
    folder = trained("lora")
    options = {"lora_modules": {"last": folder}, "max_model_len": 128, "allows_updates": True}
    with running(folder.with_name("model"), **options) as client, running(folder / "checkpoints/step-1") as first:
        body = {"lora_name": "first", "lora_path": str(folder / "checkpoints/step-1")}
        assert client.post("/v1/load_lora_adapter", **body).status_code == 200
        assert client.logprobs(ASK, model="first") == first.logprobs(ASK) != client.logprobs(ASK, model="last")
        reply = client.post("/v1/load_lora_adapter", lora_name="whole", lora_path=str(trained("full")))
        assert "was not trained by LoRA" in reply.text
    with pytest.raises(UserError, match="no adapter's base"):
        Engine(trained("full") / "checkpoints/step-1", **{"lora_modules": {"last": folder}})


def test_a_run_stands_for_the_step_that_it_would_export(copied, caplog):
    steps = copied / "checkpoints"
    assert OpenedModel(copied).source == copied / "adapter"
    unfinish(copied)  # it is being trained further, so that adapter is out of date
    assert OpenedModel(copied).source == OpenedModel(steps).source == steps / "step-3"

    damaged = bytearray((state := steps / "step-3/state-00000.safetensors").read_bytes())
    damaged[-1] ^= 1
    state.write_bytes(damaged)
    assert OpenedModel(copied).source == steps / "step-2" and "Going back to step-2" in caplog.text
    with pytest.raises(UserError, match="doesn't match its checksum"):
        OpenedModel(steps / "step-3")

    aside = shutil.copytree(steps / "step-1", copied / "aside/step-1")
    assert OpenedModel(aside.parent).source == aside

    shutil.rmtree(steps)
    assert OpenedModel(copied).source == copied / "adapter"
    shutil.rmtree(copied / "adapter")
    assert OpenedModel(copied).source == copied / "export"
    shutil.rmtree(copied / "export")
    with pytest.raises(UserError, match="no checkpoint yet"):
        OpenedModel(copied)


def test_serving_and_exporting_choose_the_same_best_step(tiny, tmp_path):
    data = write_records(tmp_path / "data.jsonl", conversations(False))
    sections = {"eval": {"every": 1, "best": "loss", "metrics": []}, "train": {"steps": 4, "save_every": 1}}
    with scoring(3, 1, 2):
        train_before(4, recipe_for(tiny("llama"), data, tmp_path / "run", data={"validation": data}, **sections))
    steps = tmp_path / "run/checkpoints"

    def chosen(folder):
        path = OpenedModel(folder).source
        assert path == find_checkpoint(folder).path
        return path.name

    assert chosen(steps.parent) == chosen(steps) == (steps / "best").resolve().name == "step-2"
    assert chosen(shutil.copytree(steps.parent, tmp_path / "followed")) == "step-2"
    (steps / "best").unlink()  # as many archives do
    assert chosen(steps.parent) == "step-2"
    steps.symlink_to(steps.rename(tmp_path / "on-another-disk"))
    assert chosen(steps.parent) == "step-2" and OpenedModel(steps / "step-2").run.folder == steps.parent
    (steps / "step-2/state-00000.safetensors").write_bytes(b"")
    assert chosen(steps.parent) == "step-3"


def test_a_base_that_has_changed_is_not_used(trained, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(manifest, "_WORTH_REMEMBERING", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = trained("lora")
    OpenedModel(folder / "checkpoints/step-1")
    with monkeypatch.context() as patched:
        patched.delattr("hashlib.file_digest")  # the second time, nothing is hashed
        OpenedModel(folder / "checkpoints/step-1")
    stored = (weights := folder.with_name("model") / "model.safetensors").read_bytes()
    try:
        save_file({name: value * 1.5 for name, value in load_file(weights).items()}, weights)
        with pytest.raises(UserError, match=r"has changed since \(model.safetensors\)"):
            OpenedModel(folder / "checkpoints/step-1")
        assert OpenedModel(folder).source == folder / "export" and "moved or changed" in caplog.text
    finally:
        weights.write_bytes(stored)


@pytest.mark.full
@pytest.mark.parametrize(("tuning", "ranks"), [("lora", 1), pytest.param("full", 2, marks=pytest.mark.gpus(2))])
def test_a_base_that_has_moved_can_be_named(trained, tmp_path, tuning, ranks):
    folder = trained(tuning)
    models = {folder / "checkpoints/step-1": folder.with_name("first")}
    if tuning == "lora":
        models[shutil.copytree(folder / "adapter", tmp_path / "adapter")] = folder / "export"
    moved = folder.with_name("model").rename(tmp_path / "moved")
    try:
        for model, export in models.items():
            with pytest.raises(UserError, match="--base-model"):
                Engine(model)
            with Engine(model, base_model=moved, max_model_len=128, tensor_parallel_size=ranks) as engine:
                assert_as_in_transformers(answer(engine), export)
        with pytest.raises(UserError, match="needs no base"):
            Engine(folder.with_name("first"), base_model=moved)
    finally:
        moved.rename(folder.with_name("model"))


def test_a_revision_is_asked_of_the_hub(hub, trained):  # noqa: F811
    hub.faults = {"/v1": (404, "RevisionNotFound")}
    with pytest.raises(UserError, match="no revision 'v1'"):
        Engine(NAME, revision="v1")
    assert OpenedModel(NAME, revision="v2").base.name.endswith(COMMIT)  # which is all that other ranks are told
    with pytest.raises(UserError, match="only a hub model has a revision"):
        Engine(trained("lora"), revision="v1")


@pytest.mark.full
def test_a_hub_base_is_fetched_again_at_its_commit(hub, tmp_path):  # noqa: F811
    data = write_records(tmp_path / "data.jsonl", conversations(False))
    folder = run(recipe_for(NAME, data, tmp_path / "run", export={"check": False})).folder
    for model in (folder, folder / "checkpoints/step-2"):
        shutil.rmtree(tmp_path / "cache")
        opened = OpenedModel(model)
        assert opened.adapter and opened.base.hub_revision == (NAME, COMMIT) and opened.base_weights()
