"""The activations of a stack of transformer blocks."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torch import nn

from vltrain.layers.block import Block, BlockConfig
from vltrain.layers.linear import Linear
from vltrain.layers.mlp import MLP
from vltrain.layers.moe import MoE


class Stack(NamedTuple):
    kept: float  # from forward to backward
    passing: float  # more, while one layer is at work


class Layer(NamedTuple):
    """In bytes for each token."""

    kept: float
    passing: float
    recomputed: float  # what is kept even if the layer is recomputed
    block: Block  # the first that is like it


def _kept_input(linear: Linear) -> int:
    """A frozen layer needs only its weight for the backward pass."""
    if linear.lora:
        return linear.inputs.local + len(linear.lora.groups) * linear.lora.rank
    return linear.inputs.local if linear.weight.requires_grad else 0


def _kept_results(block: Block) -> int:
    """The gradient of DoRA's magnitude needs a layer's result as it was before it was scaled."""
    return sum(each.shape[-2] for each in block.modules() if isinstance(each, Linear) and each.lora and each.lora.dora)


def _mlp_columns(mlp: MLP) -> tuple[int, int]:
    inner = mlp.down.inputs.local
    return _kept_input(mlp.up) + _kept_input(mlp.down) + inner * (1 + mlp.config.gated), inner


def _layer(block: Block, size: int, is_gpu: bool) -> Layer:
    mlp, width, ranks = block.mlp, block.width, block.group.size
    inputs = width / ranks  # of each norm, whose rows sequence parallelism divides
    kept = 2 * inputs + _kept_input(block.mixer.input_projection) + block.config.mixer.activations(ranks).kept
    kept += _kept_results(block)
    if isinstance(mlp, MoE):
        rows, inner = mlp.config.top_k, mlp.expert_down.inputs.local
        shared, shared_inner = _mlp_columns(mlp.shared) if mlp.config.shared else (0, 0)
        kept += rows * (_kept_input(mlp.expert_up) + _kept_input(mlp.expert_down) + 2 * inner)
        kept += shared + width * bool(shared)
        # Unless rows travel to other ranks, the experts keep the layer's one input in place of a row for each choice.
        has_rows = bool(_kept_input(mlp.expert_up))
        if has_rows and mlp.experts.group.size == 1:
            kept -= width * (rows - 1 + bool(shared and _kept_input(mlp.shared.up)))
        # The experts' results, or their input's gradient. A GPU's matmuls read the other wide rows where they lie.
        drops = any(each.lora and each.lora.dropout for each in (mlp.expert_up, mlp.expert_down))
        in_place = is_gpu and not (drops or mlp.expert_up.weight.requires_grad)
        wide = 3 if mlp.experts.group.size > 1 else 1 if in_place else 2
        passing = max(rows * max(wide * width + 2 * inner, 3 * inner), 3 * shared_inner) + 2 * width
        routing = 4 * mlp.config.experts + (8 + 4 * drops) * rows  # for the balancing loss, and dropout's keys
        return Layer(size * kept + routing, size * passing, size * inputs + routing, block)
    columns, inner = _mlp_columns(mlp)
    return Layer(size * (kept + columns), size * (3 * inner + 2 * width), size * inputs, block)


def layers_of(blocks: nn.ModuleList, size: int, is_gpu: bool) -> list[Layer]:
    """`size` is the bytes of an element. Layers that are alike are one object."""
    distinct: dict[tuple[BlockConfig, str], Layer] = {}
    layers = []
    for block in cast(Sequence[Block], blocks):
        # An adapter that a run starts from may adapt only some layers.
        key = block.config, repr([each.lora for each in block.modules() if isinstance(each, Linear)])
        if key not in distinct:
            distinct[key] = _layer(block, size, is_gpu)
        layers.append(distinct[key])
    return layers


def stack_bytes(layers: Sequence[Layer], tokens: float, recomputed: int, has_backward: bool = True) -> Stack:
    """The first `recomputed` layers are run again in the backward pass, when the later ones have let go of theirs."""
    if not has_backward:
        return Stack(0, tokens * max(layer.kept for layer in layers))
    early, late = layers[:recomputed], layers[recomputed:]
    freed = sum(layer.kept for layer in late)
    again = [layer.kept - layer.recomputed + layer.passing - freed for layer in early]
    passing = max([*again, *(layer.passing for layer in late)])
    return Stack(tokens * (freed + sum(layer.recomputed for layer in early)), tokens * passing)
