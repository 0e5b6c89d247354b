"""Qwen3-VL: learned positions in the tower, features from its inner layers too (deepstack), and interleaved M-RoPE."""

from dataclasses import replace
from math import isqrt
from typing import Any

import torch
from torch import Tensor

from vltrain.layers.mlp import MLPConfig
from vltrain.models.connectors import MergerConfig
from vltrain.models.families.llama import decoder_names
from vltrain.models.families.qwen2_vl import LAYER_NORM, read_tower, tower_names
from vltrain.models.families.qwen3 import read_qwen3
from vltrain.models.family import Family, Names, nest
from vltrain.models.model import ModelConfig
from vltrain.models.reading import activation, require, with_defaults, with_position_axes
from vltrain.models.tower import PositionTable


def names(more_per_layer: Names | None = None) -> Names:
    mlp = {"up": "linear_fc1", "down": "linear_fc2"}
    merger = {"norm": "norm", **nest("project.", "", mlp)}
    return {
        **tower_names("model.visual.", mlp),
        **nest("connector.last.", "model.visual.merger.", merger),
        **nest("connector.taps.#.", "model.visual.deepstack_merger_list.#.", merger),
        **decoder_names("model.language_model.", more_per_layer=more_per_layer),
    }


def _bilinear(patches: int, side: int) -> tuple[Tensor, Tensor]:
    places = torch.linspace(0, side - 1, patches)
    below, fraction = places.long(), places.frac()
    return torch.stack([below, (below + 1).clamp(max=side - 1)], 1), torch.stack([1 - fraction, fraction], 1)


def read_qwen3_vl(config: Any) -> ModelConfig:
    vision, rope = config.vision_config, config.text_config.rope_parameters
    mlp = MLPConfig(vision.intermediate_size, activation(vision), gated=False, bias=True)
    tower = replace(
        read_tower(vision, vision.hidden_size, mlp, LAYER_NORM),
        patch_bias=True,
        table=PositionTable(isqrt(vision.num_position_embeddings), _bilinear),
        taps=tuple(
            require("deepstack_visual_indexes", tap, *range(vision.depth)) for tap in vision.deepstack_visual_indexes
        ),
    )
    decoder = read_qwen3(config.text_config, config.tie_word_embeddings)
    require("mrope_interleaved", rope.get("mrope_interleaved"), True, None)
    sections = rope.get("mrope_section", [24, 20, 20])

    def axes_for(pairs: int) -> tuple[int, ...]:
        """The axes take turns until row and column have had their sections; time takes the rest."""
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))

    return ModelConfig(with_position_axes(decoder, axes_for), tower, MergerConfig(LAYER_NORM))


QWEN3_VL = Family(lambda raw: read_qwen3_vl(with_defaults(raw)), (names(),), "qwen3_vl")
