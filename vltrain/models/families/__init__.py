"""The supported families, by the `model_type` of their config.json."""

from vltrain.models.families import (
    granitemoe,
    idefics3,
    llama,
    minicpmv,
    qwen2,
    qwen2_5_vl,
    qwen2_moe,
    qwen2_vl,
    qwen3,
    qwen3_moe,
    qwen3_vl,
    qwen3_vl_moe,
    smolvlm,
)
from vltrain.models.family import Family

FAMILIES: dict[str, Family] = {
    "granitemoe": granitemoe.GRANITE_MOE,
    "idefics3": idefics3.IDEFICS3,
    "llama": llama.LLAMA,
    "minicpmv": minicpmv.MINICPM_V,
    "qwen2": qwen2.QWEN2,
    "qwen2_5_vl": qwen2_5_vl.QWEN2_5_VL,
    "qwen2_moe": qwen2_moe.QWEN2_MOE,
    "qwen2_vl": qwen2_vl.QWEN2_VL,
    "qwen3": qwen3.QWEN3,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "qwen3_vl": qwen3_vl.QWEN3_VL,
    "qwen3_vl_moe": qwen3_vl_moe.QWEN3_VL_MOE,
    "smolvlm": smolvlm.SMOLVLM,
}
