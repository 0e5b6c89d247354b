"""Weights in the form of `ops.quantised`, dequantised a tile at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vltrain.ops.gpu import launching
from vltrain.ops.gpu.launching import cdiv, next_power_of_2
from vltrain.ops.gpu.tiles import place_of
from vltrain.ops.quantised import RUN, Quantised

_ROWS = 16


@triton.jit
def dequantised(
    qweight, scales, zeros, table, maps, row_maps, lines, has_line, first_run, runs, groups, runs_per_group,
    KIND: tl.constexpr, LINES: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """[LINES, RUNS · 32] in float32, for rows of the flattened stack. KIND is a number of `Kind`."""
    line, run = lines[:, None, None], first_run + tl.arange(0, RUNS)[None, :, None]
    lane, is_there = tl.arange(0, 32)[None, None, :], has_line[:, None, None] & (run < runs)
    if KIND < 2:
        quant = tl.load(qweight + (line * runs + run) * 16 + lane % 16, is_there, 0).to(tl.int32) >> lane // 16 * 4 & 15
    else:
        quant = tl.load(qweight + (line * runs + run) * 32 + lane, is_there, 0).to(tl.int32)
    if KIND == 0:
        values = (quant - 8).to(tl.float32)
    elif KIND == 1:
        values = tl.load(table + quant)
    elif KIND == 2:
        values = ((quant ^ 128) - 128).to(tl.float32)
    else:  # as a float16, whose exponent's bias is larger by 8; cards before sm_89 can't convert a float8
        values = ((quant & 127) << 7 | (quant & 128) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(
            tl.float32
        ) * 256
    if maps is None:
        place = line * groups + run // runs_per_group
    else:
        own = tl.load(row_maps + line, has_line[:, None, None], 0).to(tl.int64)
        place = line * groups + tl.load(maps + (own * runs + run) * 32 + lane, is_there, 0)
    if zeros is not None:
        values -= tl.load(zeros + place, is_there, 0).to(tl.float32)
    return tl.reshape(values * tl.load(scales + place, is_there, 0.0).to(tl.float32), [LINES, RUNS * 32])


@triton.jit
def _dequantise(
    qweight, scales, zeros, table, maps, row_maps, runs, groups, runs_per_group, depth, out, height,
    KIND: tl.constexpr, LINES: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    lines, first_run = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES), tl.program_id(1) * RUNS
    values = dequantised(
        qweight, scales, zeros, table, maps, row_maps, lines, lines < height, first_run, runs, groups, runs_per_group,
        KIND, LINES, RUNS,
    )  # fmt: skip
    steps = first_run * 32 + tl.arange(0, RUNS * 32)
    tl.store(
        out + lines[:, None] * depth + steps[None, :], values, (lines[:, None] < height) & (steps[None, :] < depth)
    )


@triton.jit(do_not_specialize=["stop"])
def _quantised_matmul(
    qweight, scales, zeros, table, maps, row_maps, runs, groups, runs_per_group, depth, x, bias, ends, out, stop,
    experts, width, KIND: tl.constexpr, LINES: tl.constexpr, RUNS: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * LINES + tl.arange(0, LINES)
    if ends is None:
        expert, first = tl.program_id(2), tl.program_id(1) * ROWS
    else:
        expert, first = place_of(tl.program_id(1), ends, experts, EXPERTS, ROWS)
        stop = tl.load(ends + expert, expert < experts, 0)
    if expert < experts:
        rows, lines = first.to(tl.int64) + tl.arange(0, ROWS), expert.to(tl.int64) * width + columns
        sums = tl.zeros([ROWS, LINES], tl.float32)
        for first_run in range(0, runs, RUNS):
            steps = first_run * 32 + tl.arange(0, RUNS * 32)
            left = tl.load(
                x + rows[:, None] * depth + steps[None, :], (rows[:, None] < stop) & (steps[None, :] < depth), 0.0
            )
            right = dequantised(
                qweight, scales, zeros, table, maps, row_maps, lines, columns < width, first_run, runs, groups,
                runs_per_group, KIND, LINES, RUNS,
            )  # fmt: skip
            sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
        if bias is not None:
            sums += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
        tl.store(
            out + rows[:, None] * width + columns[None, :], sums, (rows[:, None] < stop) & (columns[None, :] < width)
        )


def _fields(weight: Quantised) -> tuple[Any, ...]:
    arrays = weight.qweight, weight.scales, weight.zeros, weight.table, weight.maps, weight.row_maps
    return *arrays, cdiv(weight.columns, RUN), weight.scales.shape[2], weight.group // RUN, weight.columns


def dequantise(weight: Quantised, dtype: torch.dtype) -> Tensor:
    out, height = weight.qweight.new_empty(weight.shape, dtype=dtype), weight.shape[0] * weight.shape[1]
    grid = (cdiv(height, 16), cdiv(weight.columns, 4 * RUN))
    launching.launch(_dequantise, grid, *_fields(weight), out, height, KIND=int(weight.kind), LINES=16, RUNS=4)
    return out


def quantised_matmul(x: Tensor, weight: Quantised, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    experts, width, depth = weight.shape
    # Without tensor cores, or where values are fetched singly, a deep tile would spill registers.
    is_shallow = x.dtype == torch.float32 or weight.maps is not None or depth % 16
    tiles = cdiv(len(x), _ROWS) if ends is None else len(x) // _ROWS + min(experts, len(x))
    launching.launch(
        *(_quantised_matmul, (cdiv(width, 32), tiles), *_fields(weight)),
        *(x.contiguous(), bias, ends, out := x.new_empty(len(x), width), len(x), experts, width),
        KIND=int(weight.kind),
        LINES=32,
        RUNS=1 if is_shallow else 4,
        EXPERTS=next_power_of_2(experts),
        ROWS=_ROWS,
    )
    return out
