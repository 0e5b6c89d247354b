"""The device that a process computes on, and the dtype that suits it."""

import gc
import logging
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from vltrain.errors import UserError, suggestion

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def claim_device(local_rank: int = 0) -> torch.device:
    """This rank's GPU, made current, or the CPU when there is no GPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise UserError(f"rank {local_rank} has no GPU: this host has {torch.cuda.device_count()}. Start fewer ranks.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def runs_natively(dtype: torch.dtype, device: torch.device) -> bool:
    if dtype == torch.float32:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)
    return dtype == torch.bfloat16 and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_dtype(name: str, preferred: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype called `name`. `auto` is `preferred`, unless the device would only emulate that."""
    if name != "auto":
        if name not in DTYPES:
            raise UserError(f"unknown dtype '{name}'. {suggestion(name, ['auto', *DTYPES])}")
        return DTYPES[name]
    if runs_natively(preferred, device):
        return preferred
    logger.info("Using float32: this %s has no %s arithmetic.", device.type.upper(), dtype_name(preferred))
    return torch.float32


def release_memory() -> None:
    """Free tensors that only cycles of references still hold, and give the device's share back."""
    gc.collect()
    torch.cuda.empty_cache()


def memory(device: torch.device) -> tuple[int, int]:
    """Free and total bytes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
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
