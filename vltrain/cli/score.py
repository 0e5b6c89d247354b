"""`vltrain score`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from vltrain.cli.options import Dtype, Kernels, MaxImageTokens, Model, TensorParallelSize
from vltrain.errors import UserError, command_line


def score(
    model: Model,
    records: Annotated[Path, typer.Option("--input", help="Conversations or pairs, in JSON Lines.")],
    output: Annotated[Path, typer.Option(help="A new file for their scores, a line each, in order.")],
    dtype: Dtype = "auto",
    kernels: Kernels = "auto",
    tensor_parallel_size: TensorParallelSize = 1,
    max_image_tokens: MaxImageTokens = None,
) -> None:
    """Give every record of a dataset its reward or its class scores."""
    with command_line():
        if output.exists():
            raise UserError(f"{output} already exists. Remove it, or name another --output.")

        from vltrain.engine.options import EngineOptions
        from vltrain.engine.score_file import score_file
        from vltrain.engine.service import Service

        options = {
            "dtype": dtype,
            "kernels": kernels,
            "tensor_parallel_size": tensor_parallel_size,
            "max_image_tokens": max_image_tokens,
        }
        with closing(Service(model, EngineOptions.of(options))) as service:
            score_file(service, records, output)
