"""What identifies a base model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models.oracle import Oracle
from vltrain.checkpoint.fingerprint import AS_STORED, fingerprint
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.quantisation.writing import write_quantised
from vltrain.models.heads import ScoreConfig


def digest(folder):
    return fingerprint(ModelFolder(folder), ())[AS_STORED]


@pytest.mark.parametrize("name", ["qwen2_moe", "qwen3_vl_moe", pytest.param("granitemoe", marks=pytest.mark.full)])
def test_other_shards_names_and_dtype_are_the_same_model(tiny, tmp_path, name):
    Oracle(tiny(name)).model.bfloat16().save_pretrained(tmp_path, max_shard_size="40KB", save_original_format=False)
    shards = [load_file(path) for path in tmp_path.glob("*.safetensors")]
    assert len(shards) > 1
    if name == "qwen2_moe":
        assert {key for shard in shards for key in shard} != load_file(tiny(name) / "model.safetensors").keys()
    assert digest(tmp_path) == digest(tiny(name))


def test_a_change_to_any_tensor_is_noticed(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    tensors, found = load_file(tiny("llama") / "model.safetensors"), {digest(folder)}
    for name, tensor in tensors.items():
        save_file({**tensors, name: tensor + 1e-3}, folder / "model.safetensors")
        found.add(digest(folder))
    assert len(found) == len(tensors) + 1


def test_a_run_s_head_is_no_part_of_it(tiny):
    folder = ModelFolder(tiny("qwen3"))
    assert fingerprint(folder.with_head(ScoreConfig(("a",), "reward"))) == fingerprint(folder)


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
def test_it_foretells_a_quantised_export(tiny, tmp_path, scheme):
    write_quantised(tmp_path / "out", source := ModelFolder(tiny("wide")), scheme, torch.bfloat16)
    assert digest(tmp_path / "out") == fingerprint(source)[scheme] != digest(tiny("wide"))


def test_stored_adapters_rely_on_this_value(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2_moe"), tmp_path / "model")
    tensors = sorted(load_file(tiny("qwen2_moe") / "model.safetensors").items())
    counted = {
        name: ((torch.arange(tensor.numel()) + number) % 251 / 64).view(tensor.shape)
        for number, (name, tensor) in enumerate(tensors)
    }
    save_file(counted, folder / "model.safetensors")
    assert digest(folder) == "1f206e15c762776201ca426c4fc848c1a612b6bc58701d545741a81f49a7cedd"
