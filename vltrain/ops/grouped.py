"""One matmul per expert, over rows sorted by expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Rows `ends[e - 1]:ends[e]` of x [R, in] times `weight[e]ᵀ`, for weight [E, out, in]. Groups may be empty."""
    return _GroupedLinear.apply(x, weight, ends)


def _kernel_serves(weight: Tensor) -> bool:
    aligned = all(size * weight.element_size() % 16 == 0 for size in weight.shape[1:])
    return aligned and (weight.device.type == "cpu" or weight.dtype == torch.bfloat16)


def _groups(rows: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return rows.tensor_split(ends[:-1].tolist())


def _product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if _kernel_serves(matrices):
        return F.grouped_mm(x.contiguous(), matrices, offs=ends)
    return torch.cat([rows @ matrix for rows, matrix in zip(_groups(x, ends), matrices, strict=True)])


class _GroupedLinear(torch.autograd.Function):
    """Keeps no view of the weight, so that ZeRO-3 can free it, and no input when the weight is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x if weight.requires_grad else None, ends)
        return _product(x, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, ends = ctx.saved_tensors
        grad_x = _product(grad, ctx.weight, ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None
        if _kernel_serves(ctx.weight):
            return grad_x, F.grouped_mm(grad.contiguous().T, x.contiguous(), offs=ends), None
        return (
            grad_x,
            torch.stack([g.T @ rows for g, rows in zip(_groups(grad, ends), _groups(x, ends), strict=True)]),
            None,
        )
