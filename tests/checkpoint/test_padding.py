"""Widths are padded for fast matmuls in memory alone: no result and no file shows it."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoint.quantisation.test_quantising import quantised_oracle
from tests.support.models import tiny
from tests.support.models.oracle import Oracle
from tests.support.models.ours import Ours, assert_all_close
from tests.support.runs import FULL, LORA, assert_same_update, plain_loop, recipe_for, run, run_each
from tests.support.samples import conversations, write_records
from vltrain.checkpoint.adapters.lora import LoraSettings
from vltrain.checkpoint.adapters.reading import StoredAdapter
from vltrain.checkpoint.adapters.writing import make_adapter
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.runs.state import Fragment, write_state
from vltrain.parallel.mesh import SINGLE, Group
from vltrain.parallel.shards import Split
from vltrain.training.tuning.parameters import trainable_skeleton

RECORDS = conversations(with_images=True)[:3]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The tower, the experts and the vocabulary are ragged, both whole and halved."""
    tower = {**tiny.QWEN3_TOWER, "depth": 2, "intermediate_size": 515}
    text = {**tiny.QWEN3_TEXT, **tiny.EXPERTS, "moe_intermediate_size": 522, "vocab_size": 531}
    with patch.dict(tiny.WIDE_MODELS, ragged=lambda: tiny.qwen_vl("Qwen3VLMoe", tower, text)):
        return tiny.build("ragged", tmp_path_factory.mktemp("ragged"))


@given(st.integers(1, 200_000), st.integers(1, 8))
def test_aligned_slices_hold_what_plain_ones_do(size, ranks):
    for rank in range(ranks):
        plain, aligned = (Split(size, Group(rank, ranks), aligned=each) for each in (False, True))
        assert (aligned.start, aligned.held) == (plain.start, plain.held)
        assert 0 <= aligned.local - plain.local < 16 and (aligned.local % 16 == 0 or plain.local < 256)


def test_padded_logits_are_cut_off():
    logits = torch.arange(2 * 151680).view(2, -1)
    assert Split(151666, aligned=True).gather(logits, -1).equal(logits[:, :151666])


def test_loading_and_exporting(model):
    ours, oracle = Ours(model), Oracle(model)
    assert ours.model.tower.layers[0].mlp.down.shape == (24, 528)
    assert ours.model.decoder.layers[0].mlp.expert_up.shape == (5, 2 * 528, 48)
    assert_all_close(ours.paged(RECORDS), list(map(oracle.logits, RECORDS)), 1e-4)
    assert all(tensor.equal(ours.weights.read(name)) for name, tensor in ours.exported().items())


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
def test_quantised_weights(model, scheme):
    expected = list(map(quantised_oracle(model, scheme).logits, RECORDS))
    assert_all_close(Ours(model, quantisation=scheme).packed(RECORDS), expected, 1e-4)


@pytest.mark.full_except("tune1")
@pytest.mark.parametrize("tune", [FULL, LORA])
def test_checkpoints_and_adapters_are_those_of_the_unpadded_model(model, tmp_path, tune):
    def saved(target):
        folder, values, generator = ModelFolder(model), {}, torch.Generator().manual_seed(0)
        skeleton = trainable_skeleton(folder, recipe_for("m", "d", "o", tune=tune), SINGLE)
        for name, blank in skeleton.named_parameters():
            values[name] = torch.full(blank.shape, torch.nan)
            for placement in skeleton.placements(name):
                values[name][placement.in_local.slices] = torch.randn(placement.shape, generator=generator)
        make_adapter(skeleton, Weights(folder), LoraSettings(4, 12, (), 0), values.get).write(target, {})
        write_state(
            target / "state", skeleton, [Fragment(name, 0, [each.view(-1)] * 3) for name, each in values.items()]
        )
        return {path.name: path.read_bytes() for path in target.iterdir()}, sum(map(torch.numel, values.values()))

    files, elements = saved(tmp_path / "padded")
    with patch("vltrain.parallel.shards._ALIGNMENT", 1):
        plain_files, fewer = saved(tmp_path / "plain")
    assert fewer < elements and [name for name in files if files[name] != plain_files[name]] == []
    assert b"weight/decoder.layers.0.attention.k_norm.weight[0:16]" in files["state"]


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_training_and_its_adapter(model, tmp_path, ranks):
    data, layout = write_records(tmp_path / "train.jsonl", RECORDS), {"tensor": ranks}
    still = run(recipe_for(model, data, tmp_path / "still", tune=LORA, train={"lr": 0, "steps": 1}))
    tunes = {"lora": LORA, "full": FULL} if ranks > 1 else {"lora": LORA}
    recipes = [recipe_for(model, data, tmp_path / name, tune=tune, parallel=layout) for name, tune in tunes.items()]
    finished = run_each(recipes, ranks)
    for each, adapter in zip(finished, [still.adapter, None], strict=False):
        assert_same_update(each, model, plain_loop(model, RECORDS, adapter))
    ours = Ours(model)
    ours.model = StoredAdapter(str(finished[0].adapter), ours.weights.folder).over(ours.model)
    assert_all_close(ours.packed(RECORDS), list(map(Oracle(finished[0].export).logits, RECORDS)), 1e-4)
