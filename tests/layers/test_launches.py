"""Budgets for what one layer starts on an H100: torch's operators that do work there, and Triton's kernels."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from vltrain.layers.attention import AttentionConfig
from vltrain.layers.block import Block, BlockConfig
from vltrain.layers.contexts import PackedContext
from vltrain.layers.dropout import DropoutKeys
from vltrain.layers.linear import Linear, Lora
from vltrain.layers.mlp import MLPConfig
from vltrain.layers.moe import MoEConfig, Routing, balance
from vltrain.layers.norm import NormConfig
from vltrain.layers.rotary import Rotation
from vltrain.ops.backends import KERNELS
from vltrain.ops.gpu import launching
from vltrain.ops.kernels import Kernels, Pick, using
from vltrain.parallel.mesh import ALONE, Group, Mesh
from vltrain.parallel.sequence import TensorParallel

META, DTYPE, TOKENS, RMS = torch.device("meta"), torch.bfloat16, 4096, NormConfig("rms", 1e-6)
BLOCKS = {  # of Qwen2.5-VL-7B and Qwen3-VL-30B-A3B
    "dense": (BlockConfig(AttentionConfig(28, 4, 128, True, False), MLPConfig(18944, "silu", True, False), RMS), 3584),
    "moe": (
        BlockConfig(AttentionConfig(32, 4, 128, False, False, RMS), MoEConfig(128, 8, 768, "silu", True), RMS),
        2048,
    ),
}
TARGETS = {"lora": ("attention", "mlp", "experts"), "attention": ("attention",), "full": (), "frozen": ()}


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        if not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
        return result

    def of(self, work):
        """What it gives, and the names of what it starts."""
        backends = {"matmul": "reference", "attention": "torch", "grouped_matmul": "torch"}
        self.names = names = []
        with ExitStack() as stack:
            stack.enter_context(using(Kernels(META, DTYPE, {n: Pick(backends.get(n, "triton"), "") for n in KERNELS})))
            stack.enter_context(
                patch.object(launching, "launch", lambda kernel, *_, **__: names.append(kernel.__name__))
            )
            stack.enter_context(patch("torch.distributed.all_to_all_single", lambda *_: names.append("all_to_all")))
            stack.enter_context(patch("vltrain.parallel.dispatch._row_counts", lambda *_: [[TOKENS] * 8] * 2))
            with self:
                return work(), names


def blank(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device=META)


def block_of(kind, tuning, expert_ranks=1, **variant):
    with META:
        block = Block(*BLOCKS[kind], 0, Mesh(expert=Group(0, expert_ranks)))
    for linear in (each for each in block.modules() if isinstance(each, Linear)):
        if linear.lora_target in TARGETS[tuning]:
            linear.add_lora(Lora([[part] for part in linear.outputs], 16, [2.0] * len(linear.outputs), **variant))
    for module in block.modules():
        for name, each in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(blank(*each.shape), tuning == "full" or "lora" in name))
    return block


def forward_of(block, tokens=TOKENS, recompute=False, lora=()):
    x, table = blank(tokens, len(block.mlp_norm.weight)).requires_grad_(), blank(tokens, 64, dtype=torch.float32)
    (context := PackedContext([tokens])).attend(*blank(3, tokens, 1, 8), layer=0, scale=1, window=None)  # its uploads
    return lambda: block(x, TensorParallel(ALONE), Rotation(table, table), context, lora, recompute)


@pytest.mark.parametrize(
    ("kind", "tuning", "expert_ranks", "forward", "backward"),
    [
        ("dense", "lora", 1, 18, 25),
        ("dense", "full", 1, 10, 18),
        ("moe", "attention", 1, 19, 21),
        ("moe", "lora", 1, 21, 27),
        ("moe", "full", 1, 15, 26),
        ("moe", "lora", 8, 34, 33),
    ],
)
def test_a_training_layer_keeps_to_its_launches(kind, tuning, expert_ranks, forward, backward):
    (y, routing), there = Launches().of(forward_of(block_of(kind, tuning, expert_ranks)))
    outputs = [y, routing.probabilities] if routing else [y]
    _, back = Launches().of(lambda: torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs]))
    assert len(there) <= forward, there
    assert len(back) <= backward, back


@pytest.mark.parametrize(
    ("variant", "forward", "backward"),
    [({}, 18, 25), ({"dropout": 0.1}, 30, 47), ({"dora": True}, 22, 41), ({"dropout": 0.1, "dora": True}, 64, 78)],
    ids=str,
)
def test_lora_s_variants_keep_to_their_launches(variant, forward, backward):
    run = forward_of(block_of("dense", "lora", **variant), lora=DropoutKeys(blank(TOKENS, dtype=torch.int32)))
    Launches().of(run)  # a step's first micro-batch also computes DoRA's norms
    (y, _), there = Launches().of(run)
    _, back = Launches().of(lambda: y.backward(torch.empty_like(y)))
    assert len(there) <= forward, there
    assert len(back) <= backward, back


@pytest.mark.parametrize(
    ("kind", "tuning", "skipped"), [("dense", "full", 1), ("dense", "lora", 2), ("moe", "lora", 2)]
)
def test_recomputing_leaves_out_the_last_matmul(kind, tuning, skipped):
    def launches(recompute):
        def both_ways():
            y, _ = forward()
            y.backward(torch.empty_like(y))

        forward = forward_of(block_of(kind, tuning), recompute=recompute)
        return len(Launches().of(both_ways)[1])

    forward = len(Launches().of(forward_of(block_of(kind, tuning)))[1])
    assert launches(True) == launches(False) + forward - skipped


@pytest.mark.parametrize(("kind", "budget"), [("dense", 10), ("moe", 14)])
def test_a_serving_layer_keeps_to_its_launches(kind, budget):
    with torch.no_grad():
        _, names = Launches().of(forward_of(block_of(kind, "frozen"), 8))
    assert len(names) <= budget, names


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_no_copy_of_a_token_is_kept_for_each_of_its_experts(tuning):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
        Launches().of(forward_of(block_of("moe", tuning)))
    assert (8 * TOKENS, 2 * 768) in kept and (8 * TOKENS, 2048) not in kept


def test_the_balancing_loss_takes_a_launch_each_way_for_a_layer_and_none_for_a_record():
    def launches(layers, records):
        chosen = blank(TOKENS, 8, dtype=torch.int64)
        routings = [Routing(blank(TOKENS, 128, dtype=torch.float32).requires_grad_(), chosen) for _ in range(layers)]
        return len(Launches().of(lambda: balance(routings, [TOKENS // records] * records).loss.backward())[1])

    assert launches(2, 2) == launches(2, 64) == launches(48, 2) - 2 * 46 <= 30
