"""A mixture's steps, with their gradients: choosing experts, moving rows to them and back, and their matmul."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vltrain.ops.kernels import Kernels, kernels_for
from vltrain.ops.linear import Weight
from vltrain.ops.quantised import Quantised
from vltrain.ops.quantised_linear import product


def choose_experts(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 probabilities [T, experts], and the weights and numbers [T, top_k] of each token's best experts."""
    return _Choice.apply(logits, top_k, renormalise)


class _Choice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, ...]:
        results = kernels_for(logits).choose_experts(logits, top_k, renormalise)
        ctx.renormalise, ctx.dtype = renormalise, logits.dtype
        ctx.save_for_backward(*results)
        ctx.mark_non_differentiable(results[2])
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_weights: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        probabilities, weights, chosen = ctx.saved_tensors
        if ctx.renormalise:
            total = probabilities.gather(1, chosen).sum(1, keepdim=True)
            grad_weights = (grad_weights - (grad_weights * weights).sum(1, keepdim=True)) / total
        grad = grad.scatter_add(1, chosen, grad_weights)
        return (probabilities * (grad - (grad * probabilities).sum(1, keepdim=True))).to(ctx.dtype), None, None


class ByExpert(NamedTuple):
    """The tokens' choices, sorted by expert."""

    order: Tensor  # [T·top_k]: which choice each row is
    places: Tensor  # [T, top_k]: which row each choice is
    ends: Tensor  # [experts], int32
    kernels: Kernels

    @staticmethod
    def of(chosen: Tensor, experts: int, kernels: Kernels) -> "ByExpert":
        order, places, ends = kernels.sort_by_expert(chosen, experts)
        return ByExpert(order, places, ends, kernels)

    def spread(self, x: Tensor) -> Tensor:
        """Each choice's row of x [T, width]."""
        return _SumRows.apply(x, self.kernels, (self.order[:, None], self.places.shape[1]), (self.places, 1))

    def sort(self, weights: Tensor) -> Tensor:
        """[T, top_k] to a column in the rows' order."""
        there, back = (self.order[:, None], 1), (self.places.view(-1, 1), 1)
        return _SumRows.apply(weights.view(-1, 1), self.kernels, there, back)

    def combine(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows."""
        return _SumRows.apply(rows, self.kernels, (self.places, 1), (self.order[:, None], self.places.shape[1]))


class _SumRows(torch.autograd.Function):
    """Its gradient gathers too. Scattering would need atomic sums, whose order varies."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, kernels: Kernels, there: tuple[Tensor, int], back: tuple[Tensor, int]
    ) -> Tensor:
        ctx.sum_rows, ctx.back = kernels.sum_rows, back
        return ctx.sum_rows(rows, *there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.sum_rows(grad, *ctx.back), None, None, None


def grouped_linear(x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    """Rows `ends[e - 1]:ends[e]` of x [R, in] times `weight[e]ᵀ`, for weight [E, out, in]. Groups may be empty."""
    return _GroupedLinear.apply(x, weight, ends)


class _GroupedLinear(torch.autograd.Function):
    """Keeps no view of the weight, so that ZeRO-3 can free it, and no input when the weight is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
        ctx.kernels, ctx.weight = kernels_for(x), weight
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, ends)
        if isinstance(weight, Quantised):
            return product(ctx.kernels, x, weight, None, ends)
        return ctx.kernels.grouped_matmul(x, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, ends), weight = ctx.saved_tensors, ctx.weight
        if isinstance(weight, Quantised):
            weight = ctx.kernels.dequantise(weight, grad.dtype)
        grad_x = ctx.kernels.grouped_matmul(grad, weight, ends) if ctx.needs_input_grad[0] else None
        return grad_x, ctx.kernels.grouped_outer(grad, x, ends) if ctx.needs_input_grad[1] else None, None
