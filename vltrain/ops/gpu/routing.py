"""Choosing each token's experts, sorting the choices, and moving rows. No size depends on a value, so no step waits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vltrain.ops.gpu import launching

_BLOCK = 1024


@triton.jit
def _choose_experts(
    logits, probabilities, weights, chosen, experts,
    TOP: tl.constexpr, RENORMALISE: tl.constexpr, EXPERTS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    row, columns, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS), tl.arange(0, RANKS)
    inside = columns < experts
    values = tl.where(inside, tl.load(logits + row * experts + columns, inside).to(tl.float32), -float("inf"))
    shares = tl.exp(values - tl.max(values))
    shares /= tl.sum(shares)
    tl.store(probabilities + row * experts + columns, shares, inside)
    left = tl.where(inside, tl.where(shares >= 0, shares, 0.0), -1.0)  # even a row of NaN gets different experts
    top, numbers = tl.zeros([RANKS], tl.float32), tl.zeros([RANKS], tl.int32)
    for rank in range(TOP):
        best = tl.argmax(left, 0)
        top = tl.where(ranks == rank, tl.sum(tl.where(columns == best, shares, 0.0)), top)
        numbers = tl.where(ranks == rank, best, numbers)
        left = tl.where(columns == best, -1.0, left)
    if RENORMALISE:
        top /= tl.sum(top)
    tl.store(weights + row * TOP + ranks, top, ranks < TOP)
    tl.store(chosen + row * TOP + ranks, numbers, ranks < TOP)


@triton.jit(do_not_specialize=["count"])
def _sort_by_expert(chosen, order, places, ends, count, BLOCK: tl.constexpr):
    """A counting sort, in which a program places one expert's choices."""
    expert, next_row = tl.program_id(0), tl.zeros([], tl.int32)
    for start in range(0, count, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        next_row += tl.sum((tl.load(chosen + choices, choices < count, expert) < expert).to(tl.int32))
    for start in range(0, count, BLOCK):
        choices = start + tl.arange(0, BLOCK)
        is_own = tl.load(chosen + choices, choices < count, -1) == expert
        rows = next_row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + choices, rows, is_own)
        tl.store(order + rows, choices, is_own)
        next_row += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, next_row)


@triton.jit
def _sum_rows(rows, indices, out, width, TERMS: tl.constexpr, DIVISOR: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        source = tl.load(indices + row * TERMS + term) // DIVISOR
        total += tl.load(rows + source * width + columns, columns < width).to(tl.float32)
    tl.store(out + row * width + columns, total, columns < width)


def choose_experts(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows, experts = logits.shape
    probabilities, weights = (logits.new_empty(rows, columns, dtype=torch.float32) for columns in (experts, top_k))
    chosen = logits.new_empty(rows, top_k, dtype=torch.int64)
    launching.launch(
        *(_choose_experts, (rows,), logits.contiguous(), probabilities, weights, chosen, experts),
        TOP=top_k,
        RENORMALISE=renormalise,
        EXPERTS=triton.next_power_of_2(experts),
        RANKS=triton.next_power_of_2(top_k),
        num_warps=1,
    )
    return probabilities, weights, chosen


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    results = (
        chosen.new_empty(chosen.numel()),
        chosen.new_empty(chosen.shape),
        chosen.new_empty(experts, dtype=torch.int32),
    )
    launching.launch(_sort_by_expert, (experts,), chosen.contiguous(), *results, chosen.numel(), BLOCK=_BLOCK)
    return results


def sum_rows(rows: Tensor, indices: Tensor, divisor: int) -> Tensor:
    out = rows.new_empty(len(indices), width := rows.shape[1])
    block = min(_BLOCK, triton.next_power_of_2(width))
    launching.launch(
        *(_sum_rows, (len(out), triton.cdiv(width, block)), rows.contiguous(), indices.contiguous(), out, width),
        TERMS=indices.shape[1],
        DIVISOR=divisor,
        BLOCK=block,
        num_warps=max(1, block // 256),
    )
    return out
