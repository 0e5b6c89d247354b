"""A recipe in vltrain and in TRL: `python -m benchmarks.training recipe.yaml [key.path=value ...]`.

Each trains for one epoch, in a fresh process, on all records of the dataset's first images. Images therefore recur
as often as in an epoch over the whole set. Of text pairs it takes the first ones. The clock covers every step with its
data loading, and no start-up.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.support.ceilings import ceilings
from benchmarks.support.ratios import ratio_of
from vltrain import Recipe
from vltrain.platform.device import choose_dtype, claim_device

ONE_EPOCH = ("data.validation=", "eval=", "train.steps=", "train.epochs=1")


def write_subset(source: Path, target: Path, images: int) -> int:
    records = [json.loads(line) for line in source.read_text("utf-8").splitlines()]
    if "images" not in records[0]:
        target.write_text("".join(json.dumps(record) + "\n" for record in records[:images]), "utf-8")
        return len(records[:images])
    kept = list(dict.fromkeys(record["images"][0] for record in records))[:images]
    subset = [
        {"messages": record["messages"], "images": [str(source.parent.resolve() / record["images"][0])]}
        for record in records
        if record["images"][0] in kept
    ]
    target.write_text("".join(json.dumps(record) + "\n" for record in subset), "utf-8")
    return len(subset)


def train_ours(recipe: Recipe) -> float:
    from vltrain.training.job import open_job

    with open_job(recipe) as job:
        job.fit()
    return sum(row["seconds"] for row in job.run.metrics)


def train_trl(accumulation: int, weights: str, recipe: Recipe) -> float:
    from benchmarks.support.trl_peer import train

    return train(recipe, accumulation, weights)


def measured(train: Callable[[Recipe], float], recipe: Recipe) -> tuple[float, float]:
    """Seconds in training steps, and the peak memory in GB of the device that did the work."""
    seconds = train(recipe)
    if torch.cuda.is_available():
        return seconds, torch.cuda.max_memory_reserved() / 1e9
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--images", "--pairs", type=int, default=40)
    parser.add_argument(
        "--accumulation", type=int, nargs="+", default=[1], help="TRL runs once with each; more means less padding"
    )
    parser.add_argument(
        "--peer-weights",
        nargs="+",
        choices=["bfloat16", "float32"],
        help="TRL runs once with each; by default the training dtype. In float32 it updates as exactly as vltrain",
    )
    parser.add_argument("--rounds", type=int, default=3, help="the sides alternate, and the median ratio is given")
    options = parser.parse_args()
    recipe = Recipe.from_file(options.recipe, [*ONE_EPOCH, *options.overrides])
    recipe.train.dtype = choose_dtype(recipe.train.dtype, torch.bfloat16, claim_device()).name  # type: ignore[assignment]
    peers = {
        f"TRL, {weights} weights, accumulating {count}": partial(train_trl, count, weights)
        for weights in options.peer_weights or [recipe.train.dtype]
        for count in options.accumulation
    }
    sides: dict[str, Callable[[Recipe], float]] = {**peers, "vltrain": train_ours}
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory() as scratch:
        records = write_subset(Path(str(recipe.data.train)), Path(scratch, "train.jsonl"), options.images)
        recipe.data.train = f"{scratch}/train.jsonl"
        for round_number in range(options.rounds):
            for name, train in sides.items():
                recipe.output = f"{scratch}/{name}-{round_number}"
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, gigabytes = process.submit(measured, train, recipe).result()
                shutil.rmtree(recipe.output, ignore_errors=True)
                results[name].append((records / seconds, gigabytes))
                print(f"{name:<40} {records / seconds:6.2f} records/s  {gigabytes:5.2f} GB at peak", flush=True)
    for peer in peers:
        speed, memory = (ratio_of(*([row[i] for row in results[side]] for side in ("vltrain", peer))) for i in (0, 1))
        print(f"{records} records, {recipe.train.dtype}, beside {peer}: speed {speed}, memory {memory}")
    print(f"Ceilings: {ceilings()}")


if __name__ == "__main__":
    main()
