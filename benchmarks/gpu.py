"""Training and decoding on one GPU, beside transformers and PEFT: `python -m benchmarks.gpu`. It needs no network.

Both sides get the same random weights and the same records, in bfloat16. Shares are of this card's own ceilings, a
large matmul and a large sum, measured in the same run.
"""

import argparse
import gc
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import peft
import torch
from transformers.utils import logging

from benchmarks.ceilings import ceilings, seconds_of
from benchmarks.random_models import IMAGE_TOKENS, MODELS, TARGETS, conversations, write_records
from vltrain import Engine, Recipe
from vltrain.training.job import open_job

STEPS, WARM_STEPS, BATCH, MICRO_BATCH = 6, 2, 8, 4
RECORD_TOKENS, ANSWER_TOKENS, TEMPLATE_TOKENS = 1024, 512, 21
PROMPT_TOKENS, NEW_TOKENS, CLIENTS = 256, 32, (1, 32)


def fresh_peak() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def active_weights(model: Any) -> tuple[float, int, int]:
    """The weights that one token passes in the decoder's layers and in the head, and one patch in the tower."""
    text, named = model.config.get_text_config(), list(model.named_parameters())
    chosen = getattr(text, "num_experts_per_tok", 1) / getattr(text, "num_experts", 1)
    layers = sum(p.numel() * (chosen if ".experts." in name else 1) for name, p in named if ".layers." in name)
    return layers, model.lm_head.weight.numel(), sum(p.numel() for name, p in named if "visual.blocks" in name)


def peer_training(model: Any, processor: Any, records: list[Any], targets: list[str]) -> float:
    """Seconds per step, of a bare loop whose batches are ready beforehand and whose head skips the prompt."""
    pattern = rf"(?!.*visual).*\.({'|'.join(TARGETS[target] for target in targets)})"
    tuned = peft.get_peft_model(
        model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=pattern), autocast_adapter_dtype=False
    ).train()
    trained = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)
    settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batches = [
        processor.apply_chat_template(records[start : start + MICRO_BATCH], **settings).to("cuda")
        for start in range(0, len(records), MICRO_BATCH)
    ]
    assert batches[0]["input_ids"].shape[1] == RECORD_TOKENS, batches[0]["input_ids"].shape

    def step() -> None:
        for _ in range(BATCH // MICRO_BATCH):
            batch = batches.pop()
            logits = tuned(**batch, use_cache=False, logits_to_keep=ANSWER_TOKENS + 2).logits[:, :-2]
            labels = batch["input_ids"][:, -ANSWER_TOKENS - 1 : -1]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return median([seconds_of(step) for _ in range(STEPS)][WARM_STEPS:])


def our_training(folder: Path, records: list[Any], targets: list[str]) -> float:
    settings = {"steps": STEPS, "batch_size": BATCH, "micro_batch_tokens": MICRO_BATCH * RECORD_TOKENS}
    recipe = Recipe.model_validate(
        {
            "model": folder / "model",
            "output": folder / "run",
            "data": {"train": write_records(folder / "train.jsonl", records)},
            "tune": {"lora": {"targets": targets}},
            "train": {**settings, "activation_checkpointing": False, "router_aux_loss": 0},
        }
    )
    with open_job(recipe) as job:
        job.fit()
    return median(row["seconds"] for row in job.run.metrics[WARM_STEPS:])


def decoding(generate: Callable[[list[Any], int], Any], prompts: list[Any]) -> list[float]:
    """Seconds per decoding step at each number of clients. The time to the first token is taken out."""

    def per_step(group: list[Any]) -> float:
        first, whole = (seconds_of(lambda n=tokens: generate(group, n)) for tokens in (1, NEW_TOKENS + 1))  # type: ignore[misc]
        return (whole - first) / NEW_TOKENS

    return [median([per_step(prompts[:clients]) for _ in range(3)][1:]) for clients in CLIENTS]


def peer_decoding(model: Any, processor: Any, prompts: list[Any]) -> list[float]:
    def generate(group: list[Any], tokens: int) -> None:
        tokenizer = getattr(processor, "tokenizer", processor)
        inputs = tokenizer.apply_chat_template(group, add_generation_prompt=True, return_tensors="pt").to("cuda")
        model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None)

    return decoding(generate, prompts)


def our_decoding(folder: Path, prompts: list[Any]) -> list[float]:
    with Engine(folder / "model", max_model_len=1024, max_num_batched_tokens=16384) as engine:
        return decoding(lambda group, n: engine.chat(group, max_tokens=n, temperature=0, ignore_eos=True), prompts)


def compare(name: str, layers: int | None, folder: Path, operations: float, bandwidth: float) -> None:
    with torch.device("cuda"):
        model, processor = MODELS[name](layers)
    model.eval().save_pretrained(folder / "model", max_shard_size="2GB", save_original_format=False)
    processor.save_pretrained(folder / "model")
    in_layers, in_head, in_tower = active_weights(model)
    text, targets = model.config.get_text_config(), ["attention", "mlp"] if in_tower else ["attention"]
    question = RECORD_TOKENS - ANSWER_TOKENS - TEMPLATE_TOKENS + 1 - (IMAGE_TOKENS + 2 if in_tower else 0)
    records = conversations(folder, STEPS * BATCH, question, ANSWER_TOKENS - 1, with_image=in_tower > 0)
    prompts = [messages[:1] for messages in conversations(folder, max(CLIENTS), PROMPT_TOKENS, 0, with_image=False)]

    decoded = {"transformers": peer_decoding(model, processor, prompts)}
    fresh_peak()
    trained = {"transformers": (peer_training(model, processor, records, targets), torch.cuda.max_memory_allocated())}
    del model
    fresh_peak()
    trained["vltrain"] = our_training(folder, records, targets), torch.cuda.max_memory_allocated()
    fresh_peak()
    decoded["vltrain"] = our_decoding(folder, prompts)
    fresh_peak()

    # A frozen weight costs 2 operations forward and 2 backward; the frozen tower has no backward.
    attention = 6 * text.num_hidden_layers * text.hidden_size * RECORD_TOKENS**2
    work = 4 * (in_layers * RECORD_TOKENS + in_head * ANSWER_TOKENS) + attention + 2 * in_tower * 4 * IMAGE_TOKENS
    for side, (seconds, peak) in trained.items():
        alone, *crowds = decoded[side]
        print(
            f"{name:<18} {side:<12} training {BATCH * RECORD_TOKENS / seconds:6,.0f} tokens/s, "
            f"{BATCH * work / seconds / operations:3.0%} of matmul, {peak / 1e9:4.1f} GB; decoding {1 / alone:5.1f} "
            f"tokens/s, {2 * (in_layers + in_head) / alone / bandwidth:3.0%} of bandwidth",
            *(f"; {n} clients {n / each:5,.0f} tokens/s" for n, each in zip(CLIENTS[1:], crowds, strict=True)),
            sep="",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--layers", type=int, help="fewer than published, for a card with less than 80 GB")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU. `make bench` runs without one.")
    logging.disable_progress_bar()
    operations, bandwidth = ceilings()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: "
        f"{operations / 1e12:.0f} TFLOP/s, {bandwidth / 1e12:.2f} TB/s"
    )
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options.layers, Path(folder), operations, bandwidth)


if __name__ == "__main__":
    main()
