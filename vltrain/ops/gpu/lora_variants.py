"""The passes that LoRA's dropout and DoRA add. Each reads its tensors once."""

import triton
import triton.language as tl
from torch import Tensor

from vltrain.ops.gpu import launching
from vltrain.ops.gpu.launching import cdiv
from vltrain.ops.reference import HASH_FACTORS, dropout_threshold

_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, HASH_FACTORS)
_ROWS, _COLUMNS = 16, 256
_SHARE = 256  # the rows that one program sums


@triton.jit
def scrambled(numbers):
    numbers *= _FIRST_FACTOR
    numbers = (numbers ^ ((numbers >> 15) & 0x1FFFF)) * _SECOND_FACTOR
    return numbers ^ ((numbers >> 16) & 0xFFFF)


@triton.jit(do_not_specialize=["count", "seed", "first", "threshold"])
def _dropout(
    x, keys, out, count, width, seed, first, threshold, scale,
    ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cells, has_cell = rows[:, None] * width + columns, (rows[:, None] < count) & (columns < width)
    own = tl.load(keys + rows, rows < count, 0)[:, None] ^ scrambled(scrambled(first + columns) + seed)
    y = tl.where(scrambled(own) < threshold, 0.0, tl.load(x + cells, has_cell).to(tl.float32) * scale)
    if ADDS:
        y += tl.load(out + cells, has_cell).to(tl.float32)
    tl.store(out + cells, y, has_cell)


@triton.jit(do_not_specialize=["count"])
def _scale_columns(y, gains, bias, out, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cells, has_cell = rows[:, None] * width + columns, (rows[:, None] < count) & (columns < width)
    gain = tl.load(gains + columns, columns < width)
    scaled = tl.load(y + cells, has_cell).to(tl.float32) * gain
    if bias is not None:
        scaled += tl.load(bias + columns, columns < width).to(tl.float32) * (1 - gain)
    tl.store(out + cells, scaled, has_cell)


@triton.jit(do_not_specialize=["count"])
def _scale_columns_backward(
    grad, y, gains, bias, grad_y, gain_sums, count, width,
    SHARE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """gain_sums: [shares, width]."""
    share, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gain, sums = tl.load(gains + columns, columns < width, 0.0), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(share * SHARE, tl.minimum(share * SHARE + SHARE, count), ROWS):
        rows = first + tl.arange(0, ROWS).to(tl.int64)
        cells, has_cell = rows[:, None] * width + columns, (rows[:, None] < count) & (columns < width)
        own = tl.load(grad + cells, has_cell, 0.0).to(tl.float32)
        unscaled = tl.load(y + cells, has_cell, 0.0).to(tl.float32)
        if bias is not None:
            unscaled -= tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
        sums += own * unscaled
        tl.store(grad_y + cells, own * gain, has_cell)
    tl.store(gain_sums + share * width + columns, tl.sum(sums, 0), columns < width)


def dropout(x: Tensor, keys: Tensor, seed: int, first: int, rate: float, into: Tensor | None) -> Tensor:
    (count, width), out = x.shape, x.new_empty(x.shape) if into is None else into
    launching.launch(
        *(_dropout, (cdiv(count, _ROWS), cdiv(width, _COLUMNS)), x.contiguous(), keys.contiguous(), out, count, width),
        *(seed, first, dropout_threshold(rate), 1 / (1 - rate)),
        ADDS=into is not None,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
    )
    return out


def scale_columns(y: Tensor, gains: Tensor, bias: Tensor | None) -> Tensor:
    (count, width), out = y.shape, y.new_empty(y.shape)
    grid = (cdiv(count, _ROWS), cdiv(width, _COLUMNS))
    launching.launch(_scale_columns, grid, y.contiguous(), gains, bias, out, count, width, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return out


def scale_columns_backward(grad: Tensor, y: Tensor, gains: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    count, width = y.shape
    grad_y, sums = y.new_empty(y.shape), gains.new_empty(cdiv(count, _SHARE), width)
    launching.launch(
        *(_scale_columns_backward, (len(sums), cdiv(width, _COLUMNS)), grad.contiguous(), y.contiguous()),
        *(gains, bias, grad_y, sums, count, width),
        SHARE=_SHARE,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        num_warps=8,
    )
    return grad_y, sums.sum(0)
