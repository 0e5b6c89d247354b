"""`vltrain init`."""

from pathlib import Path
from typing import Annotated

import typer

from vltrain.cli import data_options, options
from vltrain.errors import UserError, command_line
from vltrain.training.tasks import TaskName


def init(
    model: options.Model,
    data: Annotated[str, typer.Argument(help="A file, folder, glob or hub dataset.", show_default=False)],
    output: Annotated[Path, typer.Option(help="A new file for the recipe.")] = Path("recipe.yaml"),
    name: Annotated[str, typer.Option(help="The run's folder, under runs/.")] = "mine",
    validation: Annotated[
        str | None, typer.Option(help="Default: a split or a file that is named so, or a share of DATA.")
    ] = None,
    task: Annotated[TaskName | None, typer.Option(help="Default: as the model's head or the records suggest.")] = None,
    columns: data_options.Columns = None,
    question: data_options.Question = None,
    boxes: data_options.BoxesInText = None,
    media_root: data_options.MediaRoot = None,
    encoding: data_options.Encoding = None,
    system: data_options.System = None,
) -> None:
    """Write a starter recipe for a model and a dataset. From an adapter or a run, it goes on from that."""
    flags = dict(locals())
    with command_line():
        options.require_new(output)

        from vltrain.training.recipe.init import starter_recipe

        reading = data_options.reading_of(flags)
        text, notes = starter_recipe(model, data, validation, task, reading, name)
        try:
            output.write_text(text, "utf-8")
        except OSError as error:
            raise UserError(f"{output} can't be written ({error.strerror}). Name another --output.") from None
        print(text, *notes, f"Wrote {output}. Next: vltrain check {output}, and then vltrain train {output}", sep="\n")
