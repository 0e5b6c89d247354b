"""The functions of `ops.reference`, on the compiled kernels. These take float32 or bfloat16, and sum in float32."""

from typing import Any

import torch
from torch import Tensor

from vltrain.ops import reference
from vltrain.ops.cpp.calls import Argument, call, fresh
from vltrain.ops.layouts import CuSeqlens, Pages, in_rows
from vltrain.ops.quantised import Quantised
from vltrain.ops.reference import AS_SIGMOID

_ROWS_PER_WEIGHT_SUM = 64


def _either_way(matrices: Tensor) -> Tensor:
    return matrices if 1 in matrices.stride()[-2:] else matrices.contiguous()


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
    out = fresh((a.shape[0], b.shape[1]), a.dtype) if into is None else into
    call("matmul", _either_way(a), _either_way(b), bias, out, into is not None)
    return out


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    out = fresh((x.shape[0], matrices.shape[2]), x.dtype)
    call("grouped_matmul", _either_way(x), _either_way(matrices), ends, out)
    return out


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    out = fresh((len(ends), left.shape[1], right.shape[1]), left.dtype)
    call("grouped_outer", _either_way(left), _either_way(right), ends, out)
    return out


def _fields(weight: Quantised) -> tuple[Argument, ...]:
    arrays = weight.qweight, weight.scales, weight.zeros, weight.table, weight.maps, weight.row_maps
    return *arrays, weight.kind, weight.group, weight.columns


def dequantise(weight: Quantised, dtype: torch.dtype) -> Tensor:
    call("dequantise", *_fields(weight), out := fresh(weight.shape, dtype))
    return out


def quantised_matmul(x: Tensor, weight: Quantised, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    out = fresh((x.shape[0], weight.shape[1]), x.dtype)
    call("quantised_matmul", *_fields(weight), in_rows(x), bias, ends, out)
    return out


def attention(
    q: Tensor, k: Tensor, v: Tensor, queries: CuSeqlens, keys: CuSeqlens, causal: bool, scale: float, window: int | None
) -> Tensor:
    return _Attention.apply(q, k, v, (queries.offsets, keys.offsets), (causal, window or 0, float(scale)))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, Tensor], settings: Any) -> Tensor:
        q, k, v = map(in_rows, (q, k, v))
        out, totals = fresh(q.shape, q.dtype), fresh((q.shape[1], q.shape[0]), torch.float32)
        call("attention", q, k, v, *offsets, out, totals, *settings)
        ctx.settings = settings
        ctx.save_for_backward(q, k, v, *offsets, out, totals)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = [fresh(each.shape, each.dtype) for each in saved[:3]]
        call("attention_backward", in_rows(grad), *saved, *gradients, *ctx.settings)
        return (*gradients, None, None)


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int | None) -> Tensor:
    out = fresh(q.shape, q.dtype)
    arrays = (in_rows(q), keys, values, pages.table, pages.lengths, out)
    call("decode_attention", *arrays, pages.size, window or 0, float(scale))
    return out


def write_kv(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    call("write_kv", keys, values, in_rows(k), in_rows(v), slots)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    turned = fresh(q.shape, q.dtype), fresh(k.shape, k.dtype)
    call("rotate", *map(in_rows, (q, k, cos, sin)), *turned, float(direction))
    return turned


def add(x: Tensor, update: Tensor, scale: float) -> Tensor:
    call("add", in_rows(x), in_rows(update), out := fresh(x.shape, x.dtype), float(scale))
    return out


def accumulate(total: Tensor, update: Tensor) -> None:
    call("add", total, in_rows(update), total, 1.0)  # torch would first copy the update to float32


def add_norm(x: Tensor, update: Tensor | None, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    summed, normed = x if update is None else fresh(x.shape, x.dtype), fresh(x.shape, x.dtype)
    call("add_norm", in_rows(x), in_rows(update), weight, summed, normed, float(scale), float(eps))
    return summed, normed


def norm_backward(
    grad: Tensor, passing: Tensor | None, x: Tensor, weight: Tensor, eps: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    grad_x = fresh(x.shape, x.dtype)
    sums = torch.zeros(len(x) // _ROWS_PER_WEIGHT_SUM + 1, len(weight), dtype=torch.float32) if trains else None
    call("norm_backward", in_rows(grad), in_rows(passing), in_rows(x), weight, grad_x, sums, float(eps))
    return grad_x, None if sums is None else sums.sum(0).to(weight.dtype)


def _halves(x: Tensor, gated: bool) -> tuple[Any, ...]:
    return x.chunk(2, 1) if gated else (x, None)


def activate(x: Tensor, name: str, gated: bool, row_weights: Tensor | None) -> Tensor:
    if name not in AS_SIGMOID:
        return reference.activate(x, name, gated, row_weights)
    out = fresh((x.shape[0], x.shape[1] // (1 + gated)), x.dtype)
    call("activate", *_halves(in_rows(x), gated), row_weights, out, *AS_SIGMOID[name])
    return out


def activate_backward(
    grad: Tensor, x: Tensor, name: str, gated: bool, row_weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if name not in AS_SIGMOID:
        return reference.activate_backward(grad, x, name, gated, row_weights)
    grad_x = fresh(x.shape, x.dtype)
    grad_weights = None if row_weights is None else fresh(row_weights.shape, torch.float32)
    inputs = (in_rows(grad), *_halves(in_rows(x), gated), row_weights)
    call("activate_backward", *inputs, *_halves(grad_x, gated), grad_weights, *AS_SIGMOID[name])
    return grad_x, grad_weights


def logsumexp(logits: Tensor, held: int, scale: float) -> Tensor:
    call("logsumexp", logits, out := fresh(logits.shape[:1], torch.float32), held, float(scale))
    return out


def softmax_gradient(
    logits: Tensor, held: int, scale: float, totals: Tensor, targets: Tensor, row_weights: Tensor | None
) -> None:
    call("softmax_gradient", logits, totals, in_rows(targets), in_rows(row_weights), held, float(scale))


def choose_experts(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    results = fresh(logits.shape, torch.float32), fresh(shape, torch.float32), fresh(shape, torch.int64)
    call("choose_experts", in_rows(logits), *results, renormalise)
    return results


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    results = fresh((chosen.numel(),), torch.int64), fresh(chosen.shape, torch.int64), fresh((experts,), torch.int32)
    call("sort_by_expert", chosen.flatten(), *results)
    return results


def sum_rows(rows: Tensor, indices: Tensor, divisor: int) -> Tensor:
    out = fresh((indices.shape[0], rows.shape[1]), rows.dtype)
    call("sum_rows", in_rows(rows), in_rows(indices), out, divisor)
    return out
