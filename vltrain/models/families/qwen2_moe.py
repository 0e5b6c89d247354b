"""Qwen2-MoE (Qwen1.5-MoE): routed experts beside a gated shared one, with dense layers among the sparse ones."""

from dataclasses import replace
from typing import Any

from vltrain.layers.mlp import MLPConfig
from vltrain.layers.moe import MoEConfig
from vltrain.models.decoder import DecoderConfig
from vltrain.models.families.llama import GATED_MLP, decoder_names
from vltrain.models.family import Family, nest
from vltrain.models.model import ModelConfig
from vltrain.models.reading import activation, read_decoder, with_defaults

_AROUND_EXPERTS = {
    "mlp.router": "mlp.gate",
    **nest("mlp.shared.", "mlp.shared_expert.", GATED_MLP),
    "mlp.shared_gate": "mlp.shared_expert_gate",
}
SEPARATE_EXPERTS = {**_AROUND_EXPERTS, **nest("mlp.expert_", "mlp.experts.#.", GATED_MLP)}
STACKED_EXPERTS = {
    **_AROUND_EXPERTS,
    "mlp.expert_gate.weight": "mlp.experts.gate_up_proj",
    "mlp.expert_up.weight": "mlp.experts.gate_up_proj",
    "mlp.expert_down.weight": "mlp.experts.down_proj",
}
LAYOUTS = (decoder_names(more_per_layer=SEPARATE_EXPERTS), decoder_names(more_per_layer=STACKED_EXPERTS))


def with_experts(dense: DecoderConfig, text: Any, renormalise: bool, shared: MLPConfig | None = None) -> DecoderConfig:
    def is_sparse(layer: int) -> bool:
        return (
            text.num_experts > 0 and layer not in text.mlp_only_layers and (layer + 1) % text.decoder_sparse_step == 0
        )

    experts = MoEConfig(
        text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size, activation(text), renormalise, shared
    )
    blocks = tuple(
        replace(block, mlp=experts) if is_sparse(layer) else block for layer, block in enumerate(dense.blocks)
    )
    return replace(dense, blocks=blocks, balancing_weight=text.router_aux_loss_coef)


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    dense = read_decoder(config, tied=config.tie_word_embeddings, qkv_bias=config.qkv_bias, output_bias=False)
    shared = MLPConfig(config.shared_expert_intermediate_size, activation(config), gated=True, bias=False)
    return ModelConfig(with_experts(dense, config, config.norm_topk_prob, shared))


QWEN2_MOE = Family(_read, LAYOUTS, adapter_layout=1)
