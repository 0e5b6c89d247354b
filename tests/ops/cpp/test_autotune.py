"""Which calls go to the C++ and which to torch. Every timing here is made up."""

import json
import logging
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from types import SimpleNamespace

import pytest
import torch

from tests.support.models.tiny import conversations_for
from tests.support.runs import column, recipe_for
from tests.support.samples import write_records
from vltrain import train
from vltrain.cli import main
from vltrain.ops import kernels, reference_checks
from vltrain.ops.cpp import alternatives, autotune
from vltrain.ops.cpp import kernels as cpp
from vltrain.ops.cpp.alternatives import ALTERNATIVES
from vltrain.ops.cpp.recording import RecordedStep
from vltrain.ops.layouts import CuSeqlens

CPU = torch.device("cpu")
CASES = [(function, case) for function, each in ALTERNATIVES.items() for case in each.samples]
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about the CPU's kernels")
torch_speed = autotune.torch_speed


def restart():
    kernels._chosen.cache_clear()
    autotune._file_name.cache_clear()


@pytest.fixture(autouse=True)
def host(monkeypatch, tmp_path):
    """One with an empty cache, on which torch has the `speeds` of some cases and the `usual` speed in the others."""
    host = SimpleNamespace(speeds={}, usual=0.5, timed=[], cache=tmp_path / "cache")

    def made_up(function, case, dtype):
        host.timed.append((function, case))
        return host.speeds.get((function, case), host.usual)

    monkeypatch.setattr(logging.getLogger("vltrain"), "propagate", True)
    monkeypatch.setattr(autotune, "torch_speed", made_up)
    monkeypatch.setattr(autotune, "cache_folder", lambda: host.cache)
    monkeypatch.setattr(kernels, "runs_natively", lambda *_: True)
    restart()
    yield host
    restart()


@pytest.fixture
def is_compiled(monkeypatch):
    def check(function, *arguments):
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(cpp, "call", lambda *call: calls.append(call))
            function(*arguments)
        return bool(calls)

    return check


def chosen(overrides="auto", dtype=torch.float32):
    return kernels.choose_kernels(CPU, dtype, overrides)


def test_torch_takes_just_the_cases_that_it_clearly_wins(host, is_compiled):
    host.speeds = {("matmul", "input's gradient, many rows"): 1.2, ("matmul", "forward, many rows"): 1.02}
    x, weight, grad = torch.ones(200, 80), torch.ones(96, 80), torch.ones(200, 96)
    assert not is_compiled(chosen().matmul, grad, weight)
    for others in ((x, weight.T), (grad.T, x), (grad[:100], weight), (grad, weight[:, :16])):
        assert is_compiled(chosen().matmul, *others)
    assert "cpp for matmul (timed: torch's operators win and take 1 of 12 case(s))" in chosen().summary()
    assert chosen().attention is cpp.attention


def test_an_override_to_cpp_is_not_timed(host, is_compiled):
    host.usual, x = 9.0, torch.ones(200, 80)
    assert is_compiled(chosen("cpp").matmul, x, x.T) and not host.timed
    assert is_compiled(chosen("matmul=cpp").matmul, x, x.T)
    assert not is_compiled(chosen().matmul, x, x.T)


def test_an_emulated_dtype_is_not_timed(host, monkeypatch):
    monkeypatch.setattr(kernels, "runs_natively", lambda *_: False)
    assert chosen(dtype=torch.bfloat16).picks["matmul"][:2] == ("cpp", "torch would emulate bfloat16")
    assert not host.timed


def test_decoding_and_masked_attention_stay_compiled(host, is_compiled):
    host.usual, weight = 9.0, torch.ones(96, 80).T
    assert is_compiled(chosen().matmul, torch.ones(16, 80), weight)
    assert not is_compiled(chosen().matmul, torch.ones(64, 80), weight)
    x, ends, stack = torch.ones(400, 80), torch.tensor([200, 400]).int(), torch.ones(2, 80, 96)
    recorded = RecordedStep(lambda: (chosen().matmul(x[:64], weight), chosen().grouped_matmul(x, stack, ends))[1])
    assert len(recorded._parts) == 1
    q, whole, half = torch.ones(400, 1, 8), CuSeqlens.of([400], CPU), CuSeqlens.of([200], CPU)
    assert not is_compiled(chosen().attention, q, q, q, whole, whole, True, 1.0, 400)
    assert is_compiled(chosen().attention, q, q, q, whole, whole, True, 1.0, 399)
    assert is_compiled(chosen().attention, q[:200], q, q, half, whole, True, 1.0, None)


@pytest.mark.parametrize(("function", "case"), CASES)
def test_a_sample_is_of_its_case_and_both_sides_agree_on_it(function, case):
    def outcome(run):
        generator = torch.Generator().manual_seed(0)
        arguments = ALTERNATIVES[function].samples[case](lambda *shape: torch.rand(shape, generator=generator) - 0.5)
        assert ALTERNATIVES[function].case_of(*arguments) == case
        result = run(*arguments)
        return arguments[0] if result is None else result

    torch.testing.assert_close(outcome(ALTERNATIVES[function].run), outcome(getattr(cpp, function)), atol=1e-4, rtol=0)


