"""`vltrain serve`, and the `server.py` scripts."""

from typing import Annotated

import typer

from vltrain.cli.options import Dtype, MaxImageTokens, Model, TensorParallelSize
from vltrain.errors import command_line


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="VLTRAIN_API_KEY", help="Needed on all routes but /health.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="The name that requests give. Default: MODEL.")] = None,
    dtype: Dtype = "auto",
    max_model_len: Annotated[
        int | None, typer.Option(help="Tokens of prompt and answer. Default: the model's.")
    ] = None,
    max_num_seqs: Annotated[int | None, typer.Option(help="Requests that run at once. Default: 64.")] = None,
    max_num_batched_tokens: Annotated[int | None, typer.Option(help="Tokens per step. Default: 2048.")] = None,
    kv_cache_tokens: Annotated[int | None, typer.Option(help="The KV pool's size. Default: from free memory.")] = None,
    gpu_memory_utilization: Annotated[
        float | None, typer.Option(help="The share of each GPU to use. Default: 0.9.")
    ] = None,
    tensor_parallel_size: TensorParallelSize = 1,
    max_image_tokens: MaxImageTokens = None,
    enforce_eager: Annotated[bool, typer.Option("--enforce-eager", help="The engine always runs eagerly.")] = False,
    no_prefix_caching: Annotated[
        bool, typer.Option("--no-enable-prefix-caching", help="The engine has no prefix cache.")
    ] = False,
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    from vltrain.engine.options import EngineOptions
    from vltrain.serve import server

    with command_line():
        options = {
            "dtype": dtype,
            "max_model_len": max_model_len,
            "max_num_seqs": max_num_seqs,
            "max_num_batched_tokens": max_num_batched_tokens,
            "kv_cache_tokens": kv_cache_tokens,
            "gpu_memory_utilization": gpu_memory_utilization,
            "tensor_parallel_size": tensor_parallel_size,
            "max_image_tokens": max_image_tokens,
        }
        server.serve(model, EngineOptions.of(options), host, port, served_model_name, api_key)
