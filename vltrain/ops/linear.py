"""Linear maps, with a low-rank update folded in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vltrain.ops.kernels import Kernels, kernels_for
from vltrain.ops.quantised import Quantised
from vltrain.ops.quantised_linear import product

Weight = Tensor | Quantised


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """x: [T, in]."""
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, None, None, (), 0.0)
    return _product(kernels_for(x), x, weight, bias)


def _product(kernels: Kernels, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return product(kernels, x, weight, bias) if isinstance(weight, Quantised) else kernels.matmul(x, weight.T, bias)


def lora_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor, widths: Sequence[int], scale: float
) -> Tensor:
    """`x·Wᵀ + bias + scale·x·Aᵀ·Bᵀ`, where each run of `widths` output columns has its own rows of `a`.

    a: [len(widths) * rank, in]; b: [out, rank].
    """
    return _Linear.apply(x, weight, bias, a, b, widths, scale)


def add_update(y: Tensor, x: Tensor, a: Tensor, b: Tensor, widths: Sequence[int], scale: float) -> Tensor:
    """Add the low-rank term of `lora_linear` to y, in place. Returns `scale·x·Aᵀ`."""
    matmul = kernels_for(x).matmul
    low = matmul(x, a.T).mul_(scale)
    for y_part, low_part, b_part in zip(y.split(widths, 1), low.chunk(len(widths), 1), b.split(widths), strict=True):
        matmul(low_part, b_part.T, into=y_part)
    return low


class _Linear(torch.autograd.Function):
    """Accumulates the update in place, and keeps no view of a weight: a view would stop ZeRO-3 from freeing it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        widths: Sequence[int],
        scale: float,
    ) -> Tensor:
        ctx.kernels = kernels_for(x)
        y = _product(ctx.kernels, x, weight, bias)
        low = None if a is None or b is None else add_update(y, x, a, b, widths, scale)
        ctx.weights, ctx.widths, ctx.scale = (weight, a, b), widths, scale
        ctx.save_for_backward(x if ctx.needs_input_grad[1] or a is not None else None, low)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low), (weight, a, b), widths, matmul = ctx.saved_tensors, ctx.weights, ctx.widths, ctx.kernels.matmul
        if isinstance(weight, Quantised) and ctx.needs_input_grad[0]:
            weight = ctx.kernels.dequantise(weight, grad.dtype)[0]
        grad_x = matmul(grad, weight) if ctx.needs_input_grad[0] else None
        grad_weight = matmul(grad.T, x) if ctx.needs_input_grad[1] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grad_a = grad_b = None
        if a is not None:
            parts = list(zip(grad.split(widths, 1), low.chunk(len(widths), 1), b.split(widths), strict=True))
            grad_low = torch.cat([matmul(grad_part, b_part) for grad_part, _, b_part in parts], 1).mul_(ctx.scale)
            grad_a = matmul(grad_low.T, x)
            grad_b = torch.cat([matmul(grad_part.T, low_part) for grad_part, low_part, _ in parts])
            if grad_x is not None:
                matmul(grad_low, a, into=grad_x)
        return grad_x, grad_weight, grad_bias, grad_a, grad_b, None, None
