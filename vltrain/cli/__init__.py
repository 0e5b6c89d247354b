"""The commands. Each imports what is heavy only when it runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vltrain import __version__
from vltrain.cli.check import check
from vltrain.cli.compare import compare
from vltrain.cli.doctor import doctor
from vltrain.cli.evaluate import evaluate
from vltrain.cli.export import export
from vltrain.cli.generate import generate
from vltrain.cli.init import init
from vltrain.cli.score import score
from vltrain.cli.serve import ServeCommand, serve
from vltrain.cli.train import train, train_rank


def _application(**settings: Any) -> typer.Typer:
    # Plain help: the boxed kind cuts long flags short.
    return typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False, **settings)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"vltrain {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Those that come before a command's name."""


def main() -> None:
    """The `vltrain` command."""
    summary = "Fine-tune and serve vision-language and mixture-of-experts models."
    application = _application(help=summary, no_args_is_help=True, callback=_options)
    for command in (init, check, train, export, generate, score, compare, doctor):
        application.command()(command)
    application.command("eval")(evaluate)
    application.command(cls=ServeCommand)(serve)
    application()


def run_training() -> None:
    """Be one rank of a training job, as the command line says. This is what a launcher starts."""
    application = _application()
    application.command()(train_rank)
    application()


def run_server(folder: Path | None = None) -> None:
    """Serve as the command line says. If `folder` holds a model, that is the default one."""
    application = _application()
    application.command(cls=ServeCommand)(serve)
    application(default_map={"model": str(folder)} if folder and (folder / "config.json").is_file() else None)
