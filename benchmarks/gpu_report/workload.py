"""The work that is timed, the same for vltrain and for its peer, and what it costs at the least."""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_report.harness.cases import Context, Figures
from benchmarks.gpu_report.harness.machine import MACHINE
from benchmarks.gpu_report.models import ActiveWeights
from benchmarks.support.random_models import DENSE, PUBLISHED, conversations, write_records
from vltrain.checkpoint.quantisation.schemes import SCHEMES

_TEMPLATE_TOKENS = 22  # of a question with an image, and of its answer


class Workload(NamedTuple):
    record_tokens: int  # half of them are trained
    image_side: int  # in tokens
    warm_steps: int
    timed_steps: int
    prompt_tokens: int
    new_tokens: int
    clients: tuple[int, ...]

    @staticmethod
    def of(context: Context) -> "Workload":
        if context.cards:
            return Workload(1024, 16, 2, 3, 512, 128, (1, 64, 256))
        return Workload(64, 2, 1, 1, 24, 4, (1, 6))


def records_per_card(name: str) -> int:
    """In a step. For the dense model it is the default; a MoE needs more rows to fill its experts."""
    return 8 if name == DENSE else 16


def records(context: Context, name: str, count: int) -> Path:
    """Each has an image of its own, so that the feature cache spares nothing."""
    work = Workload.of(context)
    half, side = work.record_tokens // 2, 2 * PUBLISHED[name].vision["patch_size"] * work.image_side
    question = half - work.image_side**2 - _TEMPLATE_TOKENS

    def write(folder: Path) -> None:
        write_records(folder / "train.jsonl", conversations(folder, count, question, half - 1, side))

    return context.made_once(f"records-{name}-{count}", write) / "train.jsonl"


def training_figures(context: Context, model: Path, tokens_per_card_and_second: float) -> Figures:
    """A frozen weight costs 2 operations forward and 2 backward, and the frozen tower has no backward pass."""
    work, active = Workload.of(context), ActiveWeights.of(model)
    text = json.loads((model / "config.json").read_text())["text_config"]
    heads = text["num_attention_heads"] * text["head_dim"] if "head_dim" in text else text["hidden_size"]
    attention = 6 * text["num_hidden_layers"] * heads * work.record_tokens
    tower = 2 * active.tower * 4 * work.image_side**2 / work.record_tokens
    operations = (4 * (active.layers + active.head / 2) + attention + tower) * tokens_per_card_and_second
    share = operations / 1e12 / context.results[MACHINE]["matmul_tflops"]
    return {"tokens_per_s_per_card": tokens_per_card_and_second, "share_of_matmul": share}


def share_of_bandwidth(context: Context, model: Path, tokens_per_s: float, quantisation: str | None = None) -> float:
    """For one client, each of whose tokens reads the active weights once."""
    active, bits = ActiveWeights.of(model), SCHEMES[quantisation].bits if quantisation else 16
    gigabytes = (active.layers * bits / 8 + active.head * 2) / 1e9
    return gigabytes * tokens_per_s / context.results[MACHINE]["bandwidth_gb_per_s"]
