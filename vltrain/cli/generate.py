"""`vltrain generate`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from vltrain.cli import data_options, options
from vltrain.errors import UserError, command_line


def generate(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Option(help="One question; its answer is streamed. Default, with media: as trained.")
    ] = None,
    image: Annotated[list[Path] | None, typer.Option(help="Shown before the prompt; may be repeated.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="Shown after the images; may be repeated.")] = None,
    system: data_options.System = None,
    records: Annotated[Path | None, typer.Option("--input", help="A dataset, in place of a prompt.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(help="A file for the answers, one line per record, in order. An unfinished file is resumed."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(help="The most tokens in an answer. Default: enough for the reference answers, and at least 512."),
    ] = None,
    temperature: Annotated[float, typer.Option(help="The sampling temperature. 0 is greedy decoding.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="For repeatable sampling.")] = None,
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    speculative: options.Speculative = None,
    kernels: options.Kernels = "auto",
    tensor_parallel_size: options.TensorParallelSize = 1,
    max_image_tokens: options.MaxImageTokens = None,
    max_model_len: options.MaxModelLen = None,
    max_num_batched_tokens: options.MaxNumBatchedTokens = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    columns: data_options.Columns = None,
    question: data_options.Question = None,
    boxes: data_options.BoxesInText = None,
    media_root: data_options.MediaRoot = None,
    encoding: data_options.Encoding = None,
    chat_template: options.ChatTemplate = None,
    json_schema: options.JsonSchema = None,
    revision: options.Revision = None,
    base_model: options.BaseModel = None,
) -> None:
    """Answer one prompt, or every record of a dataset."""
    flags = dict(locals())
    with command_line():
        if records and (image or video):
            raise UserError("media belong in the records of --input. Drop those flags.")
        if (prompt is None and not image and not video) == (records is None) or (records is None) != (output is None):
            raise UserError("give either --prompt, or --input with --output.")
        if not records and (columns or question or boxes or encoding or media_root):
            raise UserError(
                "--column, --question, --boxes, --media-root and --encoding are for the records of --input. Drop them."
            )

        from vltrain.checkpoint.adapters.opening import OpenedModel
        from vltrain.engine.offline.answer_file import answer_file, with_room_for
        from vltrain.engine.offline.json_schema import held_to, read_schema
        from vltrain.engine.offline.records import read_records
        from vltrain.engine.service import Service
        from vltrain.inputs.conversation import parse_conversation

        engine, schema = options.engine_options(flags), read_schema(json_schema) if json_schema else None
        opened = OpenedModel(model, base_model, revision)
        settings = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        if records and output:
            read = read_records(opened, records, data_options.reading_of(flags))
            answer_file(opened, engine, read, output, settings, schema)
            return
        with closing(Service(opened, engine)) as service:
            served = with_room_for((), service.catalog.base)
            sampling = served.sampling(settings | held_to(schema))
            if system is not None:
                served.pipeline.run_settings.system = system
            if prompt is None and served.pipeline.run_settings.question is None:
                raise UserError(f"{model} was not trained with one question for all its media. Give --prompt.")
            parts: list[dict[str, Any]] = [{"type": "image", "image": path} for path in image or []]
            parts += [{"type": "video", "video": path} for path in video or []]
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": prompt or ""}]}]
            encoded = served.prompt(parse_conversation(messages, Path()), sampling)
            thinks = False
            for piece in service.stream(served, encoded, sampling):
                print(piece.reasoning or "", end="", file=sys.stderr, flush=True)
                if thinks and (piece or piece.finish_reason):
                    print(file=sys.stderr)
                thinks = (thinks or bool(piece.reasoning)) and not piece
                print(piece, end="", flush=True)
            print()
            if piece.finish_reason == "length":
                print("The answer was cut. Raise --max-tokens.", file=sys.stderr)
