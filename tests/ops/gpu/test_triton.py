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
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from tests.ops.gpu.triton_ir import narrow_products
from vltrain.ops import gpu
from vltrain.ops.backends import KERNELS
from vltrain.ops.composed import Gathered, Update
from vltrain.ops.experts import grouped_linear, route
from vltrain.ops.gpu import kernels, launching
from vltrain.ops.kernels import Kernels, Pick, using
from vltrain.ops.layouts import Pages
from vltrain.ops.linear import Factors, linear
from vltrain.ops.quantised import Kind, Quantised
from vltrain.ops.reference_checks import CHECKS, Values
from vltrain.ops.rowwise import activate, rotate_qkv

META = torch.device("meta")
SHARED_BYTES = 99 << 10  # the least that a block has on any card from sm_80 on
EVERY_CASE = "not (test_linear or packed_attention or shared_prefix)"  # these have no Triton kernel
SELF_CHECK = """
import torch
from vltrain.ops.backends import KERNELS
from vltrain.ops.kernels import choose_kernels
picks = choose_kernels(torch.device("cpu"), torch.float16, "reference,triton").picks
assert all(picks[name].backend == "triton" for name, each in KERNELS.items() if "triton" in each.backends), picks
"""


def interpreted(*arguments):
    """Triton reads the setting as it is imported, so this takes a process of its own."""
    variables = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_in_the_interpreter_every_kernel_agrees_with_its_reference():
    interpreted("-c", SELF_CHECK)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_in_the_interpreter(dtype):
    cases = [Path(__file__).parents[1] / "test_kernels.py", "-k", f"{dtype} and {EVERY_CASE}"]
    assert " skipped" not in interpreted("-m", "pytest", *cases)


def as_in_a_model(dtype, width, heads, kv_heads, inner, experts=0, top_k=0, rank=16):
    """Every call of a decoding step and of a training step, on tensors without storage."""

    def blank(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    def factors(inputs, *widths, stack=()):
        a, b = blank(*stack, len(widths) * rank, inputs), blank(*stack, sum(widths), rank)
        return Factors(a.requires_grad_(), b.requires_grad_(), widths, 2.0)

    def there_and_back(*outputs):
        if torch.is_grad_enabled():
            torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])

    def run_experts(x, has_lora):
        probabilities, _, weights, by_expert = route(blank(len(x), experts).requires_grad_(), top_k, True, experts)
        up, down = (
            blank(experts, *shape).requires_grad_(not has_lora) for shape in [(2 * inner, width), (width, inner)]
        )
        own = [
            factors(*each, stack=[experts]) if has_lora else None for each in [(width, inner, inner), (inner, width)]
        ]
        rows = activate(grouped_linear(x, up, by_expert.ends, own[0], spread=by_expert), "silu", True, weights)
        there_and_back(probabilities, grouped_linear(rows, down, by_expert.ends, own[1], combine=by_expert))

    picks = {name: Pick("triton" if "triton" in each.backends else "reference", "") for name, each in KERNELS.items()}
    for rows in (1, 256, 4096):
        x, weight, table = blank(rows, width).requires_grad_(), blank(width), blank(rows, 64, dtype=torch.float32)
        q, k, v = (qkv := blank(rows, heads + 2 * kv_heads, 128).requires_grad_()).split([heads, kv_heads, kv_heads], 1)
        pool, numbers = blank(4096, kv_heads, 128), blank(rows, dtype=torch.int64)
        for other in (x, None):
            kernels.add_norm(x, other, 1.0, weight, 1e-6)
            kernels.norm_backward(x, other, x, weight, 1e-6, other is not None)
            kernels.dropout(x, blank(rows, dtype=torch.int32), 1, 0, 0.05, other)
            kernels.scale_columns(
                x, gains := blank(width, dtype=torch.float32), bias := None if other is None else weight
            )
            kernels.scale_columns_backward(x, x, gains, bias)
        kernels.write_kv(pool, pool, k, v, numbers)
        kernels.decode_attention(q, pool, pool, Pages(blank(rows, 64, dtype=torch.int32), numbers, 16, ()), 0.1, None)
        totals = kernels.logsumexp(logits := blank(rows, 151936), 151936, 1.0)
        kernels.softmax_gradient(logits, 151936, 1.0, totals, numbers, None)
        with using(Kernels(META, dtype, picks)), torch.set_grad_enabled(rows > 256):
            there_and_back(*rotate_qkv(qkv, heads, table, table, blank(256).requires_grad_() if experts else None))
            own = factors(width, 128 * heads, 128 * kv_heads, 128 * kv_heads)
            there_and_back(linear(x, blank(len(own.b), width), None if experts else blank(len(own.b)), own))
            if experts:
                run_experts(x, has_lora=True)
                run_experts(x, has_lora=False)
            else:
                up = linear(x, blank(2 * inner, width), None, factors(width, inner, inner))
                there_and_back(linear(activate(up, "silu", True), blank(width, inner), None, factors(inner, width)))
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
            CHECKS[name](kernels, Values(META, dtype, dtype))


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
        assert not narrow_products(kernel.asm["ttir"]), kernel.name
    return {kernel.name for kernel in compiled.values()}


