"""Idefics3 and SmolVLM: a SigLIP tower, a pixel shuffle with one projection, and a Llama decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vltrain.layers.attention import AttentionConfig
from vltrain.layers.block import BlockConfig
from vltrain.layers.mlp import MLPConfig
from vltrain.layers.norm import NormConfig
from vltrain.models.families.llama import QKV, decoder_names, read_llama
from vltrain.models.family import Family, Names, nest
from vltrain.models.model import ModelConfig
from vltrain.models.reading import activation, require, require_off, with_defaults
from vltrain.models.tower import PositionTable, TowerConfig


def siglip_names(prefix: str) -> Names:
    layer = {
        "attention_norm": "layer_norm1",
        **nest("attention.", "self_attn.", {**QKV, "output": "out_proj"}),
        "mlp_norm": "layer_norm2",
        "mlp.up": "mlp.fc1",
        "mlp.down": "mlp.fc2",
    }
    names = {
        "patch": "embeddings.patch_embedding",
        "table": "embeddings.position_embedding",
        **nest("layers.#.", "encoder.layers.#.", layer),
        "norm": "post_layernorm",
    }
    return nest("tower.", prefix, names)


def read_siglip(vision: Any, merge: int, fractions: Callable[[int], Tensor]) -> TowerConfig:
    """`fractions(n)` places n patches along an axis of length 1. Its rounding decides which table line each gets."""

    def buckets(patches: int, side: int) -> tuple[Tensor, Tensor]:
        lines = torch.bucketize(fractions(patches), torch.arange(1 / side, 1.0, 1 / side), right=True)
        return lines[:, None], torch.ones(patches, 1)

    heads, patch = vision.num_attention_heads, vision.patch_size
    block = BlockConfig(
        AttentionConfig(heads, heads, vision.hidden_size // heads, qkv_bias=True, output_bias=True),
        MLPConfig(vision.intermediate_size, activation(vision), gated=False, bias=True),
        NormConfig("layer", vision.layer_norm_eps),
    )
    return TowerConfig(
        width=vision.hidden_size,
        depth=vision.num_hidden_layers,
        block=block,
        patch_shape=(require("num_channels", vision.num_channels, 3), patch, patch),
        patch_bias=True,
        merge=merge,
        table=PositionTable(vision.image_size // patch, buckets),
        final_norm=True,
    )


def _fractions(patches: int) -> Tensor:
    return torch.arange(patches, dtype=torch.float32) * (1.0 / torch.tensor(patches))


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    require("text_config.model_type", config.text_config.model_type, "llama")
    require_off(config.text_config, "use_resampler")
    return ModelConfig(
        read_llama(config.text_config, config.tie_word_embeddings),
        read_siglip(config.vision_config, config.scale_factor, _fractions),
    )


_NAMES = {
    **siglip_names("model.vision_model."),
    "connector.last.project": "model.connector.modality_projection.proj",
    **decoder_names("model.text_model."),
}

IDEFICS3 = Family(_read, (_NAMES,), "idefics3")
