"""`vltrain train`, and what each launched rank runs."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from vltrain.errors import UserError, command_line
from vltrain.platform.terminal import activity
from vltrain.training.distributed.placement import check_world_size, read_placement
from vltrain.training.distributed.stopping import Stopped, stop_on_signals

logger = logging.getLogger(__name__)

RecipeFile = Annotated[Path, typer.Argument(help="The recipe, in YAML.", show_default=False)]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Changes to it, such as train.lr=1e-4.", show_default=False)
]

_SECONDS_FOR_THE_FIRST_RANK = 20


@contextmanager
def _stoppable(verbose: bool = True) -> Iterator[None]:
    try:
        with command_line(verbose), stop_on_signals(is_command=True):
            yield
    except Stopped as stop:
        raise SystemExit(128 + stop.signal) from None


def _importing_torch() -> AbstractContextManager[None]:
    """Told only to a person who waits, so that a log holds nothing but the error if the recipe has one."""
    return activity("Importing torch") if os.isatty(2) else nullcontext()


def train(
    recipe: RecipeFile,
    overrides: Overrides = None,
    num_gpus: Annotated[
        int | None,
        typer.Option("--num-gpus", "--num_gpus", min=1, help="Ranks on this host. Default: one per visible GPU."),
    ] = None,
) -> None:
    """Fine-tune a model as a recipe says."""
    with _stoppable():
        with _importing_torch():
            from vltrain.training.distributed.processes import ranks_to_start, run_ranks

        task = read_placement()
        if (count := ranks_to_start(task, num_gpus)) > 1:
            check_world_size(task, count)
            if task.warning:
                logger.warning(task.warning)
    if count > 1:
        raise typer.Exit(run_ranks(task, count, ["-m", "vltrain.training", "--", str(recipe), *(overrides or ())]))
    train_rank(recipe, overrides)


def train_rank(
    recipe: RecipeFile,
    overrides: Overrides = None,
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,  # also in the environment
) -> None:
    """Fine-tune a model as a recipe says."""
    with command_line():
        placement = read_placement()
    with _stoppable(verbose=placement.rank == 0):
        try:
            with _importing_torch():
                from vltrain import Recipe

                parsed = Recipe.from_file(recipe, overrides or ())
            with activity("Importing DeepSpeed"):
                from vltrain import train

            train(parsed)
        except UserError:
            # Each host's first rank reports any rank's fault. The launcher ends this one as soon as that one has left.
            time.sleep(0 if placement.local_rank == 0 else _SECONDS_FOR_THE_FIRST_RANK)
            raise
