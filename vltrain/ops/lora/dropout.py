"""LoRA's dropout. A mask is a hash of each row's key and each feature's place, so it is never stored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vltrain.ops.composed import Gathered
from vltrain.ops.kernels import Kernels


class Dropout(NamedTuple):
    rate: float
    keys: Tensor  # [R], int32
    seeds: Sequence[int]  # one for each projection, which so has a mask of its own
    first: int  # the place of this rank's first input among all of the layer's

    def of(self, kernels: Kernels, x: Tensor, projection: int, into: Tensor | None = None) -> Tensor:
        return kernels.dropout(x, self.keys, self.seeds[projection], self.first, self.rate, into)

    def factors(self, a: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each projection's number, and its rows of A."""
        return enumerate(each.contiguous() for each in a.chunk(len(self.seeds), -2))


def dropped_low(kernels: Kernels, x: Tensor, a: Tensor, dropout: Dropout, ends: Tensor | None = None) -> Tensor:
    """`dropout(x)·Aᵀ`. With `ends`, each group of rows has its own expert's A."""
    lows = [_product(kernels, dropout.of(kernels, x, index), own.mT, ends) for index, own in dropout.factors(a)]
    return torch.cat(lows, 1) if lows[1:] else lows[0]


def dropped_grad_a(
    kernels: Kernels, grad_low: Tensor, x: Tensor, dropout: Dropout, ends: Tensor | None = None
) -> Tensor:
    def outer(index: int, grad: Tensor) -> Tensor:
        rows = dropout.of(kernels, x, index)
        if ends is None:
            return kernels.matmul(grad.T, rows)
        return kernels.gathered_outer(kernels, grad.contiguous(), Gathered(rows), ends)

    grads = [outer(index, grad) for index, grad in enumerate(grad_low.chunk(len(dropout.seeds), 1))]
    return torch.cat(grads, -2) if grads[1:] else grads[0]


def dropped_grad_x(
    kernels: Kernels,
    grad_low: Tensor,
    a: Tensor,
    dropout: Dropout,
    ends: Tensor | None = None,
    into: Tensor | None = None,
) -> Tensor:
    for (index, own), grad in zip(dropout.factors(a), grad_low.chunk(len(dropout.seeds), 1), strict=True):
        into = dropout.of(kernels, _product(kernels, grad, own, ends), index, into)
    assert into is not None
    return into


def _product(kernels: Kernels, x: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return kernels.matmul(x, matrices)
    return kernels.gathered_matmul(kernels, Gathered(x.contiguous()), matrices, ends, None)
