"""The engine's answers: replayed steps beside eager ones, and both beside transformers in float32."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

from benchmarks.gpu_report.harness.cases import Context, Figures
from benchmarks.gpu_report.harness.follower import allow_ranks
from benchmarks.gpu_report.models import small_model
from benchmarks.gpu_report.peers import lora_config
from benchmarks.support.random_models import DENSE, MOE, TINY_VOCABULARY, conversations
from vltrain import Answer, Engine
from vltrain.engine.options import EngineOptions

# In log-probability. Rounding may send a token to another expert, which moves it by tenths. A wrong token is off by 3.
_MEDIAN_GAP, _LARGEST_GAP = 0.015, {DENSE: 0.15, MOE: 1.0}
_GAP_IN_FLOAT32 = 1e-4  # which rounds too finely for that
_SAMPLING: dict[str, Any] = {
    "max_tokens": 12,
    "temperature": 0,
    "repetition_penalty": 1,
    "ignore_eos": True,
    "logprobs": True,
}
# The markers of media, which transformers would count.
_SAMPLING["logit_bias"] = dict.fromkeys(range(TINY_VOCABULARY - 4, TINY_VOCABULARY), -100)
_EAGER = {"enable_expert_parallel", "pipeline_parallel_size"}  # options under which steps are never replayed
_EAGER_ON_A_CPU = {*_EAGER, "tensor_parallel_size", "dtype"}
_DECODE = """
import sys, vltrain
for quantization in (None, "int4"):
    with vltrain.Engine(sys.argv[1], enforce_eager=True, quantization=quantization) as engine:
        engine.chat([[{"role": "user", "content": "word " * n}] for n in (1, 9, 60)], max_tokens=4, ignore_eos=True)
"""


def compared(name: str, options: dict[str, Any], context: Context) -> Figures:
    """Five answers, so that a graph for eight is padded, and then one. Adapters and weights change under the graphs."""
    first, second = (small_model(context, name, seed) for seed in (0, 1))
    adapters = [context.made_once(f"adapter-{name}-{n}", lambda to, n=n: _write_adapter(first, to, n)) for n in (0, 1)]  # type: ignore[misc]
    turns = [(first, None), (first, adapters[0]), (first, adapters[1]), (second, adapters[1]), (second, None)]
    images = context.made_once("answers", lambda folder: conversations(folder, 1, 0, 0, 112))
    prompts = [conversations(images, 1, length, 0)[0][:1] for length in (3, 14, 40, 77, 150)]
    prompts[1][0]["content"].insert(0, {"type": "image", "image": str(images / "0.jpg")})
    allow_ranks(EngineOptions.of(options).ranks)
    replayed, replays = _answers(turns, prompts, options, is_eager=False)
    gaps, never_replayed = {}, _EAGER if context.cards else _EAGER_ON_A_CPU
    if not options.keys() & never_replayed:
        assert replays, "no decoding step was replayed"
        eager, _ = _answers(turns, prompts, options, is_eager=True)
        pairs = [pair for turn in zip(replayed, eager, strict=True) for pair in zip(*turn, strict=True)]
        gaps["eager"] = [gap for pair in pairs for gap in _gaps_between(*pair)]
    if "quantization" not in options:
        gaps["transformers"] = [
            gap
            for turn, answers in zip(turns, replayed, strict=True)
            for gap in _gaps_to_transformers(*turn, [*prompts, prompts[0]], answers)
        ]
    figures: Figures = {"replays": replays}
    most = _GAP_IN_FLOAT32 if options.get("dtype") == "float32" else _LARGEST_GAP[name]
    for other, values in gaps.items():
        median, largest = float(torch.tensor(values).median()), float(torch.tensor(values).max())
        assert median <= _MEDIAN_GAP and largest <= most, f"gaps to {other}: median {median}, up to {largest}"
        figures |= {f"median_gap_to_{other}": median, f"largest_gap_to_{other}": largest}
    return figures


def _answers(
    turns: Sequence[tuple[Path, Path | None]], prompts: list[Any], options: dict[str, Any], is_eager: bool
) -> tuple[list[list[Answer]], int]:
    """Those of each turn's weights and adapter, and how many steps were replayed."""
    (weights, adapter), answers = turns[0], []
    with Engine(weights, enforce_eager=is_eager, allow_other_base=True, **options) as engine:
        catalog = engine._service.catalog  # what the server's routes for updates call
        for turn in turns:
            if turn[0] != weights:
                catalog.load_weights(str(turn[0]))
            if turn[1] not in (None, adapter):
                catalog.load_adapter("tuned", str(turn[1]), replaces=True)
            weights, adapter = turn
            model = "tuned" if adapter else None
            answers.append([*engine.chat(prompts, model, **_SAMPLING), *engine.chat(prompts[:1], model, **_SAMPLING)])
        graphs = engine._service.ranks.first.runner.graphs
        return answers, graphs.replays if graphs else 0


def _gaps_between(one: Answer, other: Answer) -> list[float]:
    """Up to and with the first token that differs, where two must have nearly tied."""
    gaps = []
    for ours, theirs in zip(one.logprobs, other.logprobs, strict=True):
        gaps.append(abs(ours.logprob - theirs.logprob))
        if ours.token_id != theirs.token_id:
            break
    return gaps


def _in_float32(folder: Path) -> Any:
    return hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def _write_adapter(model: Path, folder: Path, seed: int) -> None:
    torch.manual_seed(seed)
    peft.get_peft_model(_in_float32(model), lora_config(["attention"], init_lora_weights=False)).save_pretrained(folder)


@torch.no_grad()
def _gaps_to_transformers(
    weights: Path, adapter: Path | None, prompts: list[Any], answers: list[Answer]
) -> list[float]:
    """On the CPU, with our tokens forced."""
    model, processor, gaps = _in_float32(weights), hf.AutoProcessor.from_pretrained(weights), []
    model = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu") if adapter else model
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    for messages, answer in zip(prompts, answers, strict=True):
        inputs = processor.apply_chat_template(messages, **settings)
        tokens = torch.tensor([answer.token_ids])
        more = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "mm_token_type_ids": tokens * 0}
        inputs |= {key: torch.cat([inputs[key], value], 1) for key, value in more.items()}
        expected = model(**inputs).logits[0, -tokens.numel() - 1 : -1].log_softmax(1).gather(1, tokens.T)[:, 0]
        gaps += (torch.tensor([each.logprob for each in answer.logprobs]) - expected).abs().tolist()
    return gaps


def sanitised(context: Context) -> Figures:
    """Without torch's allocator, whose large blocks would hide a stray access, and so without graphs."""
    command = [sys.executable, "-c", _DECODE, str(small_model(context, MOE))]
    if context.cards:
        program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        checks = ["--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1"]
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, *checks, *command]
    subprocess.run(command, check=True)
    return {"sanitised": bool(context.cards)}
