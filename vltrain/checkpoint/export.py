"""Write a model as a Hugging Face folder, in the layout that it came in."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from vltrain.checkpoint.folder import SMALL_FILES, ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.names import EMBEDDING, Stored
from vltrain.errors import UserError
from vltrain.layers.linear import Linear
from vltrain.models.model import Model
from vltrain.platform.device import dtype_name

SHARD_BYTES = 2 << 30

Reader = Callable[[nn.Parameter], Tensor]
"""Gives a parameter's value on this tensor-parallel rank, wherever the trainer keeps it."""

Files = Mapping[str, str | dict[str, Any]]
"""Text or JSON by file name."""


def whole_tensors(model: Model, weights: Weights, read: Reader) -> Callable[[Stored], Tensor]:
    """Gives a stored tensor, whole, with LoRA merged. Every rank must ask for the same ones in the same order."""

    @lru_cache(maxsize=1)  # a parameter's tensors follow one another
    def parts_of(name: str) -> dict[str, Tensor]:
        path, _, leaf = name.rpartition(".")
        module, value = model.get_submodule(path), read(model.get_parameter(name))
        if leaf == "weight" and isinstance(module, Linear) and module.lora_a is not None and module.lora_b is not None:
            value = module.merged(value, read(module.lora_a), read(module.lora_b))
        return weights.skeleton.shard_of(name).gather(value)

    return lambda stored: stored.assemble([parts_of(piece.parameter)[piece.part] for piece in stored.pieces])


def merged_tensors(model: Model, weights: Weights, read: Reader = Tensor.detach) -> Iterator[tuple[str, Tensor]]:
    """Each published tensor, whole, with LoRA merged. Every rank must run this to its end."""
    whole = whole_tensors(model, weights, read)
    for name, stored in weights.stored.items():
        tensor = whole(stored)
        yield name, tensor
        if weights.tied_copy and stored.pieces[0].parameter == EMBEDDING:
            yield weights.tied_copy, tensor.clone()
    for name in weights.unused:
        yield name, weights.read(name).clone()


def write_export(
    target: Path, tensors: Iterator[tuple[str, Tensor]], source: ModelFolder, dtype: torch.dtype, files: Files
) -> None:
    """The source's small files with `files` laid over them, the weights, and the server script."""
    target.mkdir(parents=True)
    for pattern in SMALL_FILES:
        for path in source.path.glob(pattern):
            if path.is_file() and not path.name.endswith(".index.json"):
                shutil.copyfile(path, target / path.name)
    script = package_files(__package__).joinpath("server.py.in").read_text("utf-8")
    config: Any = files.get("config.json", source.raw_config)
    write_files(target, {**files, "config.json": _with_dtype(config, dtype_name(dtype)), "server.py": script})
    _write_shards(target, tensors, dtype)


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        (folder / name).write_text(text, "utf-8")


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]
    parts = {
        key: _with_dtype(config[key], dtype)
        for key in ("text_config", "vision_config")
        if _names_dtype(config.get(key))
    }
    return {**config, **parts, **dict.fromkeys(keys, dtype)}


def _names_dtype(config: Any) -> bool:
    return isinstance(config, dict) and bool(config.get("dtype") or config.get("torch_dtype"))


def _write_shards(target: Path, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0

    def flush() -> None:
        save_file(pending, target / f"{len(shards)}.part", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        tensor = tensor.to("cpu", dtype)
        if not tensor.isfinite().all():
            raise UserError(
                f"{name} is not finite in {dtype_name(dtype)}. Lower train.lr, or set export.dtype to float32."
            )
        if pending and pending_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            pending_bytes = 0
        pending[name] = tensor
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        # safetensors makes its files private to their owner, but a server often runs as another user.
        shutil.copymode(target / "config.json", (target / f"{index}.part").rename(target / file))
        weight_map.update(dict.fromkeys(names, file))
    if len(shards) > 1:
        write_files(
            target,
            {"model.safetensors.index.json": {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}},
        )
