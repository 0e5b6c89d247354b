"""`vltrain score`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from vltrain.cli import data_options, options
from vltrain.errors import command_line


def score(
    model: options.Model,
    records: Annotated[Path, typer.Option("--input", help="A dataset of conversations or pairs.")],
    output: Annotated[Path, typer.Option(help="A new file for the scores, one line per record, in order.")],
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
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
    system: data_options.System = None,
    chat_template: options.ChatTemplate = None,
    revision: options.Revision = None,
    base_model: options.BaseModel = None,
) -> None:
    """Give every record of a dataset its reward or its class scores."""
    flags = dict(locals())
    with command_line():
        options.require_new(output)

        from vltrain.checkpoint.adapters.opening import OpenedModel
        from vltrain.engine.offline.records import read_records
        from vltrain.engine.offline.score_file import score_file
        from vltrain.engine.service import Service

        opened = OpenedModel(model, base_model, revision)
        read = read_records(opened, records, data_options.reading_of(flags))
        with closing(Service(opened, options.engine_options(flags))) as service:
            score_file(service, read, output)
