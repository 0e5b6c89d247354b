"""Which back end each kernel gets, and what happens when the preferred one is missing or wrong."""

import ctypes
import logging
import platform
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from tests.support.models.tiny import conversations_for
from tests.support.runs import column, recipe_for
from tests.support.samples import chat, write_records
from vltrain import Engine, train
from vltrain.cli import main
from vltrain.errors import UserError
from vltrain.ops import backends, kernels, reference, reference_checks
from vltrain.ops.cpp import build, calls
from vltrain.ops.cpp import kernels as cpp
from vltrain.ops.layouts import CuSeqlens
from vltrain.platform import device as devices

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
COMPILED = {name: each for name, each in backends.KERNELS.items() if "cpp" in each.backends}
PLAIN = dict.fromkeys(backends.KERNELS, "reference")
TUNED = PLAIN | dict.fromkeys(COMPILED, "cpp")
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about the CPU's kernels")


@pytest.fixture(autouse=True)
def _chosen_afresh(monkeypatch):
    monkeypatch.setattr(logging.getLogger("vltrain"), "propagate", True)
    caches = (kernels._chosen, kernels._try, build._outcome, calls._address)
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


def picked(*arguments):
    return {name: pick.backend for name, pick in kernels.choose_kernels(*arguments).picks.items()}


def test_an_override_names_all_kernels_or_one():
    assert picked(CPU, torch.float32) == TUNED
    assert picked(CPU, torch.float32, "reference, norm=auto") == PLAIN | {"norm": "cpp"}
    assert set(picked(CPU, torch.float16).values()) == {"reference"}


@pytest.mark.parametrize(
    ("overrides", "dtype", "message"),
    [
        ("triton", torch.float32, "can't use triton: it doesn't run on a CPU"),
        ("attention=flash-attn", torch.bfloat16, "attention kernel can't use flash-attn"),
        ("cpp", torch.float16, "it has no float16"),
        ("atention=cpp", torch.float32, "Did you mean 'attention'"),
        ("norm=flash-attn", torch.float32, "no back end 'flash-attn' for norm"),
        ("", torch.float32, "no back end ''"),
    ],
)
def test_an_impossible_choice_is_refused(overrides, dtype, message):
    with pytest.raises(UserError, match=message):
        kernels.choose_kernels(CPU, dtype, overrides)


@pytest.mark.parametrize("function", [name for each in COMPILED.values() for name in each.functions])
def test_a_wrong_kernel_gives_way_to_the_reference(monkeypatch, caplog, function):
    right = getattr(cpp, function)

    def slightly_off(*arguments, **settings):
        result = right(*arguments, **settings)
        spoiled = arguments[0] if result is None else result if torch.is_tensor(result) else result[0]
        spoiled.data[0] += 1
        return result

    monkeypatch.setattr(cpp, function, slightly_off)
    name = next(name for name, each in backends.KERNELS.items() if function in each.functions)
    assert picked(CPU, torch.float32) == TUNED | {name: "reference"}
    assert getattr(kernels.choose_kernels(CPU, torch.float32), function) is getattr(reference, function)
    assert f"Not using cpp for the {name} kernel: it differs" in caplog.text
    with pytest.raises(UserError, match="differs from its reference"):
        kernels.choose_kernels(CPU, torch.float32, "cpp")


