"""The bytes that one rank sends in a step, by ring collectives and with even routing."""

from typing import NamedTuple

from vltrain.layers.moe import MoEConfig
from vltrain.training.buckets import Buckets
from vltrain.training.sizing.setting import Setting


class Traffic(NamedTuple):
    tensor: float
    expert: float
    zero: float


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks


def plan_traffic(setting: Setting) -> Traffic:
    config, load, mesh, size = setting.folder.config, setting.load, setting.mesh, setting.dtype.itemsize
    decoder, passes = config.decoder, 3 if setting.recomputes else 2
    # Attention and the MLP each gather the rows and scatter a sum. The embedding and the head add five such halves.
    rows = load.tokens * decoder.width * (4 * passes * len(decoder.blocks) + 5)
    if config.tower and setting.skeleton.tower.group.size > 1:
        tower_passes = 1 if setting.recipe.tune.vision == "frozen" else passes
        rows += load.patches * config.tower.width * 4 * tower_passes * config.tower.depth
    chosen = sum(block.mlp.top_k for block in decoder.blocks if isinstance(block.mlp, MoEConfig))
    routed = load.tokens * decoder.width * chosen * 2 * passes

    stage, kept_whole, zero = setting.recipe.parallel.zero, Buckets.of(setting.skeleton).kept_whole, 0.0
    for each in setting.parameters:
        if stage == 3:  # gathered for each direction, and its gradient scattered
            times = load.micro_batches * (2 * (each.elements > kept_whole) + each.is_trained)
        else:  # the gradient is all-reduced, and the new weights are gathered
            times = each.is_trained * (2 * (load.micro_batches if stage == 2 else 1) + 1)
        zero += times * each.elements * _to_others(each.replicas)
    per_step = size * load.micro_batches
    return Traffic(
        per_step * rows * _to_others(mesh.tensor.size), per_step * routed * _to_others(mesh.expert.size), size * zero
    )
