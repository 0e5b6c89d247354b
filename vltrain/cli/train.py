"""`vltrain train`, and what each launched rank runs."""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from vltrain.errors import UserError, command_line

RecipeFile = Annotated[Path, typer.Argument(help="The recipe, in YAML.", show_default=False)]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Changes to it, such as train.lr=1e-4.", show_default=False)
]

_SECONDS_FOR_THE_FIRST_RANK = 20


def train(
    recipe: RecipeFile,
    overrides: Overrides = None,
    num_gpus: Annotated[
        int | None, typer.Option("--num-gpus", "--num_gpus", min=1, help="Ranks to start. Default: one per GPU.")
    ] = None,
) -> None:
    """Fine-tune a model as a recipe says."""
    import torch

    ranks = num_gpus or torch.cuda.device_count()
    if ranks <= 1 or "RANK" in os.environ:
        train_rank(recipe, overrides)
        return
    # Given a count, the launcher disregards CUDA_VISIBLE_DEVICES, so it gets one only when the user gave one.
    launcher = ["-m", "deepspeed.launcher.runner", *([f"--num_gpus={num_gpus}"] if num_gpus else [])]
    os.execv(
        sys.executable, [sys.executable, *launcher, "--module", "vltrain.training", str(recipe), *(overrides or ())]
    )


def train_rank(
    recipe: RecipeFile,
    overrides: Overrides = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # also in the environment
) -> None:
    """Fine-tune a model as a recipe says."""
    from vltrain.training.recipe import Recipe

    with command_line(verbose=os.environ.get("RANK", "0") == "0"):
        try:
            parsed = Recipe.from_file(recipe, overrides or ())

            from vltrain.training.job import train

            train(parsed)
        except UserError:
            # Each host's first rank reports any rank's fault. The launcher ends this one as soon as that one has left.
            time.sleep(0 if os.environ.get("LOCAL_RANK", "0") == "0" else _SECONDS_FOR_THE_FIRST_RANK)
            raise
