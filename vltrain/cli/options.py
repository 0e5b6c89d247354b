"""Flags that several commands share."""

from typing import Annotated, Literal

import typer

Model = Annotated[str, typer.Argument(help="A model's folder, or a hub id.", show_default=False)]
Dtype = Annotated[
    str, typer.Option(help="auto (the checkpoint's, if the device runs it), float32, bfloat16 or float16.")
]
TensorParallelSize = Annotated[
    int, typer.Option("--tensor-parallel-size", "-tp", help="Ranks to divide the model over; they are started for you.")
]
Kernels = Annotated[
    str, typer.Option(help="auto, reference, or a list such as attention=torch,norm=reference. See vltrain doctor.")
]
Collectives = Annotated[Literal["auto", "nccl", "gloo"], typer.Option(help="The library that connects the ranks.")]
MaxImageTokens = Annotated[int | None, typer.Option(help="Feature tokens per image. Default: as trained.")]
