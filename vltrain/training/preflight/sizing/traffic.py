"""The bytes that one rank sends in a step, by ring collectives and with even routing."""

from typing import TYPE_CHECKING, NamedTuple

from vltrain.layers.moe import MoEConfig
from vltrain.training.preflight.sizing.parameters import Held

if TYPE_CHECKING:
    from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan


class Traffic(NamedTuple):
    tensor: float
    expert: float
    zero: float


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks


def _passes(execution: "ExecutionPlan", layer: int) -> int:
    return 2 + (layer < execution.recomputed_layers)


def plan_traffic(execution: "ExecutionPlan") -> Traffic:
    config, share, mesh, size = execution.folder.config, execution.share, execution.mesh, execution.dtype.itemsize
    decoder, blocks = config.decoder, list(enumerate(config.decoder.blocks))
    # Attention and the MLP each gather the rows and scatter a sum. The embedding and the head add five such halves.
    rows = share.tokens * decoder.width * (4 * sum(_passes(execution, at) for at, _ in blocks) + 5)
    if config.tower and execution.skeleton.tower.group.size > 1:
        passes = sum(_passes(execution, at) if execution.trains_tower else 1 for at in range(config.tower.depth))
        rows += share.patches * config.tower.width * 4 * passes
    chosen = sum(block.mlp.top_k * _passes(execution, at) for at, block in blocks if isinstance(block.mlp, MoEConfig))
    routed = share.tokens * decoder.width * chosen * 2
    zero = sum(zero_traffic(execution, each) for each in execution.parameters)
    return Traffic(size * rows * _to_others(mesh.tensor.size), size * routed * _to_others(mesh.expert.size), zero)


def zero_traffic(execution: "ExecutionPlan", held: Held) -> float:
    stage, micro_batches = execution.recipe.parallel.zero, execution.share.micro_batches
    if stage == 3:  # gathered for each direction, and its gradient scattered
        times = micro_batches * (2 * (held.elements > execution.buckets.kept_whole) + held.is_trained)
    else:  # the gradient is all-reduced, and the new weights are gathered
        times = held.is_trained * (2 * (micro_batches if stage == 2 else 1) + 1)
    return times * held.copies * held.elements * execution.dtype.itemsize * _to_others(held.replicas)