MODELS = {
    "Qwen1.5-MoE-A2.7B": (2048, 16, 16, 1408, 60, 4),
    "Qwen2.5-VL-3B": (2048, 16, 2, 11008),
    "Qwen2.5-VL-7B": (3584, 28, 4, 18944),
    "Qwen2.5-VL-72B": (8192, 64, 8, 29568),
    "Qwen3-30B-A3B": (2048, 32, 4, 768, 128, 8),
}


def test_every_kernel_compiles_without_spills_or_narrow_offsets(monkeypatch, tmp_path):
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{gpu.__name__}.")]
    written = {name for module in modules for name, each in vars(module).items() if isinstance(each, JITFunction)}
    found = compile_all(monkeypatch, tmp_path, 90, lambda: as_in_a_model(torch.bfloat16, *MODELS["Qwen3-30B-A3B"]))
    assert found == {name for name in written if name.startswith("_")}  # the others are parts of these


@pytest.mark.full
def test_the_7b_compiles_for_sm_89(monkeypatch, tmp_path):
    assert compile_all(monkeypatch, tmp_path, 89, lambda: as_in_a_model(torch.bfloat16, *MODELS["Qwen2.5-VL-7B"]))


@pytest.mark.parametrize("rank", [16, 32, 64, 256])
def test_the_scratch_of_experts_lora_gradients_is_smaller_than_their_rows(monkeypatch, rank):
    """Of the 30B's down projection, on 8,192 tokens."""
    blank, rows, scratch = partial(torch.empty, dtype=torch.bfloat16, device=META), 8 * 8192, []

    def note(kernel, grid, *arguments, **constants):
        scratch.extend(each.nbytes for each in arguments if torch.is_tensor(each) and each.dtype == torch.float32)

    monkeypatch.setattr(launching, "launch", note)
    grad = Gathered(blank(8192, 2048), blank(rows, dtype=torch.int64), 8)
    update = Update(blank(rows, rank), blank(128, 2048, rank), [2048], 2.0)
    found = kernels.lora_gradients(kernels, grad, update, blank(128, dtype=torch.int32))
    assert [each.shape for each in found] == [update.low.shape, update.b.shape]
    assert max(scratch, default=0) <= blank(rows, 2048).nbytes / 4


@triton.jit
def _copy_row(x, out, numbers, stride, WAY: tl.constexpr):
    row = tl.program_id(0)
    if WAY == "loaded":
        row = tl.load(numbers + row) * 16
    if WAY == "wide":
        row = row.to(tl.int64)
    tl.store(out + tl.arange(0, 16), tl.load(x + row * stride + tl.arange(0, 16)))


@pytest.mark.parametrize(("way", "count"), [("id", 1), ("loaded", 1), ("wide", 0)])
def test_a_narrow_offset_is_noticed(way, count):
    x = torch.empty(1, dtype=torch.int32, device=META)
    kernel = triton.compile(source_of(_copy_row, (x, x, x, 48), {"WAY": way}), GPUTarget("cuda", 90, 32))
    assert len(narrow_products(kernel.asm["ttir"])) == count


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_other_sizes_and_dtypes_compile_without_spills(monkeypatch, tmp_path, capability, dtype):
    def work():
        as_at_start_up(dtype)
        for sizes in MODELS.values():
            as_in_a_model(dtype, *sizes)
        for rank in (4, 64):
            as_in_a_model(dtype, *MODELS["Qwen3-30B-A3B"], rank)

    assert compile_all(monkeypatch, tmp_path, capability, work)
