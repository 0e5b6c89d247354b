"""What can be shown of the Triton kernels without a card: their results in the interpreter, and their compiled form."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from vltrain.ops import gpu
from vltrain.ops.backends import KERNELS
from vltrain.ops.gpu import kernels, launching
from vltrain.ops.layouts import Pages
from vltrain.ops.quantised import Kind, Quantised
from vltrain.ops.trials import TRIALS, Values

SHARED_BYTES = 99 << 10  # the least that a block has on any card from sm_80 on


@pytest.mark.parametrize("dtype", ["float16", pytest.param("float32", marks=pytest.mark.full)])
def test_in_the_interpreter(dtype):
    """Triton reads the setting as it is imported, so this takes a process of its own."""
    others = "not (test_linear or test_lora or packed_attention or shared_prefix)"  # they have no Triton kernel
    command = [
        sys.executable,
        "-m",
        "pytest",
        Path(__file__).with_name("test_kernels.py"),
        "-k",
        f"{dtype} and {others}",
    ]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and " skipped" not in done.stdout, done.stdout


def as_in_a_model(dtype, width, heads, kv_heads, inner, experts=0, top_k=0):
    """Every call of a decoding step and of a training step, on tensors without storage."""

    def blank(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    for rows in (1, 256, 4096):
        x, weight, table = blank(rows, width), blank(width), blank(rows, 64, dtype=torch.float32)
        q, k, v = blank(rows, heads + 2 * kv_heads, 128).split([heads, kv_heads, kv_heads], 1)
        pool, numbers = blank(4096, kv_heads, 128), blank(rows, dtype=torch.int64)
        for other in (x, None):
            kernels.add_norm(x, other, 1.0, weight, 1e-6)
            kernels.norm_backward(x, other, x, weight, 1e-6, other is not None)
        kernels.rotate(q, k, table, table, 1.0)
        kernels.write_kv(pool, pool, k, v, numbers)
        kernels.decode_attention(q, pool, pool, Pages(blank(rows, 64, dtype=torch.int32), numbers, 16, ()), 0.1, None)
        gate = (blank(rows, 2 * inner), "silu", True, blank(rows, 1, dtype=torch.float32) if experts else None)
        kernels.activate_backward(kernels.activate(*gate), *gate)
        totals = kernels.log_totals(logits := blank(rows, 151936), 151936, 1.0)
        kernels.softmax_gradient(logits, 151936, 1.0, totals, numbers, None)
        if experts:
            order, places, ends = kernels.sort_by_expert(
                kernels.choose_experts(blank(rows, experts), top_k, False)[2], experts
            )
            spread, up = kernels.sum_rows(x, order[:, None], top_k), blank(experts, 2 * inner, width)
            grad = kernels.grouped_matmul(spread, up.mT, ends)
            kernels.sum_rows(kernels.grouped_matmul(grad, up, ends), places, 1)
            kernels.grouped_outer(grad, spread, ends)
    for kind, group in ((Kind.INT8, width), (Kind.FP8, width), (Kind.TABLE, 64), (Kind.INT4, 128), (Kind.INT4, 0)):
        stack, numbers = (experts or 1, 2 * inner), partial(blank, dtype=torch.int32)
        weight = Quantised(
            *(kind, width, blank(*stack, width * kind.bits // 8, dtype=torch.uint8)),
            *(scales := blank(*stack, width // (group or 128), dtype=torch.float32), group),
            zeros=blank(*scales.shape, dtype=torch.int8) if kind == Kind.INT4 else None,
            table=blank(16, dtype=torch.float32) if kind == Kind.TABLE else None,
            **({} if group else {"maps": numbers(2, width), "row_maps": numbers(*stack)}),
        )
        kernels.dequantise(weight, dtype)
        kernels.quantised_matmul(blank(8, width), weight, None, numbers(experts) if experts else None)


def as_at_start_up(dtype):
    for name, kernel in KERNELS.items():
        if "triton" in kernel.backends:
            TRIALS[name](kernels, Values(torch.device("meta"), dtype, dtype))


def source_of(kernel, arguments, constants):
    """Specialised as a launch would be: on None and 1, and on multiples of 16."""
    given = {**dict(zip(kernel.arg_names, arguments, strict=False)), **constants}
    signature, fixed, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value, is_special = (
            given[parameter.name],
            type(given[parameter.name]) is int and not parameter.do_not_specialize,
        )
        if parameter.is_constexpr or value is None or (is_special and value == 1):
            signature[parameter.name], fixed[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        if (
            value.storage_offset() * value.itemsize if torch.is_tensor(value) else value if is_special else 1
        ) % 16 == 0:
            hints[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, fixed, hints)


def compile_all(monkeypatch, tmp_path, capability, work):
    """Gives the names of the kernels that `work` starts."""
    compiled = {}

    def compile_in_place_of_launching(kernel, grid, *arguments, **constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        if (key := ((source := source_of(kernel, arguments, constants)).hash(), str(options))) not in compiled:
            compiled[key] = triton.compile(source, GPUTarget("cuda", capability, 32), options)

    monkeypatch.setattr(launching, "launch", compile_in_place_of_launching)
    work()
    for kernel in compiled.values():
        (path := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], f"{kernel.name} spills: {usage}"
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
    return {kernel.name for kernel in compiled.values()}


MODELS = {
    "Qwen1.5-MoE-A2.7B": (2048, 16, 16, 1408, 60, 4),
    "Qwen2.5-VL-3B": (2048, 16, 2, 11008),
    "Qwen2.5-VL-72B": (8192, 64, 8, 29568),
    "Qwen3-30B-A3B": (2048, 32, 4, 768, 128, 8),
}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_without_spills(monkeypatch, tmp_path, capability):
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{gpu.__name__}.")]
    written = {name for module in modules for name, each in vars(module).items() if isinstance(each, JITFunction)}
    sizes = MODELS["Qwen1.5-MoE-A2.7B"]
    found = compile_all(monkeypatch, tmp_path, capability, lambda: as_in_a_model(torch.bfloat16, *sizes))
    assert found == written - {"_turn", "place_of", "_weights"}  # which are parts of others


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_other_sizes_and_dtypes_compile_without_spills(monkeypatch, tmp_path, capability, dtype):
    def work():
        as_at_start_up(dtype)
        for sizes in MODELS.values():
            as_in_a_model(dtype, *sizes)

    assert compile_all(monkeypatch, tmp_path, capability, work)
