"""The bytes that one micro-batch's forward and backward passes hold."""

import math
from typing import TYPE_CHECKING

from vltrain.models.media_encoder import patches_per_pass
from vltrain.ops.cross_entropy import rows_per_chunk
from vltrain.training.preflight.sizing.records import Load
from vltrain.training.preflight.sizing.stacks import Stack, stack_bytes

if TYPE_CHECKING:
    from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan


def pixel_bytes(execution: "ExecutionPlan", patches: float) -> float:
    tower = execution.folder.config.tower
    return patches * math.prod(tower.patch_shape) * execution.dtype.itemsize if tower else 0


def activation_bytes(execution: "ExecutionPlan", load: Load | None = None) -> float:
    """By default of the largest micro-batch."""
    config, load, size = execution.folder.config, load or execution.load, execution.dtype.itemsize
    tower, recomputed = Stack(0, 0), execution.recomputed_layers
    patches = load.patches if execution.trains_tower else min(load.patches, patches_per_pass(execution.device))
    if config.tower and patches:
        tower = stack_bytes(execution.tower_layers, patches, recomputed, execution.trains_tower)
    decoder = stack_bytes(execution.decoder_layers, load.tokens, recomputed)
    columns = 1 if execution.recipe.scores else execution.skeleton.decoder.embedding.vocabulary.local
    logits = min(load.targets, rows_per_chunk(columns, execution.device.type)) * columns * size
    head = logits + 4 * load.tokens * config.decoder.width * size
    balancing = 4 * load.tokens * config.experts * len(config.decoder.sparse_layers)
    in_decoder = decoder.kept + max(decoder.passing, head, balancing)
    return pixel_bytes(execution, patches) + tower.kept + max(tower.passing, in_decoder)
