"""Qwen2-VL: a rotary tower at native resolution, a patch merger, and a Qwen2 decoder with three position axes."""

from typing import Any

from vltrain.errors import UserError
from vltrain.layers.attention import AttentionConfig
from vltrain.layers.block import BlockConfig
from vltrain.layers.mlp import MLPConfig
from vltrain.layers.norm import NormConfig
from vltrain.layers.rotary import Rotary, base_frequencies
from vltrain.models.connectors import MergerConfig
from vltrain.models.decoder import DecoderConfig
from vltrain.models.families.llama import decoder_names
from vltrain.models.families.qwen2 import read_qwen2
from vltrain.models.family import Family, Names, nest
from vltrain.models.model import ModelConfig
from vltrain.models.reading import activation, require, with_defaults, with_position_axes
from vltrain.models.tower import TowerConfig

LAYER_NORM = NormConfig("layer", 1e-6)


def tower_names(prefix: str, mlp: Names) -> Names:
    layer = {
        "attention_norm": "norm1",
        **nest("attention.", "attn.", {"q": "qkv", "k": "qkv", "v": "qkv", "output": "proj"}),
        "mlp_norm": "norm2",
        **nest("mlp.", "mlp.", mlp),
    }
    names = {"patch": "patch_embed.proj", "table": "pos_embed", **nest("layers.#.", "blocks.#.", layer)}
    return nest("tower.", prefix, names)


def layouts(mlp: Names) -> tuple[Names, ...]:
    """As published, and as transformers has named its modules since version 4.52."""
    merger = {"norm": "ln_q", "project.up": "mlp.0", "project.down": "mlp.2"}
    return tuple(
        {**tower_names(vision, mlp), **nest("connector.last.", f"{vision}merger.", merger), **decoder_names(text)}
        for vision, text in (("visual.", "model."), ("model.visual.", "model.language_model."))
    )


def read_tower(vision: Any, width: int, mlp: MLPConfig, norm: NormConfig) -> TowerConfig:
    """Half of each head turns with a patch's row, and half with its column."""
    rope = getattr(vision, "rope_parameters", None) or {}
    require("vision_config.rope_type", rope.get("rope_type"), "axial", "default", None)
    require("in_channels", vision.in_channels, 3)
    heads, head_size = vision.num_heads, width // vision.num_heads
    frequencies = tuple(base_frequencies(rope.get("rope_theta", 10000.0), head_size // 2).tolist())
    rotary = Rotary(frequencies * 2, (0,) * len(frequencies) + (1,) * len(frequencies))
    return TowerConfig(
        width=width,
        depth=vision.depth,
        block=BlockConfig(AttentionConfig(heads, heads, head_size, qkv_bias=True, output_bias=True), mlp, norm, rotary),
        patch_shape=(3, vision.temporal_patch_size, vision.patch_size, vision.patch_size),
        patch_bias=False,
        merge=vision.spatial_merge_size,
    )


def read_text(config: Any) -> DecoderConfig:
    """Time, row and column each turn one section of the frequencies."""
    decoder, rope = read_qwen2(config.text_config, config.tie_word_embeddings), config.text_config.rope_parameters
    require("mrope_interleaved", rope.get("mrope_interleaved"), False, None)
    sections = rope.get("mrope_section", [16, 24, 24])

    def axes_for(pairs: int) -> tuple[int, ...]:
        if len(sections) != 3 or sum(sections) != pairs:
            raise UserError(f"mrope_section = {sections} must be three numbers that add up to half a head, {pairs}.")
        return tuple(axis for axis, size in enumerate(sections) for _ in range(size))

    return with_position_axes(decoder, axes_for)


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    vision = config.vision_config
    mlp = MLPConfig(int(vision.embed_dim * vision.mlp_ratio), activation(vision), gated=False, bias=True)
    return ModelConfig(
        read_text(config), read_tower(vision, vision.embed_dim, mlp, LAYER_NORM), MergerConfig(LAYER_NORM)
    )


QWEN2_VL = Family(_read, layouts({"up": "fc1", "down": "fc2"}), "qwen2_vl", adapter_layout=1)
