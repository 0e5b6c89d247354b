"""GraniteMoE: experts in every layer, and four multipliers."""

from dataclasses import replace
from typing import Any

from vltrain.layers.moe import MoEConfig
from vltrain.models.families.llama import decoder_names
from vltrain.models.family import Family, Names, nest
from vltrain.models.model import ModelConfig
from vltrain.models.reading import activation, read_decoder, with_defaults


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    tied, bias = config.tie_word_embeddings, config.attention_bias
    dense = read_decoder(
        config, tied=tied, qkv_bias=bias, output_bias=bias, attention_scale=config.attention_multiplier
    )
    # Its softmax over the top k equals a softmax over all experts, renormalised.
    experts = MoEConfig(
        config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, activation(config), True
    )
    blocks = tuple(replace(block, mlp=experts, residual_scale=config.residual_multiplier) for block in dense.blocks)
    return ModelConfig(
        replace(
            dense,
            blocks=blocks,
            embedding_scale=config.embedding_multiplier,
            logit_scale=1 / config.logits_scaling,
            balancing_weight=config.router_aux_loss_coef,
        )
    )


def _names(router: str, gate_and_up: str, down: str) -> Names:
    experts = {
        "router": router,
        "expert_gate.weight": gate_and_up,
        "expert_up.weight": gate_and_up,
        "expert_down.weight": down,
    }
    return decoder_names(more_per_layer=nest("mlp.", "block_sparse_moe.", experts))


_LAYOUTS = (
    _names("router.layer", "input_linear.weight", "output_linear.weight"),
    _names("router", "experts.gate_up_proj", "experts.down_proj"),
)

GRANITE_MOE = Family(_read, _LAYOUTS, adapter_layout=1)
