"""A training pass on simulated GPUs gives one CPU process's loss and gradient, and waits only where it must."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from tests.support.simulated.host import on_simulated_gpus, simulated_gpu
from vltrain.checkpoint.adapters.lora import InitialValues, LoraSettings, attach_lora
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.data.items import Item
from vltrain.data.packing import Segment
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.models.model import Model
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.training.batching.example import Example
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.objective import Objective, Totals
from vltrain.training.tasks.sft import Supervised

CPU, LENGTHS, TOKENS = torch.device("cpu"), (13, 6), range(0, 300, 3)


def is_whole(name):
    """On every rank."""
    return "norm" in name or ".rows." in name


def record(length):
    tokens, rows = np.random.default_rng(length).integers(0, 300, length), np.arange(2, length - 1)
    segment = Segment(tokens, np.tile(np.arange(length), (3, 1)), rows)
    return Example(0, Item([], [tokens], [rows], False), [segment], tokens[rows + 1])


def pass_of(folder, lengths, card=None, mesh=SINGLE, dtype=torch.float32, **variant):
    """The loss, each gradient, and what the card was asked. LoRA, the norms and some tokens' rows train."""
    source, device = ModelFolder(folder), card.device if card else CPU
    weights, model = Weights(source, mesh), Model(source.config, mesh)
    settings = LoraSettings(8, 16, ("attention", "mlp", "experts"), 0, **variant)
    attach_lora(model, "language", source.family, settings)
    model.decoder.add_token_rows(TOKENS, TOKENS)
    initial = InitialValues(model, weights, settings, dtype, device)
    for name, _ in list(model.named_parameters()):
        value = initial(name)
        model.set_parameter(name, value + 0.01 * name.endswith("lora_b"), "lora_" in name or is_whole(name))
    objective, log = Objective(MediaEncoder(model, FeatureCache())), card.log if card else []
    log.clear()
    micro = replace(MicroBatch.of(list(map(record, lengths))), dropout_seed="0:1" if "dropout" in variant else None)
    loss, _ = objective.sums(micro, Supervised(), Totals())
    loss.backward()
    log = list(log)
    trained = {name: each.grad.float().cpu() for name, each in model.named_parameters() if each.requires_grad}
    return loss.item(), trained, log


@cache
def on_the_cpu(folder, **variant):
    return pass_of(folder, LENGTHS, **variant)[:2]


def waits_in(log):
    return [name for kind, name in log if kind == "wait"]


@pytest.mark.parametrize("divided", ["expert", "tensor"])
def test_two_cards(tiny, divided):
    def rank(card, group):
        if divided == "tensor":
            return pass_of(folder, LENGTHS, card, Mesh(tensor=group))
        return pass_of(folder, [LENGTHS[group.rank]], card, Mesh(data=group, expert=group))

    loss, gradients = on_the_cpu(folder := tiny("qwen3_moe"))
    losses, found, logs = zip(*on_simulated_gpus(rank, [1 << 30] * 2), strict=True)
    copies = 2 if divided == "tensor" else 1
    assert sum(losses) / copies == pytest.approx(loss, rel=1e-5)
    for name in filter(is_whole, gradients):
        torch.testing.assert_close((found[0][name] + found[1][name]) / copies, gradients[name], atol=1e-4, rtol=1e-4)
    # Each of the two MoE layers reads its row counts once.
    assert [len(waits_in(log)) for log in logs] == [2 * (divided == "expert")] * 2


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("wide-moe", {}),
        ("wide", {"dora": True, "dropout": 0.2}),
        pytest.param("wide", {"dora": True}, marks=pytest.mark.full),
        pytest.param("wide-moe", {"dropout": 0.2}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_bfloat16_keeps_the_rules_of_torch_s_fused_operators(tiny, name, variant):
    loss, gradients = on_the_cpu(folder := tiny(name), **variant)
    with simulated_gpu() as card:
        found, own, log = pass_of(folder, LENGTHS, card, dtype=torch.bfloat16, **variant)
    assert ("kernel", "_flash_attention_backward") in log and not waits_in(log)
    assert (("kernel", "_grouped_mm") in log) == ("moe" in name)
    assert found == pytest.approx(loss, rel=0.01)
    ours, exact = (torch.cat([each[name].flatten() for name in gradients]) for each in (own, gradients))
    assert (ours - exact).norm() < 0.1 * exact.norm()
