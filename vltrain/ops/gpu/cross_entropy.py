"""The two passes that cross-entropy makes over a chunk of logits. Neither makes a float32 copy of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vltrain.ops.gpu import launching
from vltrain.ops.gpu.launching import cdiv

_BLOCK = 4096


@triton.jit
def _logsumexp(logits, out, stride, held, scale, BLOCK: tl.constexpr):
    logits += tl.program_id(0).to(tl.int64) * stride
    highest, total = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, held, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.where(
            columns < held, tl.load(logits + columns, columns < held).to(tl.float32) * scale, -float("inf")
        )
        high = tl.maximum(highest, tl.max(values))
        total = total * tl.exp(highest - high) + tl.sum(tl.exp(values - high))
        highest = high
    tl.store(out + tl.program_id(0), highest + tl.log(total))


@triton.jit
def _softmax_gradient(logits, totals, targets, row_weights, stride, width, held, scale, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits += row * stride + columns
    shares = tl.exp(tl.load(logits, columns < held).to(tl.float32) * scale - tl.load(totals + row))
    shares = tl.where(columns < held, shares, 0.0) - (columns == tl.load(targets + row)).to(tl.float32)
    if row_weights is not None:
        shares *= tl.load(row_weights + row)
    tl.store(logits, shares, columns < width)


def logsumexp(logits: Tensor, held: int, scale: float) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.float32)
    launching.launch(
        _logsumexp, (len(logits),), logits, out, logits.stride(0), held, float(scale), BLOCK=_BLOCK, num_warps=8
    )
    return out


def softmax_gradient(
    logits: Tensor, held: int, scale: float, totals: Tensor, targets: Tensor, row_weights: Tensor | None
) -> None:
    rows, width = logits.shape
    inputs = (logits, totals, targets.contiguous(), None if row_weights is None else row_weights.contiguous())
    sizes = (logits.stride(0), width, held, float(scale))
    launching.launch(_softmax_gradient, (rows, cdiv(width, _BLOCK)), *inputs, *sizes, BLOCK=_BLOCK, num_warps=8)
