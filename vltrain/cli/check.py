"""`vltrain check`."""

import re
from typing import Annotated

import typer

from vltrain.cli.train import Overrides, RecipeFile
from vltrain.errors import UserError, command_line


def check(
    recipe: RecipeFile,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="GPUs to plan for, over all hosts. Default: this host's.")
    ] = None,
    gpu_memory: Annotated[str | None, typer.Option(help="Of each, such as 80GB or 24GiB.")] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also train a shrunken model in this layout, and compare with one process.")
    ] = False,
    decode: Annotated[bool, typer.Option("--decode", help="Open all media fully, and tokenise every record.")] = False,
) -> None:
    """Validate a recipe and its data, and plan its memory. It needs neither weights nor a GPU."""
    with command_line():
        from vltrain.training.recipe import Recipe

        parsed, capacity = Recipe.from_file(recipe, overrides or ()), None if gpu_memory is None else _bytes(gpu_memory)

        from vltrain.training.check import check

        check(parsed, gpus, capacity, verify, decode)


def _bytes(text: str) -> float:
    found = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*(?:([MGT])(I)?B?)?\s*", text.upper())
    if not found or not float(found[1]):
        raise UserError(f"--gpu-memory is '{text}'. Write it as 80GB, 24GiB or 16000MB.")
    return float(found[1]) * (1024 if found[3] else 1000) ** (2 + "MGT".index(found[2] or "G"))
