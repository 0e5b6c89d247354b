"""The bytes that one rank sends in a step, by ring collectives and with even routing."""

from typing import TYPE_CHECKING, NamedTuple

from vltrain.layers.moe import MoEConfig
from vltrain.training.preflight.sizing.parameters import Held

if TYPE_CHECKING:
    from vltrain.training.preflight.sizing.setting import Setting


class Traffic(NamedTuple):
    tensor: float
    expert: float
    zero: float


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks


def _passes(setting: "Setting", layer: int) -> int:
    return 2 + (layer < setting.recomputed_layers)


def plan_traffic(setting: "Setting") -> Traffic:
    config, share, mesh, size = setting.folder.config, setting.share, setting.mesh, setting.dtype.itemsize
    decoder, blocks = config.decoder, list(enumerate(config.decoder.blocks))
    # Attention and the MLP each gather the rows and scatter a sum. The embedding and the head add five such halves.
    rows = share.tokens * decoder.width * (4 * sum(_passes(setting, at) for at, _ in blocks) + 5)
    if config.tower and setting.skeleton.tower.group.size > 1:
        passes = sum(_passes(setting, at) if setting.trains_tower else 1 for at in range(config.tower.depth))
        rows += share.patches * config.tower.width * 4 * passes
    chosen = sum(block.mlp.top_k * _passes(setting, at) for at, block in blocks if isinstance(block.mlp, MoEConfig))
    routed = share.tokens * decoder.width * chosen * 2
    zero = sum(zero_traffic(setting, each) for each in setting.parameters)
    return Traffic(size * rows * _to_others(mesh.tensor.size), size * routed * _to_others(mesh.expert.size), zero)


def zero_traffic(setting: "Setting", held: Held) -> float:
    stage, micro_batches = setting.recipe.parallel.zero, setting.share.micro_batches
    if stage == 3:  # gathered for each direction, and its gradient scattered
        times = micro_batches * (2 * (held.elements > setting.buckets.kept_whole) + held.is_trained)
    else:  # the gradient is all-reduced, and the new weights are gathered
        times = held.is_trained * (2 * (micro_batches if stage == 2 else 1) + 1)
    return times * held.copies * held.elements * setting.dtype.itemsize * _to_others(held.replicas)
