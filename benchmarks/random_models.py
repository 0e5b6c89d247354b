"""Models of published sizes with random weights, and records for them, made without a network."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_TEXT = {"vocab_size": 151936, "hidden_size": 2048, "num_attention_heads": 16, "bos_token_id": None}
_MARKERS = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' ~ p.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
IMAGE_SIDE, IMAGE_TOKENS = 448, 256
TARGETS = {"attention": "q_proj|k_proj|v_proj|o_proj", "mlp": "gate_proj|up_proj|down_proj"}  # for PEFT


def _byte_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in ("im_start", "im_end", *_MARKERS.values())])
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **ends)


def vision_model(layers: int | None) -> tuple[Any, Any]:
    text = {**_TEXT, "intermediate_size": 11008, "num_hidden_layers": layers or 36, "num_key_value_heads": 2}
    return _qwen2_5_vl(text, {"depth": layers or 32, "hidden_size": 1280, "intermediate_size": 3420})


def narrow_vision_model() -> tuple[Any, Any]:
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    text = {**_TEXT, **sizes, "vocab_size": 320, "num_hidden_layers": 2, "num_attention_heads": 1}
    return _qwen2_5_vl(
        {**text, "num_key_value_heads": 1}, {**sizes, "depth": 2, "num_heads": 2, "fullatt_block_indexes": [1]}
    )


def _qwen2_5_vl(text: dict[str, Any], vision: dict[str, Any]) -> tuple[Any, Any]:
    tokenizer = _byte_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    config = hf.Qwen2_5_VLConfig(
        text_config={**text, "rope_parameters": rope, "eos_token_id": tokenizer.eos_token_id},
        vision_config={**vision, "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=True,
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in _MARKERS.items()},
    )
    processor = hf.Qwen2_5_VLProcessor(hf.Qwen2VLImageProcessor(), tokenizer, hf.Qwen2VLVideoProcessor(), _TEMPLATE)
    return hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16), processor


def mixture(layers: int | None) -> tuple[Any, Any]:
    tokenizer = _byte_tokenizer()
    experts = {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
    text = {"num_hidden_layers": layers or 24, "num_key_value_heads": 16, "shared_expert_intermediate_size": 5632}
    config = hf.Qwen2MoeConfig(**_TEXT, **text, **experts, eos_token_id=tokenizer.eos_token_id)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokenizer


MODELS = {"Qwen2.5-VL-3B": vision_model, "Qwen1.5-MoE-A2.7B": mixture}


def conversations(folder: Path, count: int, question: int, answer: int, with_image: bool) -> list[list[Any]]:
    """All equally long, so that no side pads. Lengths are in tokens, and each image is new."""
    chance, made = np.random.default_rng(0), []
    for index in range(count):
        texts = ["".join(map(chr, chance.integers(97, 123, length))) for length in (question, answer)]
        turns: list[Any] = [
            {"role": role, "content": [{"type": "text", "text": text}] if with_image else text}
            for role, text in zip(("user", "assistant"), texts, strict=True)
        ]
        if with_image:
            pixels = chance.integers(0, 256, (IMAGE_SIDE // 8, IMAGE_SIDE // 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((IMAGE_SIDE, IMAGE_SIDE)).save(path := folder / f"{index}.jpg")
            turns[0]["content"].insert(0, {"type": "image", "image": str(path)})
        made.append(turns)
    return made


def write_records(path: Path, records: list[list[Any]]) -> Path:
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in records))
    return path
