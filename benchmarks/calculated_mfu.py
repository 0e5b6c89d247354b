"""A training step on eight H100s, by calculation: `python -m benchmarks.calculated_mfu [recipe.yaml [key=value ...]]`.

The real forward and backward pass runs on meta tensors, with an H100's kernels and the settings that the trainer would
choose, and `benchmarks.support.prices` prices it. DeepSpeed doesn't run: its collectives, its update and its hooks are
`vltrain check`'s estimates. Records have 1,024 tokens, half of them trained, and under `--image` one image of 1,024
patches. Without a recipe it prints the table of docs/planning.md, and fails if a row at a batch of 64 misses its bar.
"""

import argparse
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.support.host_time import host_seconds
from benchmarks.support.prices import Prices, stubbed
from vltrain import Recipe
from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.items import Item
from vltrain.data.packing import Segment
from vltrain.inputs.encoded import Span
from vltrain.models.batch import Media
from vltrain.models.media_encoder import FeatureCache, MediaEncoder, patches_per_pass
from vltrain.models.model import Model
from vltrain.ops.backends import BACKENDS, KERNELS
from vltrain.ops.kernels import Kernels, Pick, using
from vltrain.parallel.mesh import Group, Mesh
from vltrain.platform.allocations import PeakBytes
from vltrain.platform.gpus import GPUS
from vltrain.training.batching.cost import model_flops
from vltrain.training.batching.example import Example
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.objective import Objective, Totals
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.preflight.sizing.memory import plan_memory
from vltrain.training.preflight.sizing.rates import Rates
from vltrain.training.preflight.sizing.records import Size, patches_per_token
from vltrain.training.preflight.sizing.step_time import plan_time
from vltrain.training.tasks.sft import Supervised
from vltrain.training.tuning.parameters import frozen_stages

H100, RANKS, LENGTH, GRID = GPUS["h100"], 8, 1024, (32, 32)
META, CUDA, DTYPE = torch.device("meta"), torch.device("cuda"), torch.bfloat16
RECIPES = Path(__file__).parents[1] / "recipes"
_TRITON_LAUNCH, _COLLECTIVE_LAUNCH = 20e-6, 50e-6  # the host's seconds; assumed, since neither can run here


class Priced(NamedTuple):
    """One rank's passes in a step."""

    seconds: dict[str, float]  # the device's, by operator
    host: float  # seconds
    launches: int  # in the first micro-batch
    activations: int  # bytes, at their peak

    @property
    def device(self) -> float:
        return sum(self.seconds.values())


