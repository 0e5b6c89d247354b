"""Qwen2 and Qwen2.5: Llama's decoder with a bias on Q, K and V."""

from typing import Any

from vltrain.models.decoder import DecoderConfig
from vltrain.models.families.llama import decoder_names
from vltrain.models.family import Family
from vltrain.models.model import ModelConfig
from vltrain.models.reading import read_decoder, with_defaults


def read_qwen2(text: Any, tied: bool) -> DecoderConfig:
    return read_decoder(text, tied=tied, qkv_bias=True, output_bias=False)


def _read(raw: dict[str, Any]) -> ModelConfig:
    config = with_defaults(raw)
    return ModelConfig(read_qwen2(config, config.tie_word_embeddings))


QWEN2 = Family(_read, (decoder_names(),))
