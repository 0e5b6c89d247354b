"""Loading and export go through one reversible name map, and a checkpoint's faults are named."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from tests.support.oracle import Oracle
from tests.support.ours import Ours, assert_all_close
from tests.support.ranks import run_ranks
from tests.support.samples import chat
from tests.support.tiny import MODELS, edited_copy
from vltrain import UserError
from vltrain.checkpoint.export import merged_tensors, write_export
from vltrain.parallel.mesh import SINGLE, Mesh

UP = "model.layers.1.mlp.up_proj.weight"


def reexported(folders):
    mesh = Mesh.over_world(dist.get_world_size()) if dist.is_initialized() else SINGLE
    return [dict(merged_tensors(ours.model, ours.weights)) for ours in (Ours(folder, mesh) for folder in folders)]


@pytest.mark.parametrize("ranks", [1, 4])
def test_load_then_export_is_bit_for_bit(tiny, ranks):
    """Four ranks copy the KV heads, and pad the vocabulary and the MLP."""
    folders = [tiny(name) for name in MODELS]
    exports = reexported(folders) if ranks == 1 else run_ranks(ranks, reexported, folders)[0]
    for folder, tensors in zip(folders, exports, strict=True):
        torch.testing.assert_close(tensors, load_file(folder / "model.safetensors"), rtol=0, atol=0)


def test_a_large_export_is_written_in_shards(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("vltrain.checkpoint.export.SHARD_BYTES", 50_000)
    ours, messages = Ours(tiny("llama")), chat(["Hi"], "Hello")
    write_export(tmp_path / "out", merged_tensors(ours.model, ours.weights), ours.weights.folder, torch.float32, {})
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    reopened = [*Ours(tmp_path / "out").packed([messages]), Oracle(tmp_path / "out").logits(messages)]
    assert_all_close(reopened, ours.packed([messages]) * 2, 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks {UP}"),
        ({"model.extra.weight": torch.zeros(2)}, "no use for model.extra.weight"),
        ({UP: torch.zeros(48, 70)}, rf"{UP} has shape \[48, 70\], but config.json calls for \[70, 48\]"),
        ({UP: torch.zeros(70, 48, dtype=torch.int8)}, f"{UP} is stored as I8"),
        ({"lm_head.weight": torch.zeros(331, 48)}, "ties lm_head.weight .* but the stored tensors differ"),
    ],
)
def test_a_wrong_tensor_is_named(tiny, tmp_path, changes, message):
    path = shutil.copytree(tiny("llama"), tmp_path / "model") / "model.safetensors"
    tensors = {**load_file(tiny("llama") / path.name), **changes}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(UserError, match=message):
        Ours(path.parent)


def test_a_cut_off_or_missing_file_is_named(tiny, tmp_path):
    path = shutil.copytree(tiny("llama"), tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is cut off"):
        Ours(path.parent)
    path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(UserError, match=r"model\.safetensors is missing"):
        Ours(path.parent)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu2"}, "hidden_act = 'relu2' is not implemented"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type = 'dynamic' is not implemented"),
        ({"attention_dropout": 0.1}, "attention_dropout = 0.1 is not implemented"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config is not implemented"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_an_unsupported_config_value_is_named(tiny, tmp_path, changes, message):
    with pytest.raises(UserError, match=f"config.json: .*{message}"):
        Ours(edited_copy(tiny("llama"), tmp_path / "model", **changes))


def test_an_export_of_a_later_format_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"format 2\. Upgrade"):
        Ours(edited_copy(tiny("llama"), tmp_path / "model", "vltrain.json", format=2))
