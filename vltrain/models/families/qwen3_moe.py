"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one."""

from typing import Any

from vltrain.models.families.qwen2_moe import LAYOUTS, with_experts
from vltrain.models.families.qwen3 import read_qwen3
from vltrain.models.family import Family
from vltrain.models.model import ModelConfig
from vltrain.models.reading import with_defaults


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    return ModelConfig(with_experts(read_qwen3(config, config.tie_word_embeddings), config, config.norm_topk_prob))


QWEN3_MOE = Family(_read, LAYOUTS, adapter_layout=1)
