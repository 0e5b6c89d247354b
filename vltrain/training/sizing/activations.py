"""The bytes that one micro-batch's forward and backward passes hold."""

import math

from vltrain.engine.media_encoder import patches_per_pass
from vltrain.ops.cross_entropy import rows_per_chunk
from vltrain.training.sizing.setting import Setting
from vltrain.training.sizing.stacks import Stack, stack_bytes


def activation_bytes(setting: Setting) -> float:
    model, load, size = setting.skeleton, setting.load, setting.dtype.itemsize
    tower, pixels = Stack(0, 0), 0
    if model.config.tower and load.patches:
        trains = setting.recipe.tune.vision != "frozen"
        patches = load.patches if trains else min(load.patches, patches_per_pass(setting.device))
        tower = stack_bytes(model.tower.layers, patches * size, setting.recomputes, trains)
        pixels = load.patches * math.prod(model.config.tower.patch_shape) * size
    decoder = stack_bytes(model.decoder.layers, load.tokens * size, setting.recomputes)
    columns = 1 if setting.recipe.scores else model.decoder.embedding.vocabulary.local
    logits = min(load.targets, rows_per_chunk(columns, setting.device.type)) * columns * size
    head = logits + 4 * load.tokens * model.config.decoder.width * size
    return pixels + tower.kept + max(tower.passing, decoder.kept + max(decoder.passing, head))