def on_h100s(recipe: Recipe, with_image: bool = False, ranks: int = RANKS) -> ExecutionPlan:
    folder = ModelFolder(recipe.model)
    if recipe.task_class is not Supervised or recipe.tune.quantize or folder.quantisation:
        raise SystemExit("Only sft on unquantised weights can be priced.")
    size = Size(LENGTH, LENGTH // 2, math.prod(GRID) * bool(with_image and folder.config.tower))
    return ExecutionPlan(recipe, folder, ranks, CUDA, DTYPE, size, H100.memory, H100)


def _h100_kernels() -> Kernels:
    """Without flash-attn, which is an extra."""
    usable = {name for name, each in BACKENDS.items() if each.device_type == "cuda"} - {"flash-attn"}
    best = {name: next(filter(usable.__contains__, each.backends), "reference") for name, each in KERNELS.items()}
    return Kernels(META, DTYPE, {name: Pick(backend, "") for name, backend in best.items()})


def _model(execution: ExecutionPlan) -> Model:
    sizes = {name: each.size for name, each in vars(execution.mesh).items() if isinstance(each, Group)}
    groups: dict[str, Any] = {name: Group(0, size, size) for name, size in sizes.items()}
    model = execution.skeleton.copy(Mesh(**groups))
    for name, blank in execution.skeleton.named_parameters():
        parameter = model.set_parameter(name, torch.empty(blank.shape, dtype=DTYPE, device=META), blank.requires_grad)
        if parameter is not None and parameter.requires_grad:  # ZeRO takes each gradient away
            parameter.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    return model


def _micro_batch(execution: ExecutionPlan, records: int) -> MicroBatch:
    config, (tokens, targets, patches), examples = execution.folder.config, execution.records.sizes[:, 0].tolist(), []
    for number in range(records):
        media, spans, rows = [], [], np.arange(tokens - targets, tokens)
        if config.tower and patches:
            pixels = torch.empty(patches, math.prod(config.tower.patch_shape), dtype=DTYPE, device=META)
            media = [Media(str(number), (GRID,), patches // patches_per_token(config), pixels)]
            spans = [Span(0, 0, 1, media[0].tokens)]
        segment = Segment(np.zeros(tokens, np.int64), np.zeros((3, tokens), np.int64), rows, 0, spans, media)
        sequences: list[Any] = [segment.tokens]  # only their lengths are read
        examples.append(Example(number, Item([], sequences, [rows], False), [segment], rows))
    return MicroBatch.of(examples)


def _passes(execution: ExecutionPlan) -> Callable[[int], Callable[[], None]]:
    """From a count of records, to their forward and backward pass."""
    encoder = MediaEncoder(
        _model(execution), FeatureCache(0), frozen_stages(execution.recipe), execution.recomputed_layers
    )
    objective, kernels = Objective(encoder), _h100_kernels()
    top_k = max(getattr(block.mlp, "top_k", 0) for block in execution.folder.config.decoder.blocks)

    def of(records: int) -> Callable[[], None]:
        micro, ranks = _micro_batch(execution, records), execution.mesh.expert.size
        even = [[len(micro.batch.tokens) * top_k // ranks] * ranks] * 2  # meta tensors have no routing to read
        routing = patch("vltrain.parallel.dispatch._row_counts", lambda *_: even)
        long_passes = patch("vltrain.models.media_encoder.patches_per_pass", lambda _: patches_per_pass(CUDA))

        def run() -> None:
            with using(kernels), routing, long_passes:
                loss, balancing = objective.sums(micro, Supervised(), Totals())
                (loss + balancing).backward()

        return run

    return of


def _host_seconds(run: Callable[[], None], prices: Prices, tries: int) -> float:
    aten = torch.ops.aten  # outside a dispatch mode autograd adds in place, and two allocators are Python on meta
    operators = {*prices.operators, aten.add_.Tensor, aten.new_empty.default, aten.empty_like.default}
    with stubbed(lambda *_, **__: None, lambda _: None):
        measured = host_seconds(run, operators, tries)
    return measured + prices.triton_launches * _TRITON_LAUNCH + prices.collectives * _COLLECTIVE_LAUNCH


def price(execution: ExecutionPlan, tries: int = 0) -> Priced:
    """The host's time is the least of so many `tries`."""
    records, (tokens, _, patches) = (
        -(-execution.recipe.train.batch_size // execution.mesh.data.size),
        execution.records.sizes,
    )
    sizes = list(map(len, execution.micro_batches([int(tokens[0])] * records, [int(patches[0])] * records)))
    passes, found = _passes(execution), {}
    for size in dict.fromkeys(sizes):
        run, prices = passes(size), Prices(Rates.of(H100, DTYPE))
        with PeakBytes(counts_meta=True) as held, prices.counting():
            run()
        host = _host_seconds(run, prices, tries) if tries else math.nan
        found[size] = Priced(prices.seconds, host, prices.launches, held.peak)
    names, first = {name for each in found.values() for name in each.seconds}, found[sizes[0]]
    seconds = {name: sum(found[size].seconds.get(name, 0) for size in sizes) for name in sorted(names)}
    return first._replace(seconds=seconds, host=sum(found[size].host for size in sizes))


def device_seconds(execution: ExecutionPlan, priced: Priced) -> float:
    """Of a whole step."""
    planned = plan_time(execution)
    return priced.device + planned.zero + planned.update


def step_host_seconds(execution: ExecutionPlan, priced: Priced) -> float:
    return priced.host + plan_time(execution).hooks


def mfu(execution: ExecutionPlan, seconds: float) -> float:
    tokens, targets, patches = execution.records.sizes
    flops = model_flops(
        execution.folder.config, execution.recipe, tokens.tolist(), int(targets.sum()), int(patches.sum())
    )
    return flops / (seconds * execution.ranks * H100.flops)


class Case(NamedTuple):
    name: str
    execution: ExecutionPlan
    bar: float = 0.0  # the least MFU, with the host faster than the device
    handicap: str = ""  # a known cause of missing it


def _cases(folder: Path) -> Iterator[Case]:
    from benchmarks.support.random_models import write_config  # it imports transformers' models

    dense, moe = (write_config(name, folder / name) for name in ("Qwen2.5-VL-7B", "Qwen3-VL-30B-A3B"))

    def defaults(model: Path, **train: int) -> Recipe:
        return Recipe.model_validate({"model": model, "output": "unused", "data": {"train": "unread"}, "train": train})

    shipped = Recipe.from_file(RECIPES / "qwen3-vl-moe.yaml", [f"model={moe}"])
    wide, alone = on_h100s(defaults(moe, batch_size=64)), "a batch of 8 gives each GPU one record"
    yield Case("7B, defaults but the batch", on_h100s(defaults(dense, batch_size=64)), 0.52)
    yield Case("7B, the same with images", on_h100s(defaults(dense, batch_size=64), with_image=True))
    yield Case("7B, bare defaults", on_h100s(defaults(dense)), 0.52, f"{alone}, which takes Python as long as eight")
    yield Case("30B-A3B, `qwen3-vl-moe.yaml`", on_h100s(shipped), 0.25)
    yield Case("30B-A3B, the same with images", on_h100s(shipped, with_image=True))
    yield Case("30B-A3B, defaults but the batch", wide, 0.25)
    yield Case("30B-A3B, the same with `parallel.expert=8`", wide.changed(parallel={"expert": 8}))
    yield Case("30B-A3B, bare defaults", on_h100s(defaults(moe)), 0.25, f"{alone}, for which it reads every expert")


def _figures(execution: ExecutionPlan, device: float, host: float) -> str:
    """The MFU and the tokens a second."""
    best, text = max(device, host), f"{mfu(execution, device):.1%}"
    tokens = execution.recipe.train.batch_size * LENGTH / execution.ranks
    text += f"; {mfu(execution, host):.1%} at the host's pace" * (host > device)
    if execution.mesh.expert.size == 1:
        return f"{text} | {tokens / best:,.0f}"
    worst = device + host  # each layer waits for its counts of rows, so at worst the two take turns
    text += f"; {mfu(execution, worst):.1%} at device + host, {worst * 1e3:,.0f} ms"
    return f"{text} | {tokens / worst:,.0f} to {tokens / best:,.0f}"


def print_table(cases: Sequence[Case], tries: int, with_operators: bool) -> list[str]:
    """Gives the cases that miss their bars without a known cause."""
    columns = ["Run", "Batch", "Micro-batch", "Recomputed", "Planned GB", "Launches", "Device ms", "Host ms", "MFU"]
    print(f"| {' | '.join(columns)} | Tokens/s per GPU | Bar |\n|{' --- |' * (len(columns) + 2)}")
    missed = []
    for name, execution, bar, handicap in cases:
        priced, batch = price(execution, tries), execution.recipe.train.batch_size
        device, host = device_seconds(execution, priced), step_host_seconds(execution, priced)
        is_met = not bar or (mfu(execution, device) >= bar and host < device)
        verdict = f"Meets {bar:.0%}" if is_met else f"**Misses {bar:.0%}**" + f": {handicap}" * bool(handicap)
        print(
            f"| {name} | {batch} | {execution.load.tokens:,} | {execution.recomputed_layers} of {execution.depth} | "
            f"{plan_memory(execution).total / 1e9:.0f} | {priced.launches:,} | {device * 1e3:,.0f} | "
            f"{host * 1e3:,.0f} | {_figures(execution, device, host)} | {verdict if bar else 'None'} |",
            flush=True,
        )
        for operator, own in sorted(priced.seconds.items(), key=lambda each: -each[1])[: 15 * with_operators]:
            print(f"  {operator:<32}{own * 1e3:>8.1f} ms")
        missed += [name] * (not is_met and not handicap)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--image", action="store_true", help="give each of the recipe's records one")
    parser.add_argument("--operators", action="store_true", help="also list those that take longest")
    parser.add_argument("--tries", type=int, default=5, help="of the host's time")
    given = parser.parse_args()
    print("Calculated for eight H100s, not measured. Times are one rank's, for a step; launches are a micro-batch's.\n")
    with tempfile.TemporaryDirectory() as folder:
        if given.recipe:
            cases = [Case(given.recipe, on_h100s(Recipe.from_file(given.recipe, given.overrides), given.image))]
        else:
            cases = list(_cases(Path(folder)))
        if missed := print_table(cases, max(1, given.tries), given.operators):
            raise SystemExit(f"Below its bar, or slower on the host than on the device: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
