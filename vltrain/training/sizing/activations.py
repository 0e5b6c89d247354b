"""The bytes that one micro-batch's forward and backward passes hold."""

import math
from typing import NamedTuple, cast

from torch import nn

from vltrain.engine.media_encoder import patches_per_pass
from vltrain.layers.block import Block
from vltrain.layers.linear import Linear
from vltrain.layers.mlp import MLP
from vltrain.layers.moe import MoE
from vltrain.ops.cross_entropy import rows_per_chunk
from vltrain.training.sizing.setting import Setting


class _Stack(NamedTuple):
    kept: float  # from forward to backward
    passing: float  # more, while one layer is at work


def _kept_input(linear: Linear) -> int:
    """A frozen layer needs only its weight for the backward pass."""
    if linear.lora:
        return linear.inputs.local + len(linear.lora.groups) * linear.lora.rank
    return linear.inputs.local if linear.weight.requires_grad else 0


def _mlp_columns(mlp: MLP) -> tuple[int, int]:
    inner = mlp.down.inputs.local
    return _kept_input(mlp.up) + _kept_input(mlp.down) + inner * (1 + mlp.config.gated), inner


def _block(block: Block, setting: Setting) -> _Stack:
    """In elements for each token."""
    attention, mlp = block.attention, block.mlp
    width, size = len(block.attention_norm.weight), attention.config.head_size
    q, kv = attention.heads * size, attention.kv_heads * size
    kept = 2 * width / attention.group.size + _kept_input(attention.qkv if attention.fused else attention.q)
    kept += (q + 2 * kv) + (q + kv) + q  # the projections, q and k once turned, and the output
    if isinstance(mlp, MoE):
        rows, inner = mlp.config.top_k, mlp.expert_down.inputs.local
        shared, shared_inner = _mlp_columns(mlp.shared) if mlp.config.shared else (0, 0)
        kept += rows * (_kept_input(mlp.expert_up) + _kept_input(mlp.expert_down) + 2 * inner)
        kept += shared + width * bool(shared)
        return _Stack(kept, max(rows * 3 * max(inner, width), 3 * shared_inner) + 2 * width)
    columns, inner = _mlp_columns(mlp)
    return _Stack(kept + columns, 3 * inner + 2 * width)


def _layers(layers: nn.ModuleList, rows: int, setting: Setting, has_backward: bool) -> _Stack:
    blocks = [_block(cast(Block, block), setting) for block in layers]
    first, size = cast(Block, layers[0]), rows * setting.dtype.itemsize
    if not has_backward:
        return _Stack(0, size * max(block.kept for block in blocks))
    if not setting.recomputes:
        return _Stack(size * sum(block.kept for block in blocks), size * max(block.passing for block in blocks))
    inputs = len(blocks) * len(first.attention_norm.weight) / first.attention.group.size
    return _Stack(size * inputs, size * max(map(sum, blocks)))


def activation_bytes(setting: Setting) -> float:
    model, load, size = setting.skeleton, setting.load, setting.dtype.itemsize
    tower, pixels = _Stack(0, 0), 0
    if model.config.tower and load.patches:
        trains = setting.recipe.tune.vision != "frozen"
        patches = load.patches if trains else min(load.patches, patches_per_pass(setting.device))
        tower = _layers(model.tower.layers, patches, setting, trains)
        pixels = load.patches * math.prod(model.config.tower.patch_shape) * size
    decoder = _layers(model.decoder.layers, load.tokens, setting, True)
    columns = 1 if setting.recipe.scores else model.decoder.embedding.vocabulary.local
    logits = min(load.targets, rows_per_chunk(columns, setting.device.type)) * columns * size
    head = logits + 4 * load.tokens * model.config.decoder.width * size
    return pixels + tower.kept + max(tower.passing, decoder.kept + max(decoder.passing, head))
