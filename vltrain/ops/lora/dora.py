"""DoRA: each row of `W + s·B·A` is scaled to a trained magnitude. As in PEFT, the row's norm gets no gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vltrain.ops.composed import Gathered, Update, add_update
from vltrain.ops.kernels import kernels_for
from vltrain.ops.linear import Factors, Weight, matrix_of, unviewed
from vltrain.ops.lora.dropout import dropped_grad_a


class Gains(NamedTuple):
    """For each output. They hold until a weight changes, so a pass need not read the weights for them."""

    gains: Tensor  # the magnitude over the norm, in float32
    inverse_norms: Tensor


def squared_norms(weight: Weight, factors: Factors) -> Tensor:
    """Of each row of `W + s·B·A`, as `|W|² + B·(2s·A·Wᵀ + s²·A·Aᵀ·Bᵀ)`, which forms nothing of the weight's size."""
    kernels, widths = kernels_for(factors.a), factors.widths
    matrix = matrix_of(kernels, weight, factors.a.dtype)
    squares = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32).square_()
    each_a, each_b = factors.a.chunk(len(widths)), (factors.b.float() * factors.scale).split(widths)
    for own, rows, a, b in zip(squares.split(widths), matrix.split(widths), each_a, each_b, strict=True):
        wide_a = a.float()
        own += kernels.matmul(rows, a.T).float().addmm_(b, wide_a @ wide_a.T, beta=2).mul_(b).sum(1)
    return squares


def inverse_norms(squares: Tensor) -> Tensor:
    """A row of zeros, such as padding, has no direction, and stays zero."""
    return squares.rsqrt().where(squares > 0, 0)


def rescale(y: Tensor, bias: Tensor | None, magnitude: Tensor | None, gains: Gains) -> Tensor:
    """From LoRA's result [T, out] to DoRA's, in which the bias is not scaled. `magnitude` only takes its gradient."""
    if torch.is_grad_enabled():
        return _Rescale.apply(y, bias, magnitude, gains)
    return kernels_for(y).scale_columns(y, gains.gains, bias)


class _Rescale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, bias: Tensor | None, magnitude: Tensor | None, gains: Gains) -> Tensor:
        ctx.kernels, ctx.gains, (ctx.bias,) = kernels_for(y), gains, unviewed(bias)
        ctx.save_for_backward(y)
        return ctx.kernels.scale_columns(y, gains.gains, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_y, grad_gains = ctx.kernels.scale_columns_backward(grad, *ctx.saved_tensors, ctx.gains.gains, ctx.bias)
        return grad_y, None, grad_gains.mul_(ctx.gains.inverse_norms), None


def dropped_dora(
    x: Tensor, weight: Weight, bias: Tensor | None, factors: Factors, magnitude: Tensor | None, gains: Gains
) -> Tensor:
    """With dropout, PEFT has `x·Wᵀ + bias + (g - 1)·d·Wᵀ + g·s·d·Aᵀ·Bᵀ`, where g is the gains and d is `dropout(x)`.

    So the weight is multiplied twice, both forward and backward.
    """
    return _DroppedDora.apply(x, weight, bias, magnitude, gains, *factors)


class _DroppedDora(torch.autograd.Function):
    """As `x·Wᵀ + bias + update + (g - 1)·z`, where z is `d·Wᵀ + update`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Tensor | None, magnitude: Tensor | None, gains: Gains, *factors: Any
    ) -> Tensor:
        ctx.kernels, ctx.gains, ctx.weights = (kernels := kernels_for(x)), gains, unviewed(weight, *factors)
        (a, b, widths, scale, dropout), matrix = factors, matrix_of(kernels, weight, x.dtype)
        lows, each_z = [], []
        for (index, own), rows in zip(dropout.factors(a), matrix.split(widths), strict=True):
            dropped = dropout.of(kernels, x, index)
            lows.append(kernels.matmul(dropped, own.T))
            each_z.append(kernels.matmul(dropped, rows.T))
        update = Update(torch.cat(lows, 1), b, widths, scale)
        z = add_update(kernels, torch.cat(each_z, 1) if each_z[1:] else each_z[0], update)
        del dropped, each_z
        ctx.save_for_backward(x, update.low, z)
        return kernels.lora_matmul(kernels, x, matrix.T, bias, update).addcmul_(z, (gains.gains - 1).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, z), kernels, (weight, a, b, widths, scale, dropout) = ctx.saved_tensors, ctx.kernels, ctx.weights
        gains, inverse = ctx.gains
        grad_z, grad_gains = kernels.scale_columns_backward(grad, z, gains - 1, None)
        update = Update(low, b, widths, scale)
        grad_low, grad_b = kernels.lora_gradients(kernels, Gathered(grad + grad_z), update, None)
        grad_x, grad_a = None, dropped_grad_a(kernels, grad_low, x, dropout)
        if ctx.needs_input_grad[0]:
            matrix = matrix_of(kernels, weight, grad.dtype)
            parts = dropout.factors(a), matrix.split(widths), grad_low.chunk(len(widths), 1), grad_z.split(widths, 1)
            for (index, own), rows, of_low, of_z in zip(*parts, strict=True):
                of_dropped = kernels.matmul(of_z, rows, into=kernels.matmul(of_low, own))
                grad_x = dropout.of(kernels, of_dropped, index, grad_x)
            grad_x = kernels.matmul(grad, matrix, into=grad_x)
        return grad_x, None, None, grad_gains.mul_(inverse), None, grad_a, grad_b, None, None, None
