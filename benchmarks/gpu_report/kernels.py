"""The kernels by themselves: their tests, and the sizes that those leave out."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from benchmarks.gpu_report.harness.cases import ROOT, Context, Figures
from vltrain.cli.doctor import doctor
from vltrain.ops import reference
from vltrain.ops.composed import Gathered, Update
from vltrain.ops.experts import grouped_linear
from vltrain.ops.kernels import choose_kernels, using
from vltrain.ops.layouts import Pages
from vltrain.ops.reference_checks import tolerance
from vltrain.platform.device import claim_device

_TAIL = 16  # rows, all of which lie beyond the limit


def doctor_in(dtype: str, context: Context) -> Figures:
    doctor(dtype)
    return {}


class _Share:
    """A plugin that keeps one share of pytest's tests, and notes how each ends."""

    def __init__(self, share: int, shares: int) -> None:
        self._kept, self.passed, self.faults = slice(share, None, shares), 0, list[str]()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = items[self._kept]

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.faults.append(f"{report.nodeid} {report.outcome}")

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.pytest_collectreport(report)
        self.passed += report.passed and report.when == "call"


def run_tests(arguments: Sequence[str], share: int = 0, shares: int = 1) -> Figures:
    """A skip is a failure, and so is having nothing to run."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whichever this machine has
    quiet = ["--verbose", "--tb=short", "--capture=no", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    code = pytest.main([*arguments, *quiet], [seen := _Share(share, shares)])
    assert seen.passed and not seen.faults and code == 0, f"{seen.passed} passed; {'; '.join(seen.faults) or code}"
    return {"passed": seen.passed}


def tests(share: int, shares: int, context: Context) -> Figures:
    chosen = ["-m", "gpu"] if context.cards else ["-k", "cpu-cpp-bfloat16"]
    return run_tests([str(ROOT / "tests" / "ops"), *chosen], share, shares)


def no_rows(context: Context) -> Figures:
    """An expert rank meets this when none of a step's few tokens chooses its experts."""
    device = claim_device()
    for overrides in ["auto", "grouped_matmul=triton"] if context.cards else ["auto"]:
        x, weight = (
            torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
            for shape in ((0, 256), (4, 128, 256))
        )
        torch.full_like(weight, torch.nan)  # the gradient may get this memory next
        with using(choose_kernels(device, torch.bfloat16, overrides)):
            output = grouped_linear(x, weight, torch.zeros(4, dtype=torch.int32, device=device))
        grad_x, grad_weight = torch.autograd.grad(output, [x, weight], torch.ones_like(output))
        assert (output.shape, grad_x.shape) == ((0, 128), x.shape), overrides
        assert not grad_weight.any(), f"with {overrides}, experts without rows got a gradient"
    return {}


