"""`vltrain eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from vltrain.cli import data_options, options
from vltrain.errors import command_line
from vltrain.training.tasks import TaskName


def evaluate(
    model: options.Model,
    records: Annotated[
        str | None,
        typer.Option("--input", help="A file, folder, glob or hub dataset. Default: the run's validation records."),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metrics", "--metric", help="Such as exact_match,anls or file.py:function; may be repeated."),
    ] = None,
    split_by: Annotated[str | None, typer.Option(help="A column: each metric is also given for each value.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new file for each record's answer or scores.")] = None,
    max_records: Annotated[
        int | None,
        typer.Option(min=1, help="A sample of so many, the same that a run takes. Default: all, or the run's own."),
    ] = None,
    max_new_tokens: Annotated[
        str | None,
        typer.Option(metavar="<int|auto>", help="The longest answer. Default: the run's, or auto, by the references."),
    ] = None,
    reward_model: Annotated[str | None, typer.Option(help="A reward model, to score the answers.")] = None,
    split: Annotated[str | None, typer.Option(help="A dataset's split, or a sheet. Default: validation.")] = None,
    columns: data_options.Columns = None,
    question: data_options.Question = None,
    boxes: data_options.BoxesInText = None,
    media_root: data_options.MediaRoot = None,
    encoding: data_options.Encoding = None,
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    kernels: options.Kernels = "auto",
    max_image_tokens: options.MaxImageTokens = None,
    system: data_options.System = None,
    chat_template: options.ChatTemplate = None,
    task: Annotated[
        TaskName | None,
        typer.Option(help="Whose loss. Default: the run's, or as the model's head or the records suggest."),
    ] = None,
    json_schema: options.JsonSchema = None,
    report: Annotated[Path | None, typer.Option(help="A new HTML file, for the report on each record.")] = None,
    revision: options.Revision = None,
    base_model: options.BaseModel = None,
) -> None:
    """Measure any model as the trainer does. Prints one JSON object.

    A run, and whatever lies in its folder, is measured with the run's own task, metrics and settings.
    """
    flags = dict(locals())
    with command_line():
        from vltrain.training.evaluation import standalone

        print(json.dumps(standalone.evaluate(data=flags.pop("records"), **flags), indent=1))
