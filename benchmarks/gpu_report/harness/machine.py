"""The cases with which every part begins."""

import os
import platform
from collections.abc import Iterable
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

from benchmarks.gpu_report.harness.cases import Case, Context, Figures, Stage
from benchmarks.support.ceilings import ceilings
from vltrain.ops.backends import KERNELS
from vltrain.ops.kernels import choose_kernels
from vltrain.platform.device import DTYPES, claim_device, describe

MACHINE = "machine"


def first_stages(context: Context, dtypes: Iterable[str] = ("bfloat16",)) -> list[Stage]:
    """The kernels compile side by side here, so that each later case finds them in Triton's cache."""
    pairs = product(KERNELS, dtypes if context.cards else ["bfloat16"])
    kernels = [Case(f"kernel {name} in {dtype}", partial(_kernel, name, dtype), 120) for name, dtype in pairs]
    return [[Case(MACHINE, _machine, 60)], kernels]


def _machine(context: Context) -> Figures:
    is_hidden = "CUDA_VISIBLE_DEVICES" in os.environ
    if not context.cards and not is_hidden and Path("/dev/nvidiactl").exists():
        raise RuntimeError(
            "this host has NVIDIA's driver, but torch sees no GPU. To rehearse, set CUDA_VISIBLE_DEVICES="
        )
    operations, bandwidth = ceilings()
    return {
        "device": describe(claim_device()),
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "triton", "transformers", "peft", "deepspeed")},
        "matmul_tflops": operations / 1e12,
        "bandwidth_gb_per_s": bandwidth / 1e9,
    }


def _kernel(name: str, dtype: str, context: Context) -> Figures:
    pick = choose_kernels(claim_device(), DTYPES[dtype], f"reference,{name}=auto").picks[name]
    return {"backend": pick.backend, "deviation": pick.deviation}
