"""A recipe under each override of `train.kernels`, beside `auto`: `python -m benchmarks.kernel_overrides recipe.yaml`.

They take turns in one process, for an epoch over the same few images. A speed above 1 means that `auto` chose badly.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.support.ratios import ratio_of
from benchmarks.training import ONE_EPOCH, train_ours, write_subset
from vltrain import Recipe

_IN_A_DENSE_MODEL = ("matmul", "attention", "rotary", "norm", "activation", "cross_entropy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--kernels", nargs="+", default=["reference", "cpp", *(f"{name}=reference" for name in _IN_A_DENSE_MODEL)]
    )
    options = parser.parse_args()
    recipe = Recipe.from_file(options.recipe, [*ONE_EPOCH, *options.overrides])
    seconds: dict[str, list[float]] = {override: [] for override in ("auto", *options.kernels)}
    with tempfile.TemporaryDirectory() as scratch:
        write_subset(Path(str(recipe.data.train)), Path(scratch, "train.jsonl"), options.images)
        recipe.data.train = f"{scratch}/train.jsonl"
        for number, override in enumerate(["auto", *list(seconds) * options.rounds]):  # the first warms the process up
            recipe.output, recipe.train.kernels = f"{scratch}/{number}", override
            seconds[override].append(train_ours(recipe))
    for override in options.kernels:
        print(f"{override:<26} speed {ratio_of(seconds['auto'][1:], seconds[override])}")


if __name__ == "__main__":
    main()
