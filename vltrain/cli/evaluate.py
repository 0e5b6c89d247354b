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
    records: Annotated[str, typer.Option("--input", help="A file, folder, glob or hub dataset.")],
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metrics", "--metric", help="Such as exact_match,anls or file.py:function; may be repeated."),
    ] = None,
    split_by: Annotated[str | None, typer.Option(help="A column: each metric is also given for each value.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new file for each record's answer or scores.")] = None,
    max_records: Annotated[
        int | None, typer.Option(min=1, help="A sample of so many, the same that a run takes. Default: all.")
    ] = None,
    max_new_tokens: Annotated[
        str, typer.Option(metavar="<int|auto>", help="The longest answer. auto goes by the references.")
    ] = "auto",
    reward_model: Annotated[str | None, typer.Option(help="A reward model's export, to score the answers.")] = None,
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
        typer.Option(help="Whose loss. Default: as the model's head or the records suggest."),
    ] = None,
) -> None:
    """Measure any model as the trainer does. Prints one JSON object."""
    flags = dict(locals())
    with command_line():
        options.require_new(output)

        from vltrain.checkpoint.adapters.opening import OpenedModel
        from vltrain.data.formats.sources import find_files
        from vltrain.inputs.run_settings import RunSettings
        from vltrain.training.evaluation.standalone import evaluate_model

        engine = options.engine_options(flags)
        settings = {"split_by": split_by, "max_new_tokens": max_new_tokens, "reward_model": reward_model}
        names = metrics and [name.strip() for each in metrics for name in each.split(",") if name.strip()]
        reading = data_options.reading_of(flags)
        run = RunSettings.of(OpenedModel(model).folder)
        files = find_files(records, "validation", reading, split, run=run)
        results = evaluate_model(model, files, engine, {**settings, "metrics": names}, max_records, output, task)
        print(json.dumps(results, indent=1))
