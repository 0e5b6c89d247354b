"""An MoE layer's steps, with their gradients: choosing experts, moving rows to them and back, and their matmul."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vltrain.ops.composed import Gathered, Update, add_update
from vltrain.ops.kernels import Kernels, kernels_for
from vltrain.ops.linear import NO_FACTORS, Factors, Weight, unviewed
from vltrain.ops.lora.dropout import Dropout, dropped_grad_a, dropped_grad_x, dropped_low
from vltrain.ops.quantised import Quantised
from vltrain.ops.quantised_linear import skips_dequantising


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


def route(logits: Tensor, top_k: int, renormalise: bool, groups: int) -> tuple[Tensor, Tensor, Tensor, ByExpert]:
    """Float32 probabilities [T, experts], the best experts [T, top_k], and their weights [T·top_k, 1] once sorted.

    `groups` counts the experts with their padding.
    """
    kernels = kernels_for(logits)
    run = _Route.apply if logits.requires_grad else kernels.route
    probabilities, weights, chosen, order, places, ends = run(kernels, logits, top_k, renormalise, groups)
    return probabilities, chosen, weights, ByExpert(order, places, ends, kernels)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, logits: Tensor, top_k: int, renormalise: bool, groups: int) -> Any:
        probabilities, _, chosen, _, places, _ = results = kernels.route(kernels, logits, top_k, renormalise, groups)
        ctx.kernels, ctx.settings = kernels, (renormalise, logits.dtype)
        ctx.save_for_backward(probabilities, chosen, places)
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_weights: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        probabilities, chosen, places = ctx.saved_tensors
        grad_weights = probabilities.new_zeros(places.numel(), 1) if grad_weights is None else grad_weights
        grad_logits = ctx.kernels.route_backward(grad, grad_weights, probabilities, chosen, places, *ctx.settings)
        return None, grad_logits, None, None, None


def grouped_linear(
    x: Tensor,
    weight: Weight,
    ends: Tensor,
    factors: Factors | None = None,
    spread: ByExpert | None = None,
    combine: ByExpert | None = None,
    is_used: bool = True,
) -> Tensor:
    """Rows `ends[e - 1]:ends[e]` of x [R, in] times `weight[e]ᵀ`, for weight [E, out, in]. Groups may be empty.

    It can `spread` x first, and `combine` the result. Then the spread x and the spread gradient are never kept.
    `is_used` is as in `linear`.
    """
    arguments: Any = (weight, *(factors or NO_FACTORS), ends, spread, combine, is_used)
    if torch.is_grad_enabled():
        return _GroupedLinear.apply(x, *arguments)
    return _result_and_low(kernels_for(x), x, *arguments)[0]


def grouped_update(x: Tensor, factors: Factors, ends: Tensor) -> Tensor:
    """LoRA's term of `grouped_linear` alone, without a gradient."""
    kernels, (a, b, widths, scale, _) = kernels_for(x), factors
    update = Update(kernels.gathered_matmul(kernels, Gathered(x), a.mT, ends, None), b, widths, scale)
    return add_update(kernels, x.new_zeros(len(x), b.shape[1]), update, ends)


def _gathered(x: Tensor, by_expert: ByExpert | None) -> Gathered:
    return Gathered(x) if by_expert is None else Gathered(x, by_expert.order, by_expert.places.shape[1])


def _combined(rows: Tensor, by_expert: ByExpert | None) -> Tensor:
    return rows if by_expert is None else by_expert.kernels.sum_rows(rows, by_expert.places, 1)


def _result_and_low(
    kernels: Kernels,
    x: Tensor,
    weight: Weight,
    a: Tensor | None,
    b: Tensor,
    widths: Sequence[int],
    scale: float,
    dropout: Dropout | None,
    ends: Tensor,
    spread: ByExpert | None,
    combine: ByExpert | None,
    is_used: bool,
) -> tuple[Tensor, Tensor | None]:
    rows = _gathered(x, spread)
    if a is not None and dropout:
        low: Tensor | None = dropped_low(kernels, rows.rows(kernels), a, dropout, ends)
    else:
        low = None if a is None else kernels.gathered_matmul(kernels, rows, a.mT, ends, None)
    if not is_used:
        return x.new_empty(rows.count if combine is None else len(combine.places), weight.shape[-2]), low
    update = None if low is None else Update(low, b, widths, scale)
    if skips_dequantising(rows.count, weight):
        y = kernels.quantised_matmul(rows.rows(kernels), weight, None, ends)
        y = y if update is None else add_update(kernels, y, update, ends)
    else:
        matrices = kernels.dequantise(weight, x.dtype) if isinstance(weight, Quantised) else weight
        y = kernels.gathered_matmul(kernels, rows, matrices.mT, ends, update)
    return _combined(y, combine), low


class _GroupedLinear(torch.autograd.Function):
    """Keeps no view of a weight, so that ZeRO-3 can free it, and no input when nothing here trains."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, a: Tensor | None, *others: Any) -> Tensor:
        ctx.kernels, ctx.arguments = kernels_for(x), unviewed(weight, a, *others)
        y, low = _result_and_low(ctx.kernels, x, *ctx.arguments)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] or a is not None else None, low)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low), kernels = ctx.saved_tensors, ctx.kernels
        weight, a, b, widths, scale, dropout, ends, spread, combine, _ = ctx.arguments
        grads, rows = _gathered(grad, combine), _gathered(x, spread)
        grad_x = grad_weight = grad_a = grad_b = update = None
        if ctx.needs_input_grad[1]:
            grad_weight = kernels.grouped_outer(grads.rows(kernels), rows.rows(kernels), ends)
        if a is not None:
            grad_low, grad_b = kernels.lora_gradients(kernels, grads, Update(low, b, widths, scale), ends)
            if dropout:
                grad_a = dropped_grad_a(kernels, grad_low, rows.rows(kernels), dropout, ends)
            else:
                grad_a = kernels.gathered_outer(kernels, grad_low, rows, ends)
                update = Update(grad_low, a.mT, a.shape[2:], 1.0)
        del rows
        if ctx.needs_input_grad[0]:
            matrices = kernels.dequantise(weight, grad.dtype) if isinstance(weight, Quantised) else weight
            grad_x = kernels.gathered_matmul(kernels, grads, matrices, ends, update)
            grad_x = _combined(
                dropped_grad_x(kernels, grad_low, a, dropout, ends, grad_x) if dropout else grad_x, spread
            )
        return grad_x, grad_weight, grad_a, grad_b, None, None, None, None, None, None, None
