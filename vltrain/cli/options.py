"""Flags that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from vltrain.errors import UserError

if TYPE_CHECKING:
    from vltrain.engine.options import EngineOptions


def _tokens(text: str) -> int:
    """As in vLLM, 8k is 8000 and 8K is 8192."""
    unit = {"k": 1000, "K": 1024}.get(text[-1:])
    return int(text[:-1]) * unit if unit else int(text)


Model = Annotated[
    str,
    typer.Argument(
        help="A model or an adapter (a folder or a hub id), a checkpoint or a run folder.", show_default=False
    ),
]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a MODEL on the hub.")]
BaseModel = Annotated[
    str | None, typer.Option(help="Where the base of an adapter or a checkpoint is, if it has moved or is not named.")
]
JsonSchema = Annotated[
    str | None, typer.Option(metavar="FILE", help="A JSON schema that every answer is held to as it is generated.")
]
ChatTemplate = Annotated[Path | None, typer.Option(help="A Jinja file, in place of the model's template.")]
Dtype = Annotated[
    str, typer.Option(help="auto (the checkpoint's, if the device runs it), float32, bfloat16 or float16.")
]
Quantization = Annotated[
    str | None,
    typer.Option("--quantization", "-q", help="Quantise the decoder's weights as they load: int8, int4, fp8 or nf4."),
]
Speculative = Annotated[
    Literal["ngram"] | None,
    typer.Option(
        help="Speculative decoding with n-gram draft tokens. It speeds up answers that copy from their prompt."
    ),
]
TensorParallelSize = Annotated[
    int,
    typer.Option(
        "--tensor-parallel-size",
        "-tp",
        help="The number of GPUs (ranks) to split each layer over. Their processes are started for you.",
    ),
]
Kernels = Annotated[
    str, typer.Option(help="auto, reference, or a list such as attention=torch,norm=reference. See vltrain doctor.")
]
Collectives = Annotated[Literal["auto", "nccl", "gloo"], typer.Option(help="The library that connects the ranks.")]
MaxImageTokens = Annotated[int | None, typer.Option(help="The most tokens for one image. Default: as trained.")]
MaxModelLen = Annotated[
    int | None,
    typer.Option(
        parser=_tokens,
        metavar="<int>",
        help="The most tokens in a prompt and its answer together. Default: the model's context length.",
    ),
]
MaxNumBatchedTokens = Annotated[
    int | None, typer.Option(help="The most tokens in one step. Longer prompts are prefilled in chunks. Default: 2048.")
]
GpuMemoryUtilization = Annotated[
    float | None, typer.Option(help="The share of each GPU's memory to use. Default: 0.9.")
]


def require_new(output: Path | None) -> None:
    if output and output.exists():
        raise UserError(f"{output} already exists. Name another --output.")


def engine_options(flags: Mapping[str, Any]) -> "EngineOptions":
    """Of a command's arguments, those that are named like an option of the engine."""
    from vltrain.engine.options import EngineOptions

    return EngineOptions.of({name: value for name, value in flags.items() if name in EngineOptions.model_fields})
