"""Tiny random checkpoints, written by transformers. Sizes are unequal and odd, so that a transposition shows."""

import json
import shutil

import torch
import transformers as hf

from tests.support import tokenizers

TEXT = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 331,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "pad_token_id": None,
}
SIGLIP = {
    "hidden_size": 24,
    "intermediate_size": 38,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}
TILE_TOKENS = 16


def text_model(config_class, **settings):
    tokenizer = tokenizers.make_tokenizer(tokenizers.CHATML_TOKENS, tokenizers.CHATML, "<|im_end|>")
    config = config_class(**{**TEXT, "eos_token_id": tokenizer.eos_token_id, **settings})
    return hf.AutoModelForCausalLM.from_config(config), tokenizer


def llama(rope, **settings):
    return text_model(hf.LlamaConfig, rope_parameters={"rope_theta": 500.0, **rope}, **settings)


def idefics3():
    tokenizer = tokenizers.make_tokenizer(tokenizers.IDEFICS_TOKENS, tokenizers.IDEFICS, "<end_of_utterance>")
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    config = hf.Idefics3Config(
        text_config={**TEXT, "model_type": "llama", "eos_token_id": tokenizer.eos_token_id},
        vision_config=SIGLIP,
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    processor = hf.Idefics3Processor(images, tokenizer, TILE_TOKENS, chat_template=tokenizers.IDEFICS)
    return hf.Idefics3ForConditionalGeneration(config), processor


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

TEXT_MODELS = {
    "llama": lambda: llama({"rope_type": "default"}, tie_word_embeddings=True),
    "llama-biased": lambda: llama(LLAMA3_ROPE, attention_bias=True, mlp_bias=True, head_dim=16, num_key_value_heads=1),
}
VISION_MODELS = {"idefics3": idefics3}
MODELS = {**TEXT_MODELS, **VISION_MODELS}


def build(name, folder):
    model, processor = MODELS[name]()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and not key.endswith("bias")
            spread = 0.2 if parameter.dim() == 1 else min(0.15, 1.5 * parameter[0].numel() ** -0.5)
            parameter.normal_(float(is_gain), 0.15 if "experts" in key or "moe" in key else spread, generator=generator)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def edited_copy(source, target, file="config.json", **changes):
    """A copy of a model folder with some keys of one JSON file changed."""
    if not target.exists():
        shutil.copytree(source, target)
    content = json.loads((target / file).read_text()) if (target / file).exists() else {}
    (target / file).write_text(json.dumps({**content, **changes}))
    return target
