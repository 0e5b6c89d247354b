"""`vltrain compare`."""

import json
from typing import Annotated

import typer

from vltrain.errors import command_line


def compare(
    a: Annotated[str, typer.Argument(help="A run folder, an evaluated checkpoint, or a file of answers or scores.")],
    b: Annotated[list[str], typer.Argument(help="Another, or several to compare with A. Differences are B less A.")],
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metrics", "--metric", help="Compare, and mark the records, by these alone. Default: all."),
    ] = None,
    show: Annotated[int, typer.Option(min=0, help="The most records to print in each list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every changed record.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="Of the resampling.")] = 0,
) -> None:
    """Set evaluations side by side, with the records fixed and broken."""
    with command_line():
        from vltrain.training.compare import comparison
        from vltrain.training.compare.summary import summary

        names = [name.strip() for each in metrics or () for name in each.split(",") if name.strip()]
        results = [comparison.compare(a, each, names, seed) for each in b]
        if as_json:
            print(json.dumps(results if len(b) > 1 else results[0], indent=1))
        else:
            print(summary(results, show))