@pytest.fixture
def torch_takes_all(host, monkeypatch):
    host.usual = 9.0
    monkeypatch.setattr(alternatives, "MANY_ROWS", 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_s_products_take_empty_groups_and_float32_sums(torch_takes_all, dtype):
    for kernel in ("matmul", "grouped_matmul"):
        assert reference_checks.deviation(kernel, chosen(dtype=dtype), CPU, dtype) <= reference_checks.tolerance(dtype)
    a, total = torch.ones(3, 2, dtype=dtype), torch.full((3, 3), 1000.5)
    chosen(dtype=dtype).matmul(a, a.T, into=total)
    assert (total == 1002.5).all()


@on_a_cpu
@pytest.mark.full
def test_training_and_decoding_give_the_same_on_torch_s_side(torch_takes_all, tiny, tmp_path):
    data = write_records(tmp_path / "data.jsonl", conversations_for("qwen3_vl_moe"))

    def losses(name):
        sections = {"train": {"kernels": name}, "eval": {"max_new_tokens": 3}, "data": {"validation": data}}
        finished = train(recipe_for(tiny("qwen3_vl_moe"), data, tmp_path / name, **sections))
        return column(finished, "loss") + column(finished, "eval/loss")

    assert losses("auto") == pytest.approx(losses("cpp"), rel=1e-5)


def test_timings_are_taken_once_for_a_dtype_a_torch_and_a_build(host, monkeypatch):
    first = chosen().picks
    assert sorted(host.timed) == sorted(CASES)
    host.usual = 9.0
    restart()
    assert chosen().picks == first and len(host.timed) == len(CASES)
    chosen(dtype=torch.bfloat16)
    for changed in ((torch, "__version__", "3.0"), (autotune, "build_name", lambda: "other")):
        monkeypatch.setattr(*changed)
        restart()
        assert chosen().picks != first
    assert len(host.timed) == 4 * len(CASES)


def test_ranks_that_start_together_agree(host, monkeypatch):
    both_missed, read, speeds = threading.Barrier(2), autotune._read, iter(range(1, 99))
    waits = [both_missed.wait] * 2

    def read_together(path):
        found = read(path)
        if waits:
            waits.pop()(30)
        return found

    monkeypatch.setattr(autotune, "_read", read_together)
    monkeypatch.setattr(autotune, "torch_speed", lambda *_: float(next(speeds)))
    with ThreadPoolExecutor(2) as ranks:
        first, second = ranks.map(autotune.timings_of, [["attention"]] * 2, [torch.float32] * 2)
    assert first == second


@pytest.mark.parametrize("damage", [b"", b'{"a', b"[]", b"\xff\xfe\xfd", "fast", None, -1.0, float("nan")])
def test_a_damaged_cache_is_mended(host, damage):
    first = autotune.timings_of(["attention"], torch.float32)
    (path,) = host.cache.glob("*.json")
    whole = json.loads(path.read_text())
    path.write_bytes(damage if isinstance(damage, bytes) else json.dumps(dict.fromkeys(whole, damage)).encode())
    assert autotune.timings_of(["attention"], torch.float32) == first
    assert json.loads(path.read_text()) == whole


def test_an_unwritable_cache_gives_way_to_the_temporary_folder(host, monkeypatch, tmp_path, caplog):
    host.cache.touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first = autotune.timings_of(["attention"], torch.float32)
    host.usual = 9.0
    assert autotune.timings_of(["attention"], torch.float32) == first and "Can't keep" not in caplog.text
    monkeypatch.setattr(tempfile, "tempdir", str(host.cache))
    assert all(each.torch_wins for each in autotune.timings_of(["attention"], torch.float32))
    assert "Can't keep the kernels' timings" in caplog.text


def test_a_disturbed_round_or_a_stopped_clock_does_not_decide(monkeypatch):
    """The C++ takes 10 ms and torch 20, but the clock misses some calls, and once it counts another program's time."""
    clock = SimpleNamespace(now=0.0)
    costs = {"cpp": chain([1, 0.5, 0, 0], repeat(0.01)), "torch": chain([1, 0.02, 0], repeat(0.02))}

    def spend(side, *_):
        clock.now += next(costs[side])

    monkeypatch.setattr(autotune, "time", SimpleNamespace(thread_time=lambda: clock.now))
    monkeypatch.setattr(cpp, "rotate", lambda *_: spend("cpp"))
    monkeypatch.setitem(ALTERNATIVES, "rotate", ALTERNATIVES["rotate"]._replace(run=lambda *_: spend("torch")))
    assert torch_speed("rotate", "many rows", torch.float32) == pytest.approx(0.5)


def test_timing_leaves_the_process_as_it_was(monkeypatch, all_cores):
    before, seen = (torch.get_num_threads(), torch.get_rng_state().tolist()), []

    def once_each(first, second):
        seen.append((first(), second(), torch.get_num_threads())[2])
        return 1.0

    monkeypatch.setattr(autotune, "torch_speed", torch_speed)
    monkeypatch.setattr(autotune, "time_ratio", once_each)
    with torch.inference_mode():
        autotune.timings_of(["attention"], torch.float32)
    assert seen == [1] * 4 and (torch.get_num_threads(), torch.get_rng_state().tolist()) == before


@on_a_cpu
def test_the_doctor_shows_each_case(host, monkeypatch, capsys):
    host.speeds = {("attention", "causal, long"): 1.5}
    monkeypatch.setattr(logging.getLogger("vltrain"), "handlers", [])
    monkeypatch.setattr(sys, "argv", ["vltrain", "doctor", "--dtype", "float32"])
    with pytest.raises(SystemExit):
        main()
    shown = " ".join(capsys.readouterr().out.split())
    assert "attention, causal, long torch (torch is 1.50 times as fast)" in shown
    assert "attention, causal, short cpp (torch is 0.50 times as fast)" in shown
