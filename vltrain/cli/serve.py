"""`vltrain serve`, and the `server.py` scripts. Flags have vLLM's names where it has one."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option
from typer.core import TyperCommand

from vltrain.cli import options
from vltrain.errors import UserError, command_line

_NO_EFFECT = "Accepted for compatibility. It has no effect."
_TAKES_SEVERAL: dict[str, Callable[[str], bool]] = {
    "--lora-modules": lambda word: "=" in word or word.startswith("{"),
    "--allowed-media-domains": lambda word: "/" not in word and not Path(word).is_dir(),
    "--allowed-origins": lambda word: "://" in word,
}


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """As in vLLM, some flags take several values in a row."""
        words: list[str] = []
        for word in args:
            if (flag := word.partition("=")[0]) in _TAKES_SEVERAL and flag != word:
                words += word.split("=", 1)
                continue
            flag = words[-2] if len(words) > 1 else ""
            goes_on = flag in _TAKES_SEVERAL and not word.startswith("-") and _TAKES_SEVERAL[flag](word)
            words += [flag, word] if goes_on else [word]
        return super().parse_args(ctx, words)


def serve(
    model: options.Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, Option(help="The model's name in requests; may be repeated. Default: MODEL.")
    ] = None,
    revision: options.Revision = None,
    base_model: options.BaseModel = None,
    lora_modules: Annotated[
        list[str] | None,
        Option(help="NAME=PATH for each LoRA adapter, checkpoint or run. A request's model field chooses one."),
    ] = None,
    allow_other_base: Annotated[
        bool, Option("--allow-other-base", help="Serve adapters on weights that they were not trained on.")
    ] = False,
    chat_template: Annotated[Path | None, Option(help="A Jinja file, in place of the model's template.")] = None,
    reasoning_parser: Annotated[
        str | None,
        Option(help="How thoughts are written: qwen3, deepseek_r1, gemma4 or none. Default: from the chat template."),
    ] = None,
    tool_call_parser: Annotated[
        str | None,
        Option(help="How calls are written: hermes, qwen3_coder, qwen3_xml or gemma4. Default: from the template."),
    ] = None,
    max_image_tokens: options.MaxImageTokens = None,
    dtype: options.Dtype = "auto",
    quantization: options.Quantization = None,
    speculative: options.Speculative = None,
    kernels: options.Kernels = "auto",
    collectives: options.Collectives = "auto",
    enforce_eager: Annotated[
        bool, Option("--enforce-eager", help="Don't use CUDA graphs (on a CPU, recorded steps) for decoding.")
    ] = False,
    async_scheduling: Annotated[
        bool | None,
        Option(
            help="Schedule a step while the last one runs. Default: on a GPU, without pipeline stages or --speculative."
        ),
    ] = None,
    tensor_parallel_size: options.TensorParallelSize = 1,
    pipeline_parallel_size: Annotated[
        int, Option("--pipeline-parallel-size", "-pp", help="The number of pipeline stages to divide the layers over.")
    ] = 1,
    enable_expert_parallel: Annotated[
        bool, Option("--enable-expert-parallel", help="Give each tensor-parallel rank whole experts of a MoE model.")
    ] = False,
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: Annotated[int | None, Option(help="The most sequences that run at once. Default: 64.")] = None,
    max_num_batched_tokens: options.MaxNumBatchedTokens = None,
    kv_cache_tokens: Annotated[
        int | None, Option(help="The size of the KV cache, in tokens. Default: from free memory.")
    ] = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the KV cache of prompts that begin alike.")] = True,
    encoder_cache_mb: Annotated[int | None, Option(help="Host memory for image features. Default: 1024.")] = None,
    api_key: Annotated[
        str | None,
        Option(help="Needed on all routes but /health and the chat page. Default: $VLTRAIN_API_KEY or $VLLM_API_KEY."),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, Option(help="Other sites whose pages may call the server, and a proxy's public address.")
    ] = None,
    enable_runtime_updates: Annotated[
        bool, Option("--enable-runtime-updates", help="Turn on the routes that load adapters and new weights.")
    ] = False,
    allowed_local_media_path: Annotated[
        list[Path] | None, Option(help="A folder whose files requests may name; may be repeated.")
    ] = None,
    allowed_media_domains: Annotated[list[str] | None, Option(help="Hosts that media may be fetched from.")] = None,
    limit_mm_per_prompt: Annotated[
        str,
        Option(
            help='The most images and videos in a prompt. Default: {"image": 256, "video": 16}.', show_default=False
        ),
    ] = "{}",
    max_image_pixels: Annotated[
        int | None, Option(min=1, help="The most pixels in an image, before resizing. Default: 80 million.")
    ] = None,
    max_body_mb: Annotated[
        int | None,
        Option(min=1, help="The largest request body, and separately the most media that it may name. Default: 128."),
    ] = None,
    max_queued_requests: Annotated[
        int, Option(min=0, help="The most sequences that may wait. Further requests get a 503.")
    ] = 1024,
    shutdown_timeout: Annotated[int, Option(min=0, help="Seconds for requests to finish after SIGTERM.")] = 120,
    # Other servers need these. They ask for what this one always does.
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="No model's code is ever run.")] = False,
    enable_lora: Annotated[bool, Option("--enable-lora", help=_NO_EFFECT)] = False,
    enable_mm_embeds: Annotated[bool, Option("--enable-mm-embeds", help=_NO_EFFECT)] = False,
    enable_auto_tool_choice: Annotated[bool, Option("--enable-auto-tool-choice", help=_NO_EFFECT)] = False,
    expert_distribution_recorder_mode: Annotated[Literal["stat"], Option(help=_NO_EFFECT)] = "stat",
) -> None:
    """Serve a model over an OpenAI-compatible API."""
    flags = dict(locals())
    with command_line():
        flags["lora_modules"], counts = _adapters(lora_modules or []), _counts(limit_mm_per_prompt)
        key = _key(api_key)

        from vltrain.inputs.media.access import MediaAccess
        from vltrain.inputs.media.images import MAX_PIXELS
        from vltrain.platform.paths import typed_path
        from vltrain.serve import server
        from vltrain.serve.origins import read_origin
        from vltrain.serve.state import Settings

        folders = [typed_path(folder).absolute() for folder in allowed_local_media_path or ()]
        hosts = [name.strip() for names in allowed_media_domains or () for name in names.split(",")]
        settings = Settings(
            names=served_model_name or [model, Path(model).name],
            api_key=key,
            access=MediaAccess(folders, hosts, counts, max_image_pixels or MAX_PIXELS),
            max_body_bytes=max_body_mb << 20 if max_body_mb else Settings.max_body_bytes,
            max_queued_requests=max_queued_requests,
            allows_updates=enable_runtime_updates,
            allowed_origins=[read_origin(each) for text in allowed_origins or () for each in _origins(text)],
        )
        server.serve(model, options.engine_options(flags), settings, host, port, shutdown_timeout)


def _key(flag: str | None) -> str | None:
    """The first that is set. Typer would take an empty variable, such as a secret that failed to load, for none."""
    sources = {"--api-key": flag, **{name: os.environ.get(name) for name in ("VLTRAIN_API_KEY", "VLLM_API_KEY")}}
    for source, key in sources.items():
        if key is None:
            continue
        if not (key := key.strip()):  # a header loses the space around it too
            raise UserError(f"the API key in {source} is empty. Give one, or unset {source} to serve without a key.")
        return key
    return None


def _origins(text: str) -> list[str]:
    """A JSON list as in vLLM, or names with commas between them."""
    try:
        return [str.strip(each) for each in (json.loads(text) if text.lstrip().startswith("[") else text.split(","))]
    except (ValueError, TypeError):
        raise UserError(f"""--allowed-origins is '{text}'. Write it as '["https://app.example.com"]'.""") from None


def _adapters(entries: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for entry in entries:
        try:
            if entry.startswith("{"):
                fields = json.loads(entry)
                name, path = fields["name"], fields["path"]
            else:
                name, _, path = entry.partition("=")
        except (ValueError, KeyError):
            name = path = ""
        if not (name and path and isinstance(name, str)) or name in adapters:
            raise UserError(f"--lora-modules has '{entry}'. Give NAME=PATH, with a name of its own for each adapter.")
        adapters[name] = path
    return adapters


def _counts(text: str) -> dict[str, int]:
    """JSON, or the older image=4,video=1."""
    try:
        if text.lstrip().startswith("{"):
            return dict(json.loads(text))
        return {kind.strip(): int(count) for kind, count in (pair.split("=") for pair in text.split(","))}
    except ValueError:
        raise UserError(f"""--limit-mm-per-prompt is '{text}'. Write it as '{{"image": 4, "video": 1}}'.""") from None
