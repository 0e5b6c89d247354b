"""A small, ragged case for each kernel, forward and backward, on which a back end is compared with the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vltrain.ops import reference
from vltrain.ops.composed import Gathered, Update
from vltrain.ops.layouts import CuSeqlens, Pages
from vltrain.ops.quantised import Kind, Quantised
from vltrain.platform.transfer import send


class Values:
    """Seeded, and exact in the dtype under test, so that the reference can take the same in float32."""

    def __init__(self, device: torch.device, exact_in: torch.dtype, dtype: torch.dtype) -> None:
        self.device, self._exact_in, self._dtype = device, exact_in, dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return send(drawn.to(self._exact_in), self.device, self._dtype)

    def whole(self, below: int, *shape: int, dtype: torch.dtype) -> Tensor:
        return self.given(torch.randint(below, shape, generator=self._generator, device="cpu"), dtype)

    def given(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        return send(torch.as_tensor(values), self.device, dtype or self._dtype)


def _matmul(kernels: Any, values: Values) -> Sequence[Tensor]:
    weight, bias = values(101, 70), values(101)
    forward = [kernels.matmul(values(rows, 70), weight.T, bias) for rows in (1, 3, 21)]
    grad = values(110, 101)
    return [*forward, kernels.matmul(grad, weight, into=values(110, 70)), kernels.matmul(grad.T, values(110, 70))]


def _grouped_matmul(kernels: Any, values: Values) -> Sequence[Tensor]:
    results = []
    for ends in ([1, 1, 3, 4], [3, 3, 140, 150]):
        x, weight, grad = values(ends[-1], 48), values(4, 80, 48), values(ends[-1], 80)
        offsets = values.given(ends, torch.int32)
        results += [kernels.grouped_matmul(x, weight.mT, offsets), kernels.grouped_matmul(grad, weight, offsets)]
    return [*results, kernels.grouped_outer(grad, x, offsets)]


def _quantised(kernels: Any, values: Values) -> Sequence[Tensor]:
    results = []
    for kind, group, experts in ((Kind.INT4, 0, 1), (Kind.TABLE, 64, 3), (Kind.INT8, 96, 1), (Kind.FP8, 32, 3)):
        groups = -(-70 // group) if group else 5
        qweight = values.whole(255 if kind == Kind.FP8 else 256, experts, 37, 12 * kind.bits, dtype=torch.uint8)
        weight = Quantised(
            *(kind, 70, qweight.where(qweight != 127, 0)),  # 127 is a float8's NaN
            *(values(experts, 37, groups).float() / 64, group),
            zeros=values.whole(8, experts, 37, groups, dtype=torch.int8) if kind == Kind.INT4 else None,
            table=values(16).float() if kind == Kind.TABLE else None,
            maps=None if group else values.whole(groups, 2, 96, dtype=torch.int32),
            row_maps=None if group else values.whole(2, experts, 37, dtype=torch.int32),
        )
        x, ends = values(21, 70), values.given([2, 2, 21], torch.int32) if experts > 1 else None
        bias = None if experts > 1 else values(37)
        results += [kernels.dequantise(weight, x.dtype), kernels.quantised_matmul(x, weight, bias, ends)]
        results += [] if experts > 1 else [kernels.quantised_matmul(x[:1], weight, bias, None)]
    return results


def _attention(kernels: Any, values: Values) -> Sequence[Tensor]:
    results = []
    for size, lengths, causal, window in ((72, [1, 70, 9], False, None), (80, [1, 100, 40], True, 33)):
        inputs = [values(rows, heads, size).requires_grad_() for rows, heads in ((80, 4), *[(sum(lengths), 2)] * 2)]
        cu_seqlens = CuSeqlens.of([1, 70, 9], values.device), CuSeqlens.of(lengths, values.device)
        output = kernels.attention(*inputs, *cu_seqlens, causal, 0.1, window)
        results += [output, *torch.autograd.grad(output, inputs, values(*output.shape))]
    return results


def _decode_attention(kernels: Any, values: Values) -> Sequence[Tensor]:
    pages = Pages.of([[7], [9, 0, 3, 5, 8, 1, 2], [9, 0, 6]], [1, 101, 48], 16, values.device)
    q, keys, pooled = values(3, 6, 64), values(160, 2, 64), values(160, 2, 64)
    return [kernels.decode_attention(q, keys, pooled, pages, 0.1, window) for window in (None, 33)]


def _write_kv(kernels: Any, values: Values) -> Sequence[Tensor]:
    pools = values(2, 9, 3, 24)
    kernels.write_kv(*pools, *values(4, 6, 24).chunk(2, 1), values.given([8, 0, 3, 4], torch.int64))
    return [pools]


def _rotary(kernels: Any, values: Values) -> Sequence[Tensor]:
    q, k, _ = values(5, 13, 72).split([9, 2, 2], 1)
    angles = values(5, 36).float()
    return [turned for way in (1.0, -1.0) for turned in kernels.rotate(q, k, angles.cos(), angles.sin(), way)]


def _norm(kernels: Any, values: Values) -> Sequence[Tensor]:
    x, update, grad, weight = values(7, 100), values(7, 100), values(7, 100), values(100)
    kernels.accumulate(total := values(7, 100).float(), update)
    return [
        total,
        kernels.add(x, update, 0.3),
        *kernels.add_norm(x, update, 0.3, weight, 0.1),
        *kernels.add_norm(x, None, 1.0, weight, 0.1),
        *kernels.norm_backward(grad, update, x, weight, 0.1, True),
        kernels.norm_backward(grad, None, x, weight, 0.1, False)[0],
    ]


def _activation(kernels: Any, values: Values) -> Sequence[Tensor]:
    results = []
    for settings in (("silu", True, None), ("silu", True, values(5, 1).float()), ("gelu_pytorch_tanh", False, None)):
        output = kernels.activate(x := values(5, 202), *settings)
        results += [output, *kernels.activate_backward(values(*output.shape), x, *settings)]
    return [each for each in results if each is not None]


def _cross_entropy(kernels: Any, values: Values) -> Sequence[Tensor]:
    totals = kernels.logsumexp(logits := values(3, 5003), 5001, 2.0)
    kernels.softmax_gradient(logits, 5001, 2.0, totals, values.given([5000, -1, 0], torch.int64), values(3).float())
    return [totals, logits]


def _untied_logits(values: Values, rows: int) -> Tensor:
    return values.given([[(expert * (row % 12 + 1) + row) % 13 / 4 for expert in range(13)] for row in range(rows)])


def _routing(kernels: Any, values: Values) -> Sequence[Tensor]:
    probabilities, weights, chosen = kernels.choose_experts(_untied_logits(values, 9), 3, True)
    order, places, ends = kernels.sort_by_expert(chosen, 14)
    spread, combined = kernels.sum_rows(values(9, 50), order[:, None], 3), kernels.sum_rows(values(27, 50), places, 1)
    return [probabilities, weights, chosen, order, places, ends, spread, combined]


def _dropout(kernels: Any, values: Values) -> Sequence[Tensor]:
    keys = values.whole(2**31, 21, dtype=torch.int32) * 2
    return [kernels.dropout(values(21, 300), keys, -12345, 7, 0.3, into) for into in (None, values(21, 300))]


def _dora(kernels: Any, values: Values) -> Sequence[Tensor]:
    results, y, gains = [], values(300, 200), values(200).float()
    for bias in (None, values(200)):
        results.append(kernels.scale_columns(y, gains, bias))
        results += kernels.scale_columns_backward(values(300, 200), y, gains, bias)
    return results


def _lora(kernels: Any, values: Values) -> Sequence[Tensor]:
    widths, ends = (272, 16, 48), values.given([3, 3, 140, 150], torch.int32)
    dense = Update(values(300, 48), values(336, 16), widths, 0.5)
    stacked = Update(values(150, 32), values(4, 96, 16), (48, 48), 0.5)
    order = values.whole(150, 150, dtype=torch.int64)
    return [
        kernels.lora_matmul(reference, values(300, 32), values(336, 32).T, values(336), dense),
        *kernels.lora_gradients(reference, Gathered(values(300, 336)), dense, None),
        *kernels.lora_gradients(reference, Gathered(values(75, 96), order, 2), stacked, ends),
    ]


def _gathered_matmul(kernels: Any, values: Values) -> Sequence[Tensor]:
    results = []
    for ends in ([1, 1, 3, 4], [3, 3, 140, 150]):
        count, offsets, weight, a = ends[-1], values.given(ends, torch.int32), values(4, 96, 80), values(4, 32, 80)
        x, order, low = values(count // 2, 80), values.whole(count, count, dtype=torch.int64), values(count, 32)
        forward, backward = Update(low, values(4, 96, 16), (48, 48), 0.5), Update(low, a.mT, (80,), 1.0)
        results += [
            kernels.gathered_matmul(reference, Gathered(x, order, 2), a.mT, offsets, None),
            kernels.gathered_matmul(reference, Gathered(x, order, 2), weight.mT, offsets, forward),
        ]
    return [
        *results,
        kernels.gathered_matmul(reference, Gathered(values(count, 96)), weight, offsets, backward),
        kernels.gathered_outer(reference, low, Gathered(x, order, 2), offsets),
    ]


def _router(kernels: Any, values: Values) -> Sequence[Tensor]:
    results = []
    for rows, renormalise in ((9, False), (100, True)):
        logits = _untied_logits(values, rows)
        probabilities, _, chosen, _, places, _ = routed = kernels.route(reference, logits, 3, renormalise, 14)
        grads = values(rows, 13).float() if renormalise else None, values(3 * rows, 1).float()
        results += [*routed, kernels.route_backward(*grads, probabilities, chosen, places, renormalise, logits.dtype)]
    return results


def _qk_norm(kernels: Any, values: Values) -> Sequence[Tensor]:
    qkv, weight, angles = values(5, 13, 72), values(144), values(5, 36).float()
    tables, grads = (angles.cos(), angles.sin()), [values(5, heads, 72) for heads in (9, 2, 2)]
    return [
        *kernels.norm_rotate(reference, qkv[:, :9], qkv[:, 9:11], weight, 0.1, *tables),
        *kernels.qkv_backward(reference, grads, qkv, weight, 0.1, *tables, True),
        kernels.qkv_backward(reference, grads, None, None, 0.0, *tables, False)[0],
    ]


CHECKS: dict[str, Callable[[Any, Values], Sequence[Tensor]]] = {
    "matmul": _matmul,
    "grouped_matmul": _grouped_matmul,
    "quantised": _quantised,
    "attention": _attention,
    "decode_attention": _decode_attention,
    "write_kv": _write_kv,
    "rotary": _rotary,
    "norm": _norm,
    "activation": _activation,
    "cross_entropy": _cross_entropy,
    "routing": _routing,
    "dropout": _dropout,
    "dora": _dora,
    "lora": _lora,
    "gathered_matmul": _gathered_matmul,
    "router": _router,
    "qk_norm": _qk_norm,
}


def tolerance(dtype: torch.dtype) -> float:
    return max(2 * torch.finfo(dtype).eps, 2e-5)


def deviation(kernel: str, backend: Any, device: torch.device, dtype: torch.dtype) -> float:
    """The largest error of any result, relative to its norm. The reference runs on the CPU, in float32."""
    with torch.inference_mode(False), torch.enable_grad():
        found = CHECKS[kernel](backend, Values(device, dtype, dtype))
        expected = CHECKS[kernel](reference, Values(torch.device("cpu"), dtype, torch.float32))
    return max(_error(ours.detach().cpu(), theirs.detach()) for ours, theirs in zip(found, expected, strict=True))


def _error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape or not found.isfinite().all():
        return float("inf")
    if not expected.is_floating_point():
        return 0.0 if found.equal(expected) else float("inf")
    return float((found.float() - expected).norm() / expected.norm())
