"""The references of the fused kernels, composed of simpler ones. Each is handed the kernels to take those from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Update(NamedTuple):
    """LoRA's `scale·low·bᵀ`. Each run of `widths` output columns, of which there are up to three, has its own `low`."""

    low: Tensor  # [R, len(widths) · rank]
    b: Tensor  # [experts?, out, rank]
    widths: Sequence[int]
    scale: float


class Gathered:
    """Row i is `x[order[i] // top_k]`, or without an order `x[i]`. A fused kernel reads it there."""

    def __init__(self, x: Tensor, order: Tensor | None = None, top_k: int = 1) -> None:
        self.x, self.order, self.top_k = x, order, top_k

    @property
    def count(self) -> int:
        return (self.x if self.order is None else self.order).shape[0]

    def rows(self, kernels: Any) -> Tensor:
        """As a tensor of their own, which is made once."""
        if self.order is not None:
            self.x, self.order, self.top_k = kernels.sum_rows(self.x, self.order[:, None], self.top_k), None, 1
        return self.x


def _parts(y: Tensor, low: Tensor, update: Update) -> list[tuple[Tensor, ...]]:
    widths = update.widths
    return list(zip(y.split(widths, 1), low.chunk(len(widths), 1), update.b.split(widths, -2), strict=True))


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if parts[1:] else parts[0]


def add_update(kernels: Any, y: Tensor, update: Update, ends: Tensor | None = None) -> Tensor:
    """In place. With `ends`, each group of rows has its own expert's b."""
    for y_part, low, b in _parts(y, update.low if update.scale == 1 else update.low * update.scale, update):
        if ends is None:
            kernels.matmul(low, b.T, into=y_part)
        else:
            y_part.add_(kernels.grouped_matmul(low, b.mT, ends))
    return y


def lora_matmul(kernels: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, update: Update) -> Tensor:
    """`x·matrix + bias + update`. In 16 bits the update comes first, since a rounded product swallows a small one."""
    if x.dtype == torch.float32:
        return add_update(kernels, kernels.matmul(x, matrix, bias), update)
    return kernels.matmul(x, matrix, into=add_update(kernels, bias_rows(x, matrix, bias), update))


def bias_rows(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """A result for `x·matrix` to be added to."""
    return x.new_zeros(x.shape[0], matrix.shape[1]) if bias is None else bias.repeat(x.shape[0], 1)


def lora_gradients(kernels: Any, grad: Gathered, update: Update, ends: Tensor | None) -> tuple[Tensor, Tensor]:
    """Of the update's `low` and `b`."""
    parts = _parts(grad.rows(kernels), update.low, update)
    if ends is None:
        pairs = [(kernels.matmul(own, b), kernels.matmul(own.T, low)) for own, low, b in parts]
    else:
        pairs = [(kernels.grouped_matmul(own, b, ends), kernels.grouped_outer(own, low, ends)) for own, low, b in parts]
    of_low, of_b = zip(*pairs, strict=True)
    return _joined(of_low, 1).mul_(update.scale), _joined(of_b, -2).mul_(update.scale)


def gathered_matmul(kernels: Any, x: Gathered, matrices: Tensor, ends: Tensor, update: Update | None) -> Tensor:
    """`grouped_matmul`, plus the update."""
    y = kernels.grouped_matmul(x.rows(kernels), matrices, ends)
    return y if update is None else add_update(kernels, y, update, ends)


def gathered_outer(kernels: Any, left: Tensor, right: Gathered, ends: Tensor) -> Tensor:
    """`grouped_outer`, for a `left` that is as narrow as LoRA's."""
    return kernels.grouped_outer(left, right.rows(kernels), ends)


def route(kernels: Any, logits: Tensor, top_k: int, renormalise: bool, groups: int) -> tuple[Tensor, ...]:
    """`choose_experts`, then `sort_by_expert` into so many groups. The weights come as a column in that order."""
    probabilities, weights, chosen = kernels.choose_experts(logits, top_k, renormalise)
    order, places, ends = kernels.sort_by_expert(chosen, groups)
    return probabilities, kernels.sum_rows(weights.view(-1, 1), order[:, None], 1), chosen, order, places, ends


def route_backward(
    grad: Tensor | None,
    grad_weights: Tensor,
    probabilities: Tensor,
    chosen: Tensor,
    places: Tensor,
    renormalise: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The logits' gradient, from those of the probabilities and of the sorted weights."""
    own = grad_weights.flatten().index_select(0, places.flatten()).view_as(places)
    if renormalise:
        top = probabilities.gather(1, chosen)
        total = top.sum(1, keepdim=True)
        own = (own - (own * top).sum(1, keepdim=True) / total) / total
    grad = (torch.zeros_like(probabilities) if grad is None else grad).scatter_add(1, chosen, own)
    return (probabilities * (grad - (grad * probabilities).sum(1, keepdim=True))).to(dtype)


def norm_rotate(
    kernels: Any, q: Tensor, k: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """`rotate` after an RMSNorm of each head. weight [2·D] has the queries' gains, and then the keys'."""
    pairs = zip((q, k), weight.chunk(2), strict=True)
    q, k = (kernels.add_norm(x.flatten(0, 1), None, 1.0, gains, eps)[1].view_as(x) for x, gains in pairs)
    return kernels.rotate(q, k, cos, sin, 1.0)


def qkv_backward(
    kernels: Any,
    grads: Sequence[Tensor],
    qkv: Tensor | None,
    weight: Tensor | None,
    eps: float,
    cos: Tensor,
    sin: Tensor,
    trains: bool,
) -> tuple[Tensor, Tensor | None]:
    """From the gradients of the turned q and k and of v, that of qkv [T, H + 2·KV, D], and if it `trains` the norms'.

    Without a weight there was no norm, and qkv is not needed.
    """
    turned = kernels.rotate(*grads[:2], cos, sin, -1.0)
    if qkv is None or weight is None:
        return torch.cat([*turned, grads[2]], 1), None
    parts, of_gains = [], []
    for grad, x, gains in zip(turned, qkv.split([each.shape[1] for each in grads], 1), weight.chunk(2), strict=False):
        grad_x, grad_gains = kernels.norm_backward(grad.flatten(0, 1), None, x.flatten(0, 1), gains, eps, trains)
        parts.append(grad_x.view_as(x))
        of_gains.append(grad_gains)
    return torch.cat([*parts, grads[2]], 1), torch.cat(of_gains) if trains else None
