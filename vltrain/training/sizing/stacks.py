"""The activations of a stack of transformer blocks."""

from typing import NamedTuple, cast

from torch import nn

from vltrain.layers.block import Block
from vltrain.layers.linear import Linear
from vltrain.layers.mlp import MLP
from vltrain.layers.moe import MoE


class Stack(NamedTuple):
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


def _block(block: Block) -> Stack:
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
        return Stack(kept, max(rows * 3 * max(inner, width), 3 * shared_inner) + 2 * width)
    columns, inner = _mlp_columns(mlp)
    return Stack(kept + columns, 3 * inner + 2 * width)


def stack_bytes(layers: nn.ModuleList, size: int, recomputes: bool, has_backward: bool = True) -> Stack:
    """`size` is the bytes of one column: an element of each row."""
    blocks = [_block(cast(Block, block)) for block in layers]
    first = cast(Block, layers[0])
    if not has_backward:
        return Stack(0, size * max(block.kept for block in blocks))
    if not recomputes:
        return Stack(size * sum(block.kept for block in blocks), size * max(block.passing for block in blocks))
    inputs = len(blocks) * len(first.attention_norm.weight) / first.attention.group.size
    return Stack(size * inputs, size * max(map(sum, blocks)))
