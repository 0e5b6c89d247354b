"""One matmul for each expert, over rows sorted by expert. The groups' sizes stay on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vltrain.ops.gpu import launching

_FEW_ROWS = 16  # to an expert, on average: reading the weights is then all that counts


@triton.jit
def place_of(tile, ends, experts, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """The expert and the first row of a tile. Past the last tile, the expert is `experts` or more."""
    every = tl.arange(0, EXPERTS)
    stops = tl.load(ends + every, every < experts, 0)
    starts = tl.load(ends + every - 1, (every > 0) & (every < experts), 0)
    tiles = tl.cdiv(stops - starts, ROWS)
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= tile).to(tl.int32))
    return expert, tl.sum(tl.where(every == expert, starts + (tile - tiles_so_far + tiles) * ROWS, 0))


@triton.jit
def _grouped_matmul(
    x, matrices, ends, out, experts, depth, width, matrix_stride, depth_stride, width_stride,
    EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share their rows, and soon after their expert, which the cache then still holds.
    across = tl.cdiv(width, COLUMNS)
    tile, columns = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    expert, first = place_of(tile, ends, experts, EXPERTS, ROWS)
    if expert < experts:
        rows, steps = first.to(tl.int64) + tl.arange(0, ROWS), tl.arange(0, DEPTH)
        has_row, has_column = rows[:, None] < tl.load(ends + expert), columns[None, :] < width
        a = x + rows[:, None] * depth + steps[None, :]
        b = (
            matrices
            + expert.to(tl.int64) * matrix_stride
            + steps[:, None] * depth_stride
            + columns[None, :] * width_stride
        )
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for done in range(0, depth, DEPTH):
            left = tl.load(a, has_row & (steps[None, :] < depth - done), 0.0)
            right = tl.load(b, has_column & (steps[:, None] < depth - done), 0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
            a += DEPTH
            b += DEPTH * depth_stride
        tl.store(out + rows[:, None] * width + columns[None, :], sums, has_row & has_column)


@triton.jit
def _grouped_outer(left, right, ends, out, height, width, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    expert = tl.program_id(2)
    down, across = tl.program_id(1) * SIDE + tl.arange(0, SIDE), tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    stop = tl.load(ends + expert)
    sums = tl.zeros([SIDE, SIDE], tl.float32)
    for first in range(tl.load(ends + expert - 1, expert > 0, 0), stop, DEPTH):
        rows = (first + tl.arange(0, DEPTH)).to(tl.int64)
        a = tl.load(
            left + rows[None, :] * height + down[:, None], (rows[None, :] < stop) & (down[:, None] < height), 0.0
        )
        b = tl.load(
            right + rows[:, None] * width + across[None, :], (rows[:, None] < stop) & (across[None, :] < width), 0.0
        )
        sums = tl.dot(a, b, sums, input_precision="ieee")
    out += (expert.to(tl.int64) * height + down[:, None]) * width + across[None, :]
    tl.store(out, sums, (down[:, None] < height) & (across[None, :] < width))


def _has_large_tiles(dtype: torch.dtype, *sizes: int) -> bool:
    """Without tensor cores, or with rows too ragged to load as vectors, they would spill registers."""
    return dtype != torch.float32 and not any(size % 16 for size in sizes)


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    experts, depth, width = matrices.shape
    if not _has_large_tiles(x.dtype, depth, width):
        tile = {"ROWS": 32, "COLUMNS": 32, "DEPTH": 16}
    elif len(x) <= _FEW_ROWS * experts:
        tile = {"ROWS": 16, "COLUMNS": 32, "DEPTH": 128}
    else:
        tile = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 32, "num_warps": 8}
    out, most_tiles = x.new_empty(len(x), width), len(x) // tile["ROWS"] + min(experts, len(x))
    launching.launch(
        *(_grouped_matmul, (most_tiles * triton.cdiv(width, tile["COLUMNS"]),), x.contiguous(), matrices, ends, out),
        *(experts, depth, width, *matrices.stride()),
        EXPERTS=triton.next_power_of_2(experts),
        **tile,
    )
    return out


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    height, width = left.shape[1], right.shape[1]
    is_large = _has_large_tiles(left.dtype, height, width)
    tile = {"SIDE": 128, "DEPTH": 32, "num_warps": 8} if is_large else {"SIDE": 32, "DEPTH": 16}
    out = left.new_empty(len(ends), height, width)
    grid = (triton.cdiv(width, tile["SIDE"]), triton.cdiv(height, tile["SIDE"]), len(ends))
    launching.launch(_grouped_outer, grid, left.contiguous(), right.contiguous(), ends, out, height, width, **tile)
    return out
