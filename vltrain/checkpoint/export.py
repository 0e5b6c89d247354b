"""Write a model as a Hugging Face folder, in the layout that it came in."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vltrain.checkpoint.folder import INDEX_FILE, Files, ModelFolder
from vltrain.checkpoint.loading import Weights, is_finite
from vltrain.checkpoint.model_files import copy_model_files, write_files
from vltrain.checkpoint.names import EMBEDDING, Stored
from vltrain.checkpoint.narrowing import narrowed
from vltrain.checkpoint.quantisation import without_format
from vltrain.checkpoint.tensor_file import Pending, write_tensors
from vltrain.errors import UserError
from vltrain.layers.linear import LORA_PARAMETERS, Linear
from vltrain.models.model import Model
from vltrain.platform.device import dtype_name

SHARD_BYTES = 2 << 30

Reader = Callable[[str], Tensor]
"""Gives the value of a parameter of an undivided model, which itself need hold no storage."""


def split_parts(model: Model, parameter: str, value: Tensor) -> dict[str, Tensor]:
    return {placement.part: value[placement.in_local.slices] for placement in model.placements(parameter)}


def whole_tensors(model: Model, read: Reader) -> Callable[[Stored], Pending]:
    """Gives a stored tensor with LoRA and token rows merged."""
    with_rows = dict(model.token_rows())

    @lru_cache(maxsize=1)  # a parameter's tensors follow one another
    def parts_of(name: str) -> dict[str, Tensor]:
        parts_of.cache_clear()
        path, _, leaf = name.rpartition(".")
        module, value = model.get_submodule(path), read(name)
        if leaf == "weight" and isinstance(module, Linear) and module.lora_a is not None:
            own = (read(f"{path}.{each}") for each in LORA_PARAMETERS if getattr(module, each) is not None)
            value = module.merged(value, *own)
        elif leaf == "weight" and path in with_rows:
            rows = read(f"{path}.rows.weight")
            wider = torch.promote_types(value.dtype, rows.dtype)
            value = value.to(wider).index_copy(0, torch.tensor(with_rows[path].tokens), rows.to(wider))
        return split_parts(model, name, value)

    def assemble(stored: Stored) -> Tensor:
        return stored.assemble([parts_of(piece.parameter)[piece.placement.part] for piece in stored.pieces])

    return lambda stored: Pending(stored.shape, partial(assemble, stored))


def merged_tensors(
    model: Model, weights: Weights, read: Reader, dtype: torch.dtype = torch.float32
) -> dict[str, Pending]:
    """Each published tensor, with LoRA merged. Those that hold an update are cast to `dtype` in a way that keeps it."""
    whole, tensors = whole_tensors(model, read), {}
    tuned = {f"{path}.weight" for path, linear in model.linears() if linear.lora}
    tuned |= {f"{path}.weight" for path, _ in model.token_rows()}
    tuned |= {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, stored in weights.stored.items():
        tensors[name] = whole(stored)
        is_tuned = stored.pieces[0].parameter in tuned
        if is_tuned or weights.folder.settings:  # an export holds an earlier run's update
            tensors[name] = keeping_update(tensors[name], dtype, name, is_tuned)
        if weights.tied_copy and stored.pieces[0].parameter == EMBEDDING:
            tensors[weights.tied_copy] = tensors[name]
    unused = [] if weights.folder.quantisation else weights.unused  # they may be quantised
    return tensors | {name: Pending(weights.shapes[name], partial(weights.read, name)) for name in unused}


def keeping_update(tensor: Pending, dtype: torch.dtype, name: str, is_tuned: bool = False) -> Pending:
    return Pending(tensor.shape, lambda: narrowed(tensor.make(), dtype, name, is_tuned))


def write_export(
    target: Path,
    tensors: Mapping[str, Pending],
    source: ModelFolder,
    dtype: torch.dtype,
    files: Files,
    quantisation: dict[str, Any] | None = None,
) -> None:
    """The source's own files with `files` laid over them, the weights, and the server script."""
    target.mkdir(parents=True)
    script = package_files(__package__).joinpath("server.py.in").read_text("utf-8")
    config: Any = files.get("config.json", source.raw_config)
    config = without_format(config) | ({"quantization_config": quantisation} if quantisation else {})
    config = _with_dtype(config, dtype_name(dtype))
    copy_model_files(source, target, {**files, "config.json": config, "server.py": script})
    _write_shards(target, tensors, dtype)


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


def _write_shards(target: Path, tensors: Mapping[str, Pending], dtype: torch.dtype) -> None:
    def finite(name: str) -> Tensor:
        tensor = tensors[name].make().to(dtype)
        if not is_finite(tensor):
            raise UserError(f"{name} is not finite in {dtype_name(dtype)}. Use vltrain export with --dtype float32.")
        return tensor

    shards: list[dict[str, Pending]] = [{}]
    shard_bytes = total_bytes = 0
    for name, tensor in tensors.items():
        size = math.prod(tensor.shape) * (tensor.dtype or dtype).itemsize
        if shard_bytes and shard_bytes + size > SHARD_BYTES:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = tensor if tensor.dtype else Pending(tensor.shape, partial(finite, name))
        shard_bytes, total_bytes = shard_bytes + size, total_bytes + size

    weight_map: dict[str, str] = {}
    for index, shard in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_tensors(target / file, shard, dtype)
        weight_map.update(dict.fromkeys(shard, file))
    if len(shards) > 1:
        write_files(target, {INDEX_FILE: {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}})
