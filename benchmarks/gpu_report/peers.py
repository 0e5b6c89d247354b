"""transformers and PEFT on the same work, in bfloat16, in bare loops whose inputs are ready beforehand."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import peft
import torch
import transformers as hf

from benchmarks.gpu_report.harness.cases import Context, Figures
from benchmarks.gpu_report.models import LARGE_SPREAD, large_model, random_tensor
from benchmarks.gpu_report.workload import Workload, records, records_per_card, share_of_bandwidth, training_figures
from benchmarks.support.ceilings import seconds_of
from benchmarks.support.random_models import DENSE, TARGETS
from vltrain.platform.device import claim_device

_LARGEST_BATCH = 64  # of generation. With 256, the MoE's cache would not fit beside its weights


def lora_config(targets: Sequence[str], **settings: Any) -> Any:
    pattern = rf"(?!.*visual).*\.({'|'.join(TARGETS[target] for target in targets)})"
    return peft.LoraConfig(r=16, lora_alpha=32, target_modules=pattern, **settings)


@torch.no_grad()
def _random_model(folder: Path) -> Any:
    with (device := claim_device()):
        model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        parameter.copy_(random_tensor(name, parameter.shape, LARGE_SPREAD, device.type))
    return model


def _lead(context: Context, case: str, figure: str, theirs: float) -> float | None:
    return context.results[case][figure] / theirs if case in context.results else None


def training(name: str, ours: str, context: Context) -> Figures:
    """Its head skips the prompt. It recomputes only the MoE, which would not fit otherwise."""
    folder, work, batch_size = large_model(context, name), Workload.of(context), records_per_card(name)
    model, steps, answer = _random_model(folder), work.warm_steps + work.timed_steps, work.record_tokens // 2
    if name != DENSE:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # which would take the backward pass through the frozen tower
    targets = ["attention", "mlp"] if name == DENSE else ["attention"]
    tuned = peft.get_peft_model(model, lora_config(targets), autocast_adapter_dtype=False).train()
    trained = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)
    rows = [
        json.loads(line)["messages"] for line in records(context, name, steps * batch_size).read_text().splitlines()
    ]
    encode = partial(hf.AutoProcessor.from_pretrained(folder).apply_chat_template, tokenize=True, return_dict=True)
    batches = [
        encode(rows[start : start + batch_size // 2], return_tensors="pt").to(model.device)
        for start in range(0, len(rows), batch_size // 2)
    ]
    assert batches[0]["input_ids"].shape[1] == work.record_tokens, batches[0]["input_ids"].shape

    def step() -> None:
        for batch in (batches.pop(), batches.pop()):
            logits = tuned(**batch, use_cache=False, logits_to_keep=answer + 2).logits[:, :-2]
            labels = batch["input_ids"][:, -answer - 1 : -1]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    rate = batch_size * work.record_tokens / median([seconds_of(step) for _ in range(steps)][work.warm_steps :])
    return {
        **training_figures(context, folder, rate),
        "allocated_gb": torch.cuda.max_memory_allocated() / 1e9,
        "vltrain_times_as_fast": _lead(context, ours, "tokens_per_s_per_card", rate),
    }


def generation(name: str, ours: str, context: Context) -> Figures:
    """One batch of equal prompts, with the model's own sampling, and without HTTP or detokenising."""
    folder, work = large_model(context, name), Workload.of(context)
    model, settings, figures = _random_model(folder).eval(), hf.GenerationConfig.from_pretrained(folder), Figures()

    def generate(clients: int, tokens: int) -> None:
        prompts = torch.randint(94, (clients, work.prompt_tokens), device=model.device)
        settings.update(max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=settings.eos_token_id)
        model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), generation_config=settings)

    for clients in (each for each in work.clients if each <= _LARGEST_BATCH):
        generate(clients, 2)
        rate = clients * work.new_tokens / seconds_of(partial(generate, clients, work.new_tokens))
        figures[figure := f"tokens_per_s_at_{clients}"] = rate
        figures[f"vltrain_times_as_fast_at_{clients}"] = _lead(context, ours, figure, rate)
    return {**figures, "share_of_bandwidth_at_1": share_of_bandwidth(context, folder, figures["tokens_per_s_at_1"])}