def huge_tensors(context: Context) -> Figures:
    """Where a 32-bit offset would wrap. The last rows must be what the reference makes of those rows alone."""
    device, limit, errors = claim_device(), 2**31 if context.cards else 2**18, {}
    kernels = choose_kernels(device, torch.bfloat16, "grouped_matmul=triton" if context.cards else "auto")
    draw = partial(torch.randn, dtype=torch.bfloat16, device=device)

    def compare(name: str, call: Callable[..., Any], *inputs: Tensor) -> None:
        found = call(kernels, *inputs)[-_TAIL:].float()
        expected = call(reference, *(each[-_TAIL:].float() for each in inputs))[-_TAIL:]
        errors[name] = float((found - expected).norm() / expected.norm())

    def ends(rows: Tensor) -> Tensor:
        return torch.tensor([len(rows) - _TAIL, len(rows)], dtype=torch.int32, device=device)

    def in_order(rows: Tensor) -> Tensor:
        return torch.arange(len(rows), device=device)

    def update(rows: Tensor, b: Tensor) -> Update:
        """Only the last rows have one, so that they alone make b's gradient."""
        low = rows[:, :16].clone()
        low[:-_TAIL] = 0
        return Update(low, b.to(rows.dtype).contiguous(), [b.shape[-2]], 2.0)

    def adapted(ops: Any, rows: Tensor) -> Tensor:
        """It is the output that is huge: our kernel doesn't read the input."""
        narrow, matrix = rows[:, :64].contiguous(), experts[0].to(rows.dtype)
        return ops.lora_matmul(ops, narrow, matrix, None, update(rows, factors[0]))

    def of_update(ops: Any, rows: Tensor, which: int) -> Tensor:
        return ops.lora_gradients(ops, Gathered(rows), update(rows, factors[0]), None)[which]

    def gathered(ops: Any, rows: Tensor, widens: bool) -> Tensor:
        matrices, b = (experts, factors) if widens else (experts.mT, factors[:, :64])
        sources = Gathered(rows[:, : matrices.shape[1]].contiguous(), in_order(rows))
        return ops.gathered_matmul(ops, sources, matrices.to(rows.dtype), ends(rows), update(rows, b))

    def turned_back(ops: Any, rows: Tensor, angles: Tensor) -> Tensor:
        grads = [q := rows.view(-1, 32, 128), q[:, :1], q[:, 1:2]]
        qkv, turns = torch.cat(grads[::-1], 1), (angles.float().cos(), angles.float().sin())
        return ops.qkv_backward(ops, grads, qkv, gain[:256].to(rows.dtype), 1e-6, *turns, False)[0]

    def turned(ops: Any, rows: Tensor, angles: Tensor, is_normed: bool = False) -> Tensor:
        (q, k), turns = rows.view(-1, 32, 128).chunk(2, 1), (angles.float().cos(), angles.float().sin())
        if is_normed:
            return ops.norm_rotate(ops, q, k, gain[:256].to(rows.dtype), 1e-6, *turns)[1]
        return ops.rotate(q, k, *turns, 1.0)[1]

    def decode(ops: Any, pool: Tensor) -> Tensor:
        pool, (q, k) = pool.view(-1, 32, 128), new.to(pool.dtype)
        ops.write_kv(pool, pool, k[:1], k[:1], torch.tensor([len(pool) - 1], device=device))
        pages = Pages.of([[len(pool) // _TAIL - 1]] * _TAIL, [_TAIL] * _TAIL, _TAIL, device)
        return ops.decode_attention(q, pool, pool, pages, 0.1, None)

    x, gain, experts, new = draw(limit // 4096 + _TAIL, 4096), draw(4096), draw(2, 64, 4096), draw(2, _TAIL, 32, 128)
    angles, factors = draw(len(x), 64), draw(2, 4096, 16)
    compare("activate", lambda ops, x: ops.activate(x, "silu", False, None), x)
    compare("activate_backward", lambda ops, x: ops.activate_backward(x, x, "silu", False, None)[0], x)
    compare("add_norm", lambda ops, x: ops.add_norm(x, x, 1.0, gain.to(x.dtype), 1e-6)[1], x)
    compare(
        "norm_backward", lambda ops, x, g: ops.norm_backward(g, None, x, gain.to(x.dtype), 1e-6, False)[0], x, x.flip(1)
    )
    compare("logsumexp", lambda ops, x: ops.logsumexp(x, 4096, 4.0), x)
    compare("rotate", turned, x, angles)
    compare("sum_rows", lambda ops, x: ops.sum_rows(x, in_order(x)[:, None].repeat(1, 2), 1), x)
    compare("grouped_matmul", lambda ops, x: ops.grouped_matmul(x, experts.to(x.dtype).mT, ends(x)), x)
    compare("gathered_matmul, reading", partial(gathered, widens=False), x)
    compare("gathered_matmul, writing", partial(gathered, widens=True), x)
    compare("lora_matmul", adapted, x)
    compare("lora_gradients, of low", partial(of_update, which=0), x)
    compare("lora_gradients, of b", partial(of_update, which=1), x)
    keys, gains = in_order(x).int(), 1 + gain.float()
    compare("dropout", lambda ops, x: ops.dropout(x, keys[-len(x) :], 1, 0, 0.5, None), x)
    compare("scale_columns", lambda ops, x: ops.scale_columns(x, gains, None), x)
    compare("scale_columns_backward", lambda ops, x: ops.scale_columns_backward(x, x, gains, None)[0], x)
    compare("qkv_backward", turned_back, x, angles)
    compare("norm_rotate", partial(turned, is_normed=True), x, angles)
    compare("decode_attention", decode, x)
    assert all(error <= tolerance(torch.bfloat16) for error in errors.values()), errors
    return {"elements": x.numel(), "errors": errors}
