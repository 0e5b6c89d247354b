"""The kernels by name, the back ends that have each, and what each back end needs."""

import importlib
import os
import shutil
from collections.abc import Callable, Mapping
from typing import Annotated, NamedTuple

import torch
from pydantic import AfterValidator

from vltrain.errors import UserError, suggestion
from vltrain.ops.cpp.build import Unbuildable, library
from vltrain.platform.device import dtype_name, platform_of


class Kernel(NamedTuple):
    functions: tuple[str, ...]  # of `ops.reference`
    backends: tuple[str, ...] = ("triton", "cpp")  # the preferred one first; the reference is always the last


KERNELS = {
    "matmul": Kernel(("matmul",), ("cpp",)),
    "grouped_matmul": Kernel(("grouped_matmul", "grouped_outer"), ("torch", "triton", "cpp")),
    "quantised": Kernel(("dequantise", "quantised_matmul")),
    "attention": Kernel(("attention",), ("flash-attn", "torch", "cpp")),
    "decode_attention": Kernel(("decode_attention",)),
    "write_kv": Kernel(("write_kv",)),
    "rotary": Kernel(("rotate",)),
    "norm": Kernel(("add", "accumulate", "add_norm", "norm_backward")),
    "activation": Kernel(("activate", "activate_backward")),
    "cross_entropy": Kernel(("logsumexp", "softmax_gradient")),
    "routing": Kernel(("choose_experts", "sort_by_expert", "sum_rows")),
    "dropout": Kernel(("dropout",), ("triton",)),
    "dora": Kernel(("scale_columns", "scale_columns_backward"), ("triton",)),
    # The references of these are composed of the kernels above, as they were chosen.
    "lora": Kernel(("lora_matmul", "lora_gradients"), ("triton",)),
    "gathered_matmul": Kernel(("gathered_matmul", "gathered_outer"), ("triton",)),
    "router": Kernel(("route", "route_backward"), ("triton",)),
    "qk_norm": Kernel(("norm_rotate", "qkv_backward"), ("triton",)),
}


def _cpp_lacks(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float32, torch.bfloat16):
        return f"it has no {dtype_name(dtype)}"
    try:
        library()
    except Unbuildable as error:
        return str(error)
    return None


def _fails_to_import(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # one that was built for another torch fails in many ways
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == module
        return "it is not installed" if is_absent else f"it fails to import ({error})"
    return None


def _older_than(capability: tuple[int, int], device: torch.device) -> str | None:
    if platform_of(device) == "CUDA" and torch.cuda.get_device_capability(device) < capability:
        return f"it needs compute capability {capability[0]}.{capability[1]}"
    return None


def _triton_lacks(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cpu":
        return _fails_to_import("triton")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "there is no C compiler for its launchers. Install gcc"
    return _older_than((8, 0), device) or _fails_to_import("triton")


def _flash_lacks(device: torch.device, dtype: torch.dtype) -> str | None:
    return "it has no float32" if dtype == torch.float32 else _older_than((8, 0), device)


def _flash_attn_lacks(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    return _flash_lacks(device, dtype) or _fails_to_import("flash_attn")


def _torch_lacks(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if kernel == "attention":
        is_built = torch.backends.cuda.is_flash_attention_available()
        return _flash_lacks(device, dtype) if is_built else "this torch was built without it"
    is_fused = platform_of(device) == "CUDA" and torch.cuda.get_device_capability(device)[0] in (9, 10)
    if is_fused and dtype == torch.bfloat16:
        return None
    return "it waits for the device, but in bfloat16 on sm_90 or sm_100"


class Backend(NamedTuple):
    module: str
    device_type: str
    lacks: Callable[[str, torch.device, torch.dtype], str | None]


BACKENDS = {
    "cpp": Backend("vltrain.ops.cpp.kernels", "cpu", _cpp_lacks),
    "triton": Backend("vltrain.ops.gpu.kernels", "cuda", _triton_lacks),
    "flash-attn": Backend("vltrain.ops.libraries.flash_attn", "cuda", _flash_attn_lacks),
    "torch": Backend("vltrain.ops.libraries.builtin", "cuda", _torch_lacks),
}
_ANY = ("auto", "reference")


def obstacle(backend: str, kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the back end can't run the kernel here, if it can't."""
    is_interpreted = backend == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if BACKENDS[backend].device_type != device.type and not is_interpreted:
        return f"it doesn't run on a {platform_of(device)} device"
    return BACKENDS[backend].lacks(kernel, device, dtype)


def parse_overrides(text: str) -> Mapping[str, str]:
    """A back end or `auto` for each kernel, from a list such as `reference,attention=torch`. Later entries win."""
    overrides = dict.fromkeys(KERNELS, "auto")
    for entry in text.split(","):
        kernel, is_for_one, backend = (part.strip() for part in entry.rpartition("="))
        if is_for_one and kernel not in KERNELS:
            raise UserError(f"there is no kernel '{kernel[:80]}'. {suggestion(kernel, KERNELS)}")
        known = [*_ANY, *(KERNELS[kernel].backends if is_for_one else BACKENDS)]
        if backend not in known:
            where = f" for {kernel}" if is_for_one else ""
            raise UserError(f"there is no back end '{backend[:80]}'{where}. {suggestion(backend, known)}")
        having = [name for name, each in KERNELS.items() if backend in (*_ANY, *each.backends)]
        overrides.update(dict.fromkeys([kernel] if is_for_one else having, backend))
    return overrides


def _well_formed(text: str) -> str:
    parse_overrides(text)
    return text


KernelOverrides = Annotated[str, AfterValidator(_well_formed)]
