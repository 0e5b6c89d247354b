"""An adapter is served on the weights that it was trained on, or refused by name."""

import json
import re
import shutil

import pytest
import torch

from tests.support.models.adapters import from_peft, tuned
from tests.support.models.oracle import Oracle
from tests.support.models.tiny import edited_copy
from tests.support.samples import chat
from tests.support.server import refusal, running
from vltrain import Engine, UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.quantisation.writing import write_quantised

NAME, ASK = "qwen3", chat(["What is it?"])
SMALL = {"kv_cache_tokens": 128, "max_model_len": 128}


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    return tuned(tiny(NAME), tmp_path_factory.mktemp("tuned"), 0)


@pytest.fixture(scope="module")
def moved(tiny, tmp_path_factory):
    """The base, at another path and in other shards."""
    folder = shutil.copytree(tiny(NAME), tmp_path_factory.mktemp("moved") / "base")
    (folder / "model.safetensors").unlink()
    Oracle(tiny(NAME)).model.save_pretrained(folder, max_shard_size="40KB")
    return folder


@pytest.fixture(scope="module")
def qlora(made, tmp_path_factory):
    return edited_copy(made.adapter, tmp_path_factory.mktemp("qlora") / "adapter", "vltrain.json", quantize="nf4")


def logprobs(model, adapter, **options):
    with Engine(model, **{"lora_modules": {"x": adapter}, **SMALL, **options}) as engine:
        (answer,) = engine.chat([ASK], "x", max_tokens=4, temperature=0, logprobs=True)
    return [each.logprob for each in answer.logprobs]


def refused(model, adapter, message="another base model", **options):
    with pytest.raises(UserError, match=f"{re.escape(str(adapter))}.*{message}"):
        logprobs(model, adapter, **options)


def naming(adapter, target, base, has_fingerprint=False):
    """Without the fingerprint, as earlier versions wrote it."""
    edited_copy(adapter, target, "adapter_config.json", base_model_name_or_path=str(base))
    if not has_fingerprint:
        (target / "vltrain.json").write_text(json.dumps({"format": 1, "files": {}}))
    return target


def load(client, path):
    return client.post("/v1/load_lora_adapter", lora_name="x", lora_path=str(path), load_inplace=True)


def test_the_weights_decide_and_not_the_path(tiny, made, moved, tmp_path):
    adapter = naming(made.adapter, tmp_path / "adapter", made.merged, has_fingerprint=True)
    refused(made.merged, adapter)
    assert logprobs(moved, adapter) == logprobs(tiny(NAME), made.adapter)


def test_adapters_that_only_name_their_base(tiny, made, moved, tmp_path):
    from_peft(tiny(NAME), tmp_path / "peft", target_modules=["q_proj"])
    for adapter in (tmp_path / "peft", naming(made.adapter, tmp_path / "older", tiny(NAME))):
        refused(made.merged, adapter)
        assert logprobs(moved, adapter) != logprobs(made.merged, adapter, allow_other_base=True)


def test_a_base_in_the_hub_s_cache(tiny, made, moved, tmp_path, monkeypatch):
    shutil.copytree(tiny(NAME), tmp_path / "models--org--base/snapshots/abc")
    (tmp_path / "models--org--base/refs").mkdir()
    (tmp_path / "models--org--base/refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    refused(made.merged, adapter := naming(made.adapter, tmp_path / "adapter", "org/base"))
    assert logprobs(moved, adapter)


def test_an_older_adapter_whose_base_has_moved(made, moved, tmp_path):
    adapter = naming(made.adapter, tmp_path / "adapter", tmp_path / "gone")
    shutil.copytree(made.merged, tmp_path / "export")
    (tmp_path / "run.json").write_text("{}")
    refused(tmp_path / "export", adapter)
    assert logprobs(moved, adapter) == logprobs(moved, made.adapter)


def test_the_base_is_quantised_as_in_training(tiny, made, qlora):
    expected = logprobs(tiny(NAME), made.adapter, quantization="nf4")
    assert logprobs(tiny(NAME), qlora) == expected != logprobs(tiny(NAME), made.adapter)
    assert logprobs(tiny(NAME), qlora, quantization="bitsandbytes") == expected
    refused(tiny(NAME), qlora, "--quantization nf4", quantization="int8")
    refused(tiny(NAME), qlora, re.escape(str(made.adapter)), lora_modules={"y": made.adapter, "x": qlora})
    refused(made.merged, qlora)


@pytest.mark.full
@pytest.mark.gpus(2)
def test_every_rank_quantises(tiny, qlora):
    expected = logprobs(tiny(NAME), qlora, quantization="nf4")
    assert logprobs(tiny(NAME), qlora, tensor_parallel_size=2) == pytest.approx(expected, abs=1e-4)


def test_a_quantised_export_of_the_base_is_the_base(tiny, made, qlora, tmp_path):
    for source, target in ((tiny(NAME), "base"), (made.merged, "merged")):
        write_quantised(tmp_path / target, ModelFolder(source), "int8", torch.float32)
    expected = pytest.approx(logprobs(tiny(NAME), made.adapter, quantization="int8"), abs=1e-5)
    for adapter in (made.adapter, naming(made.adapter, tmp_path / "older", tiny(NAME))):
        assert logprobs(tmp_path / "base", adapter) == expected
        refused(tmp_path / "merged", adapter)
    refused(tmp_path / "base", qlora, "--quantization nf4")


def test_adapters_and_weights_that_come_while_serving(tiny, made, moved, qlora, tmp_path):
    folder = shutil.copytree(tiny(NAME), tmp_path / "served")
    later = tuned(made.merged, tmp_path, 1).adapter
    with running(folder, allows_updates=True, **SMALL) as client:
        shutil.copytree(made.merged, folder, dirs_exist_ok=True)  # the server still holds what was there before
        assert str(later) in refusal(load(client, later))
        assert "--quantization nf4" in refusal(load(client, qlora))
        assert load(client, made.adapter).is_success
        before = client.logprobs(ASK, model="x")
        assert "adapter 'x'" in refusal(client.post("/update_weights_from_disk", model_path=str(folder)))
        assert client.post("/update_weights_from_disk", model_path=str(moved)).is_success
        assert client.logprobs(ASK, model="x") == before
        client.post("/v1/unload_lora_adapter", lora_name="x")
        assert client.post("/update_weights_from_disk", model_path=str(folder)).is_success
        assert "another base model" in refusal(load(client, made.adapter))
        assert load(client, later).is_success


def test_a_plain_adapter_is_not_put_on_a_base_that_another_had_quantised(tiny, made, qlora):
    with running(tiny(NAME), allows_updates=True, lora_modules={"y": qlora}, **SMALL) as client:
        assert "unquantised" in refusal(load(client, made.adapter))


@pytest.mark.parametrize("changes", [{"base": 5}, {"base": {}}, {"base": [["weights", ""]]}, {"quantize": ["nf4"]}])
def test_damaged_settings(tiny, made, tmp_path, changes):
    refused(tiny(NAME), edited_copy(made.adapter, tmp_path / "adapter", "vltrain.json", **changes), "damaged")
