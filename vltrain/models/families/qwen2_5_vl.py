"""Qwen2.5-VL: Qwen2-VL with a gated, RMS-normed tower whose attention is mostly within windows."""

from dataclasses import replace
from typing import Any

from vltrain.errors import UserError
from vltrain.layers.mlp import MLPConfig
from vltrain.layers.norm import NormConfig
from vltrain.models.connectors import MergerConfig
from vltrain.models.families.llama import GATED_MLP
from vltrain.models.families.qwen2_vl import layouts, read_text, read_tower
from vltrain.models.family import Family
from vltrain.models.model import ModelConfig
from vltrain.models.reading import activation, with_defaults


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    vision, norm = config.vision_config, NormConfig("rms", 1e-6)
    mlp = MLPConfig(vision.intermediate_size, activation(vision), gated=True, bias=True)
    tower = read_tower(vision, vision.hidden_size, mlp, norm)
    window = vision.window_size // vision.patch_size // tower.merge * tower.merge  # whole merged squares
    if not window:
        raise UserError(f"window_size = {vision.window_size} is smaller than one merged square of patches.")
    tower = replace(tower, window=window, unwindowed_layers=tuple(vision.fullatt_block_indexes))
    return ModelConfig(read_text(config), tower, MergerConfig(norm))


QWEN2_5_VL = Family(_read, layouts(GATED_MLP), "qwen2_5_vl", adapter_layout=1)