@on_a_cpu
def test_the_doctor_shows_every_kernel_and_a_failure(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["vltrain", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code

    monkeypatch.setattr(logging.getLogger("vltrain"), "handlers", [])
    assert call("doctor") == 0
    lines = capsys.readouterr().out.splitlines()
    assert all(any(line.split()[:3] == [name, "cpp", "ok,"] for line in lines) for name in COMPILED)
    monkeypatch.setattr(cpp, "rotate", lambda *_: 1 / 0)
    kernels._try.cache_clear()
    assert call("doctor", "--dtype", "float32", "--kernels", "matmul=reference") == 1
    assert "FAILED     not cpp, as it raised ZeroDivisionError" in capsys.readouterr().out
    assert call("doctor", "--collectives", "nccl") == call("doctor", "--kernels", "triton") == 2


@pytest.mark.full_except("false")
@on_a_cpu
@pytest.mark.parametrize("compiler", [None, "false"])
def test_without_a_working_compiler_it_runs_uncompiled_and_says_so(monkeypatch, caplog, tmp_path, tiny, compiler):
    question, settings = [chat(["Hello"])], {"max_tokens": 5, "temperature": 0}
    with Engine(tiny("qwen2_moe"), kv_cache_tokens=256) as engine:
        expected = engine.chat(question, **settings)[0].token_ids
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(*(("CXX", compiler) if compiler else ("PATH", str(tmp_path))))
    for each in (build._outcome, kernels._chosen):
        each.cache_clear()
    with Engine(tiny("qwen2_moe"), kv_cache_tokens=256) as engine:
        assert engine.chat(question, **settings)[0].token_ids == expected
    assert "Running uncompiled" in caplog.text


def test_a_build_is_cached(monkeypatch):
    build.library()
    build._outcome.cache_clear()
    monkeypatch.setattr(build, "compile_to", lambda *_: pytest.fail("it compiled again"))
    assert build.library().run_steps


@pytest.mark.full
@pytest.mark.parametrize("lanes", [4, 16])
def test_other_widths_of_vector(monkeypatch, tmp_path, lanes):
    """Those of NEON and AVX-512, which the compiler puts together from this CPU's."""
    build.compile_to(tmp_path / "other.so", [f"-DLANES={lanes}"])
    monkeypatch.setattr(calls, "library", lambda: ctypes.CDLL(tmp_path / "other.so"))
    for dtype in (torch.float32, torch.bfloat16):
        assert all(
            reference_checks.deviation(name, cpp, CPU, dtype) <= reference_checks.tolerance(dtype) for name in COMPILED
        )
    if platform.machine() == "x86_64":
        build.compile_to(tmp_path / "wide.so", ["-march=skylake-avx512"])


@pytest.mark.parametrize(
    ("capability", "hip", "dtype", "has_flash_attn", "attention", "grouped", "others"),
    [
        ((9, 0), None, torch.bfloat16, True, "flash-attn", "torch", "triton"),
        ((9, 0), None, torch.float16, False, "torch", "triton", "triton"),
        ((8, 0), None, torch.bfloat16, False, "torch", "triton", "triton"),
        ((8, 6), None, torch.float32, True, "reference", "triton", "triton"),
        ((7, 5), None, torch.float16, True, "reference", "reference", "reference"),
        ((9, 4), "6.4", torch.bfloat16, False, "torch", "triton", "triton"),
    ],
)
def test_each_card_s_choice(monkeypatch, capability, hip, dtype, has_flash_attn, attention, grouped, others):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(kernels, "deviation", lambda *_: 0.0)
    monkeypatch.setitem(sys.modules, "flash_attn", MagicMock() if has_flash_attn else None)
    expected = {"matmul": "reference", "attention": attention, "grouped_matmul": grouped}
    try:
        assert picked(CUDA, dtype) == dict.fromkeys(backends.KERNELS, others) | expected
    finally:
        sys.modules.pop(backends.BACKENDS["flash-attn"].module, None)


def test_other_accelerators_get_the_reference():
    assert set(picked(torch.device("xpu", 0), torch.bfloat16).values()) == {"reference"}


def test_flash_attn_gets_its_own_names_and_window(monkeypatch):
    """Against version 2.8's signature and meaning: a window counts the keys to a query's left and right."""

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale, causal, window_size
    ):
        queries, keys = (CuSeqlens.of(each.diff().tolist(), CPU) for each in (cu_seqlens_q, cu_seqlens_k))
        assert cu_seqlens_q.dtype == torch.int32 and (queries.longest, keys.longest) == (max_seqlen_q, max_seqlen_k)
        window = None if window_size == (-1, -1) else sum(window_size) + 1
        return reference.attention(q, k, v, queries, keys, causal, softmax_scale, window)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))
    try:
        assert reference_checks.deviation("attention", kernels._module("flash-attn"), CPU, torch.float32) == 0
    finally:
        del sys.modules[backends.BACKENDS["flash-attn"].module]


def test_impossible_dtypes_and_collectives_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert devices.choose_dtype("auto", torch.bfloat16, CUDA).name == "float32"
    with pytest.raises(UserError, match="no bfloat16 arithmetic"):
        devices.choose_dtype("bfloat16", torch.bfloat16, CUDA)
    assert [devices.choose_collectives(*each).name for each in (("auto", CPU), ("auto", CUDA), ("gloo", CUDA))] == [
        *("gloo", "nccl", "gloo")
    ]
    for impossible in (("nccl", CPU), ("gloo", CUDA, True)):
        with pytest.raises(UserError, match="can't connect"):
            devices.choose_collectives(*impossible)


@on_a_cpu
def test_a_recipe_s_choice_reaches_every_pass(monkeypatch, tiny, tmp_path):
    """Backward, recomputation and evaluation too."""

    data = write_records(tmp_path / "data.jsonl", conversations_for("qwen3_vl_moe"))

    def losses(name):
        sections = {"train": {"kernels": name, "activation_checkpointing": True}, "eval": {"max_new_tokens": 3}}
        finished = train(recipe_for(tiny("qwen3_vl_moe"), data, tmp_path / name, data={"validation": data}, **sections))
        return column(finished, "loss") + column(finished, "eval/loss")

    tuned = losses("auto")
    monkeypatch.setattr(cpp, "call", lambda *_: pytest.fail("a compiled kernel ran"))
    assert losses("reference") == pytest.approx(tuned, rel=1e-5)
