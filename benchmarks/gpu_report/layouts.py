"""Small runs to their export, in 16 bits and in every layout, beside one rank in float32 on the reference kernels."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import yaml
from safetensors.torch import load_file

from benchmarks.gpu_report.harness.cases import Context, Figures
from benchmarks.gpu_report.models import small_model
from benchmarks.gpu_report.training_runs import Sections, own_output, recipe_of
from benchmarks.support.random_models import DENSE, conversations, write_records
from vltrain import Recipe, Run, train
from vltrain.layers.block import Block
from vltrain.training.distributed.world import launched_ranks
from vltrain.training.distributed.zero import Zero

# Relative. A gradient that misses one rank of two is off by about a half.
_TOLERANCES = {"loss": 0.01, "grad_norm": 0.02, "update": 0.08}
# With so large an epsilon, Adam doesn't hide a gradient's scale.
_COMMON: Sections = {
    "train": {"steps": 3, "lr": 0.02, "adam_eps": 0.1, "warmup_steps": 0, "schedule": "constant", "dtype": "bfloat16"},
    "export": {"dtype": "float32"},
    "log": {"report": False},
}
EXACT: Sections = {"train": {"dtype": "float32", "kernels": "reference"}}


def _records(context: Context, count: int, tokens: int) -> Path:
    def write(folder: Path) -> None:
        with_images, without = (conversations(folder, count // 2, tokens + side, tokens, side) for side in (56, 0))
        write_records(folder / "train.jsonl", [*with_images, *without])

    return context.made_once(f"small-records-{count}-{tokens}", write) / "train.jsonl"


def _small_recipe(context: Context, name: str, output: Path, *sections: Sections) -> Recipe:
    several_passes = {"train": {"micro_batch_tokens": 200}}
    return recipe_of(small_model(context, name), _records(context, 8, 20), output, _COMMON, several_passes, *sections)


def _weights(folder: Path) -> torch.Tensor:
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    return torch.cat([tensors[name].flatten().float() for name in sorted(tensors)])


def _errors(recipe: Recipe, baseline: Figures) -> Figures:
    ours, theirs, errors = Run(Path(recipe.output)), Run(Path(baseline["run"])), {}
    for key in ("loss", "grad_norm"):
        pairs = zip(*([step[key] for step in run.metrics if key in step] for run in (ours, theirs)), strict=True)
        errors[key] = max(abs(found / expected - 1) for found, expected in pairs)
    start, found, expected = map(_weights, (Path(recipe.model), ours.export, theirs.export))
    errors["update"] = float((found - expected).norm() / (expected - start).norm())
    assert all(errors[key] <= most for key, most in _TOLERANCES.items()), f"it differs by {errors}"
    return {"ranks": launched_ranks(), **{f"{key}_error": error for key, error in errors.items()}}


def alone(name: str, tuning: Sections, sections: Sections, context: Context) -> Figures:
    """A run for later cases to compare with, or to go on from."""
    return {"run": str(train(_small_recipe(context, name, own_output(context), tuning, sections)).folder)}


def compared(name: str, tuning: Sections, sections: Sections, baseline: str, context: Context) -> Figures:
    train(recipe := _small_recipe(context, name, own_output(context), tuning, sections))
    return _errors(recipe, context.results[baseline])


def resumed(name: str, tuning: Sections, sections: Sections, baseline: str, begun: str, context: Context) -> Figures:
    first = (run := Run(Path(context.results[begun]["run"]))).metrics[0]
    train(recipe := _small_recipe(context, name, run.folder, tuning, sections))
    assert run.metrics[0] == first, "it began again"
    return _errors(recipe, context.results[baseline])


def launched(name: str, tuning: Sections, baseline: str, context: Context) -> Figures:
    """By the command, which starts a rank on each card."""
    recipe = _small_recipe(context, name, output := own_output(context), tuning)
    output.with_suffix(".yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json", exclude_unset=True)))
    subprocess.run([sys.executable, "-m", "vltrain.cli", "train", output.with_suffix(".yaml")], check=True)
    return {**_errors(recipe, context.results[baseline]), "ranks": context.cards or 1}


def _roomy_recipe(context: Context) -> Recipe:
    """On a card its activations take a gigabyte, far more than the allocator's own gaps."""
    layers, tokens = (8, 480) if context.cards else (2, 10)
    parts = small_model(context, DENSE, layers=layers), _records(context, 32, tokens), own_output(context)
    return recipe_of(*parts, _COMMON, {"train": {"batch_size": 32}})


def with_room(context: Context) -> Figures:
    return {"run": str(train(_roomy_recipe(context)).folder)}


def out_of_memory(baseline: str, context: Context) -> Figures:
    """After the first step the last rank loses some of its memory. All must repeat the next, to the same update."""

    def step(zero: Zero, *arguments: Any) -> Any:
        result = usual(zero, *arguments)
        if counters and context.cards:  # the export's check needs more
            torch.cuda.set_per_process_memory_fraction(1.0)
        elif not counters and zero.model.mesh.data.rank == zero.model.mesh.data.size - 1:
            counters.append(_take_memory_away() if context.cards else _fail_once())
        return result

    usual, counters = Zero.step, list[Callable[[], int]]()
    with patch.object(Zero, "step", step):
        train(recipe := _roomy_recipe(context))
    assert all(count() for count in counters), "it never ran out of memory"
    return _errors(recipe, context.results[baseline])


def _take_memory_away() -> Callable[[], int]:
    """Two fifths of what a step has needed, beyond what lasts. Gives a count of the allocations that fail."""
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    lasting = torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction((lasting + 0.6 * (peak - lasting)) / torch.cuda.mem_get_info()[1])
    return lambda: torch.cuda.memory_stats()["num_ooms"]


def _fail_once() -> Callable[[], int]:
    """A CPU's allocator has no limit to set."""

    def fail(*_: Any, **__: Any) -> None:
        patched.stop()
        failures.append(True)
        raise torch.OutOfMemoryError("out of memory, as planned")

    failures: list[bool] = []
    (patched := patch.object(Block, "forward", fail)).start()
    return failures.__len__
