"""Qwen3: Llama's decoder with a norm on each query and key head."""

from typing import Any

from vltrain.models.decoder import DecoderConfig
from vltrain.models.families.llama import decoder_names
from vltrain.models.family import Family
from vltrain.models.model import ModelConfig
from vltrain.models.reading import read_decoder, with_defaults


def read_qwen3(text: Any, tied: bool) -> DecoderConfig:
    return read_decoder(text, tied=tied, qkv_bias=text.attention_bias, output_bias=text.attention_bias, qk_norm=True)


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    return ModelConfig(read_qwen3(config, config.tie_word_embeddings))


QWEN3 = Family(_read, (decoder_names(),))
