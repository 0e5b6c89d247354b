"""Linear maps, with a low-rank update folded in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vltrain.ops.composed import Gathered, Update, add_update, bias_rows
from vltrain.ops.kernels import Kernels, kernels_for
from vltrain.ops.lora.dropout import Dropout, dropped_grad_a, dropped_grad_x, dropped_low
from vltrain.ops.quantised import Quantised
from vltrain.ops.quantised_linear import skips_dequantising

Weight = Tensor | Quantised


class Factors(NamedTuple):
    """LoRA adds `scale·x·Aᵀ·Bᵀ`, where each run of `widths` output columns has its own rows of A."""

    a: Tensor  # [experts?, len(widths) · rank, in]
    b: Tensor  # [experts?, out, rank]
    widths: Sequence[int]
    scale: float
    dropout: Dropout | None = None  # of A's input


NO_FACTORS: Any = None, None, (), 0.0, None


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, factors: Factors | None = None, is_used: bool = True
) -> Tensor:
    """x: [T, in]. A result that `is_used` by nothing has no values: only what backward needs is computed."""
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, is_used, *(factors or NO_FACTORS))
    return _result_and_low(kernels_for(x), x, weight, bias, is_used, *(factors or NO_FACTORS))[0]


def mixed_linear(
    x: Tensor, weight_input: Tensor, weight: Weight, bias: Tensor | None, runs: Sequence[tuple[slice, Factors]]
) -> Tensor:
    """`linear` without a gradient, where runs of rows have their own factors. The weight takes `weight_input`."""
    kernels = kernels_for(x)

    def with_updates(y: Tensor) -> Tensor:
        for rows, (a, b, widths, scale, _) in runs:
            add_update(kernels, y[rows], Update(kernels.matmul(x[rows], a.T), b, widths, scale))
        return y

    if not runs or x.dtype == torch.float32 or skips_dequantising(x.shape[0], weight):
        return with_updates(linear(weight_input, weight, bias))
    matrix = matrix_of(kernels, weight, x.dtype).T  # the updates come first, as in `lora_matmul`
    return kernels.matmul(weight_input, matrix, into=with_updates(bias_rows(x, matrix, bias)))


def matrix_of(kernels: Kernels, weight: Weight, dtype: torch.dtype) -> Tensor:
    return kernels.dequantise(weight, dtype)[0] if isinstance(weight, Quantised) else weight


def _result_and_low(
    kernels: Kernels,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    is_used: bool,
    a: Tensor | None,
    b: Tensor,
    widths: Sequence[int],
    scale: float,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor | None]:
    low = None if a is None else dropped_low(kernels, x, a, dropout) if dropout else kernels.matmul(x, a.T)
    if not is_used:
        return x.new_empty(len(x), weight.shape[-2]), low
    update = None if low is None else Update(low, b, widths, scale)
    if skips_dequantising(x.shape[0], weight):
        y = kernels.quantised_matmul(x, weight, bias, None)
        return y if update is None else add_update(kernels, y, update), low
    matrix = matrix_of(kernels, weight, x.dtype).T
    if update is None:
        return kernels.matmul(x, matrix, bias), None
    return kernels.lora_matmul(kernels, x, matrix, bias, update), low


def unviewed(*values: Any) -> tuple[Any, ...]:
    """Weights as backward may keep them. Tensor parallelism passes views, which ZeRO-3 could not free."""
    return tuple(each._base if isinstance(getattr(each, "_base", None), nn.Parameter) else each for each in values)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None, is_used: bool, *factors: Any) -> Tensor:
        ctx.kernels, ctx.weights = kernels_for(x), unviewed(weight, *factors)
        y, low = _result_and_low(ctx.kernels, x, weight, bias, is_used, *factors)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] or low is not None else None, low)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low), kernels, (weight, a, b, widths, scale, dropout) = ctx.saved_tensors, ctx.kernels, ctx.weights
        grad_x = grad_a = grad_b = None
        if a is not None:
            grad_low, grad_b = kernels.lora_gradients(kernels, Gathered(grad), Update(low, b, widths, scale), None)
            grad_a = dropped_grad_a(kernels, grad_low, x, dropout) if dropout else kernels.matmul(grad_low.T, x)
        if ctx.needs_input_grad[0]:
            # The thin product comes first. The large one is bound by arithmetic, and so rereads it at little cost.
            if a is not None:
                grad_x = dropped_grad_x(kernels, grad_low, a, dropout) if dropout else kernels.matmul(grad_low, a)
            grad_x = kernels.matmul(grad, matrix_of(kernels, weight, grad.dtype), into=grad_x)
        grad_weight = kernels.matmul(grad.T, x) if ctx.needs_input_grad[1] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None, grad_a, grad_b, None, None, None
