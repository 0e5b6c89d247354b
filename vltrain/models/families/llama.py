"""Llama and SmolLM2. Most decoders name their weights as this one does."""

from typing import Any

from vltrain.models.decoder import DecoderConfig
from vltrain.models.family import Family, Names, nest
from vltrain.models.model import ModelConfig
from vltrain.models.reading import read_decoder, with_defaults

GATED_MLP = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
QKV = {"q": "q_proj", "k": "k_proj", "v": "v_proj"}


def decoder_names(body: str = "model.", head: str = "lm_head", more_per_layer: Names | None = None) -> Names:
    layer = {
        "attention_norm": "input_layernorm",
        **nest("attention.", "self_attn.", {**QKV, "output": "o_proj", "q_norm": "q_norm", "k_norm": "k_norm"}),
        "mlp_norm": "post_attention_layernorm",
        **nest("mlp.", "mlp.", GATED_MLP),
        **(more_per_layer or {}),
    }
    names = {"embedding": "embed_tokens", **nest("layers.#.", "layers.#.", layer), "norm": "norm"}
    return {**nest("decoder.", body, names), "decoder.head": head, "decoder.score": "score"}


def read_llama(text: Any, tied: bool) -> DecoderConfig:
    return read_decoder(text, tied=tied, qkv_bias=text.attention_bias, output_bias=text.attention_bias)


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    return ModelConfig(read_llama(config, config.tie_word_embeddings))


LLAMA = Family(_read, (decoder_names(),))
