"""The device that a process computes on, and the dtype and collectives that suit it."""

import gc
import logging
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch
import torch.distributed as dist

from vltrain.errors import UserError, suggestion

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
Collectives = Literal["auto", "nccl", "gloo"]


class Choice(NamedTuple):
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})"


class CpuFacts(NamedTuple):
    vendor: str
    name: str
    features: str


@cache
def cpu_facts() -> CpuFacts:
    facts: dict[str, str] = {}
    with suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
    features = facts.get("flags") or facts.get("Features", "")
    return CpuFacts(facts.get("vendor_id", ""), facts.get("model name", platform.machine()), features)


def device_type() -> str:
    """Of this host's accelerator, if it has one. torch calls a ROCm GPU `cuda` too."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Pools are sized by free memory, which Apple's doesn't report.
    return accelerator.type if accelerator and hasattr(torch.get_device_module(accelerator), "mem_get_info") else "cpu"


def device_count() -> int:
    """Of the accelerators that this process sees. Counting them leaves no context on any."""
    return 0 if device_type() == "cpu" else torch.accelerator.device_count()


def require_devices(ranks: int) -> None:
    """Without an accelerator, any number of ranks can share the CPU."""
    if 0 < (count := device_count()) < ranks:
        raise UserError(f"rank {ranks - 1} has no GPU: this host has {count}. Start fewer ranks.")


def claim_device(local_rank: int = 0) -> torch.device:
    """This rank's accelerator, made current, or the CPU when there is none."""
    if (kind := device_type()) == "cpu":
        return torch.device("cpu")
    require_devices(local_rank + 1)
    torch.accelerator.set_device_index(local_rank)
    return torch.device(kind, local_rank)


def use_expandable_segments() -> None:
    """Let CUDA's allocator grow its segments, or micro-batches of varying length leave gaps that none can use.

    A user's own settings stand. torch may have read the variable already, so it is told directly too.
    """
    # Evaluation captures collectives in graphs, and NCCL's registration of their buffers is unsafe on such segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    in_variables = any(os.environ.get(name) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    in_program = getattr(torch._C, "_accelerator_getAllocatorSettings", str)()  # not every version can tell
    if not (in_variables or in_program or torch.version.hip):
        os.environ["PYTORCH_ALLOC_CONF"] = setting = "expandable_segments:True"
        torch._C._accelerator_setAllocatorSettings(setting)


def platform_of(device: torch.device) -> str:
    return "ROCm" if device.type == "cuda" and torch.version.hip else device.type.upper()


def describe(device: torch.device) -> str:
    """Its platform, name, capability and memory."""
    if device.type == "cpu":
        facts = [cpu_facts().name, torch.backends.cpu.get_cpu_capability(), f"{torch.get_num_threads()} thread(s)"]
    elif device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts = [card.name, card.gcnArchName if torch.version.hip else f"capability {card.major}.{card.minor}"]
    else:
        facts = [str(device)]
    free, total = memory(device)
    return f"{platform_of(device)}: {', '.join(facts)}, {free / 1e9:.1f} of {total / 1e9:.1f} GB free"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def runs_natively(dtype: torch.dtype, device: torch.device) -> bool:
    if dtype == torch.float32:
        return True
    if device.type == "cpu":
        has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return dtype == torch.bfloat16 and has_instructions
    is_supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return dtype == torch.float16 or bool(is_supported and is_supported(including_emulation=False))


def choose_dtype(name: str, preferred: torch.dtype, device: torch.device, widens: bool = False) -> Choice:
    """The dtype called `name`. `auto` is `preferred`, unless the device would only emulate that.

    `widens` says that the kernels read bfloat16 at full speed even so.
    """
    where, wanted = f"this {platform_of(device)} device", dtype_name(preferred)
    if name == "auto" and runs_natively(preferred, device):
        return Choice(wanted, f"{where} computes in it")
    if name == "auto" and widens and preferred == torch.bfloat16:
        return Choice(wanted, "decoding reads half the memory, and the kernels sum in float32")
    if name == "auto":
        return Choice("float32", f"{where} has no {wanted} arithmetic")
    if name not in DTYPES:
        raise UserError(f"unknown dtype '{name}'. {suggestion(name, ['auto', *DTYPES])}")
    if device.type != "cpu" and not runs_natively(DTYPES[name], device):
        raise UserError(f"{where} has no {name} arithmetic. Use float16 or float32.")
    return Choice(name, "as asked")


def quantisations(device: torch.device) -> list[str]:
    """Those that it can run. Weights are dequantised to the model's dtype, so only float8 needs hardware support."""
    try:
        torch.zeros(1, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn).float()
    except (RuntimeError, TypeError):
        return ["int8", "int4", "nf4"]
    return ["int8", "int4", "fp8", "nf4"]


def check_quantisation(name: str | None, device: torch.device) -> None:
    if name == "fp8" and name not in (possible := quantisations(device)):
        raise UserError(f"this {platform_of(device)} device can't read {name}. Use one of: {', '.join(possible)}.")


def choose_collectives(name: Collectives, device: torch.device, exchanges: bool = False) -> Choice:
    """`exchanges` says that ranks send to one another singly, as expert ranks in training and pipeline stages do."""
    usual, where = dist.get_default_backend_for_device(device), f"a {platform_of(device)} device"
    if name == "auto":
        return Choice(usual, f"torch's back end for {where}")
    if name != usual and (name, device.type, exchanges) != ("gloo", "cuda", False):
        raise UserError(f"{name} can't connect these ranks on {where}. Use auto, which is {usual}.")
    return Choice(name, "as asked")


def release_memory() -> None:
    """Free tensors that only cycles of references still hold, and give the device's share back."""
    gc.collect()
    if device_type() != "cpu":
        torch.accelerator.empty_cache()


def memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    if device.type != "cpu":
        torch.accelerator.empty_cache()
        return torch.get_device_module(device).mem_get_info(device)
    host = psutil.virtual_memory()
    limit, used = _container_memory() or (host.total, 0)
    return min(host.available, limit - used), min(host.total, limit)


def _container_memory(root: Path = Path("/sys/fs/cgroup")) -> tuple[int, int] | None:
    """The limit of its cgroup, version 2 or 1, and what is in use but for files' pages, which give way."""
    for folder, limit, used in ((root, "memory.max", "anon"), (root / "memory", "memory.limit_in_bytes", "total_rss")):
        with suppress(OSError, ValueError, KeyError):  # no such version, or no limit
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return int((folder / limit).read_text()), int(statistics[used])
    return None
