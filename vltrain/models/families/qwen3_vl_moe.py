"""Qwen3-VL-MoE: Qwen3-VL with Qwen3-MoE's experts, always renormalised."""

from dataclasses import replace
from typing import Any

from vltrain.models.families.qwen2_moe import SEPARATE_EXPERTS, STACKED_EXPERTS, with_experts
from vltrain.models.families.qwen3_vl import names, read_qwen3_vl
from vltrain.models.family import Family, Transposed
from vltrain.models.model import ModelConfig
from vltrain.models.reading import require, with_defaults


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    require("norm_topk_prob", getattr(config.text_config, "norm_topk_prob", True), True)
    dense = read_qwen3_vl(config)
    return replace(dense, decoder=with_experts(dense.decoder, config.text_config, renormalise=True))


# Published as [experts, in, out]; transformers 5 saves [experts, out, in] under the same names.
# Quantisers store each expert apart.
_TRANSPOSED = {
    ours: Transposed(theirs) if ".experts." in theirs else theirs for ours, theirs in STACKED_EXPERTS.items()
}

QWEN3_VL_MOE = Family(
    _read, (names(_TRANSPOSED), names(STACKED_EXPERTS), names(SEPARATE_EXPERTS)), "qwen3_vl", adapter_layout=1
)
