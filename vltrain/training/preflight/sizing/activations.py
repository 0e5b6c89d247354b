"""The bytes that one micro-batch's forward and backward passes hold."""

import math
from typing import TYPE_CHECKING

from vltrain.models.media_encoder import patches_per_pass
from vltrain.ops.cross_entropy import rows_per_chunk
from vltrain.training.preflight.sizing.records import Load
from vltrain.training.preflight.sizing.stacks import Stack, stack_bytes

if TYPE_CHECKING:
    from vltrain.training.preflight.sizing.setting import Setting


def pixel_bytes(setting: "Setting", patches: float) -> float:
    tower = setting.folder.config.tower
    return patches * math.prod(tower.patch_shape) * setting.dtype.itemsize if tower else 0


def activation_bytes(setting: "Setting", load: Load | None = None) -> float:
    """By default of the largest micro-batch."""
    config, load, size = setting.folder.config, load or setting.load, setting.dtype.itemsize
    tower, recomputed = Stack(0, 0), setting.recomputed_layers
    patches = load.patches if setting.trains_tower else min(load.patches, patches_per_pass(setting.device))
    if config.tower and patches:
        tower = stack_bytes(setting.tower_layers, patches, recomputed, setting.trains_tower)
    decoder = stack_bytes(setting.decoder_layers, load.tokens, recomputed)
    columns = 1 if setting.recipe.scores else setting.skeleton.decoder.embedding.vocabulary.local
    logits = min(load.targets, rows_per_chunk(columns, setting.device.type)) * columns * size
    head = logits + 4 * load.tokens * config.decoder.width * size
    balancing = 4 * load.tokens * config.experts * len(config.decoder.sparse_layers)
    in_decoder = decoder.kept + max(decoder.passing, head, balancing)
    return pixel_bytes(setting, patches) + tower.kept + max(tower.passing, in_decoder)
