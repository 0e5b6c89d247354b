"""Writing to the KV pool, and attention of one token per sequence straight from it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vltrain.ops.gpu import launching
from vltrain.ops.gpu.launching import cdiv, next_power_of_2
from vltrain.ops.layouts import Pages, in_rows

# A small batch would leave most of a card idle, so each sequence's keys are split among programs.
_PROGRAMS, _MOST_SPLITS = 256, 32


@triton.jit
def _write_kv(keys, values, k, v, slots, k_row, k_head, v_row, v_head, heads, size, BLOCK: tl.constexpr):
    row, cells = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    head, channel, wanted = (cells // size).to(tl.int64), cells % size, (cells < heads * size) & (slot >= 0)
    tl.store(keys + slot * heads * size + cells, tl.load(k + row * k_row + head * k_head + channel, wanted), wanted)
    tl.store(values + slot * heads * size + cells, tl.load(v + row * v_row + head * v_head + channel, wanted), wanted)


@triton.jit(do_not_specialize=["table_row"])
def _decode_attention(
    q, keys, values, table, lengths, parts, logsumexp, q_row, q_head, table_row, window, scale,
    PAGE: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A program takes one KV head's queries over one split of the keys. parts: [B, H, splits, D]."""
    sequence, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    length = tl.load(lengths + sequence).to(tl.int32)
    first = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    share = tl.cdiv(tl.cdiv(length - first, splits), TOKENS) * TOKENS
    first += split * share
    stop = tl.minimum(first + share, length)

    members, channels = tl.arange(0, HEADS), tl.arange(0, CHANNELS)[None, :]
    heads, is_own = kv_head * GROUP + members, (members[:, None] < GROUP) & (channels < SIZE)
    queries = tl.load(q + sequence * q_row + heads[:, None].to(tl.int64) * q_head + channels, is_own, 0.0)
    highest, total = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    sums = tl.zeros([HEADS, CHANNELS], tl.float32)
    for start in range(first, stop, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        slots = (
            tl.load(table + sequence * table_row + tokens // PAGE, tokens < stop, 0).to(tl.int64) * PAGE + tokens % PAGE
        )
        # An unwritten slot may hold NaN, which a weight of 0 would not hide.
        cells, is_held = (
            (slots[:, None] * kv_heads + kv_head) * SIZE + channels,
            (tokens[:, None] < stop) & (channels < SIZE),
        )
        scores = tl.dot(queries, tl.trans(tl.load(keys + cells, is_held, 0.0)), input_precision="ieee") * scale
        scores = tl.where(tokens[None, :] < stop, scores, -float("inf"))
        high = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - high[:, None]), tl.exp(highest - high)
        v = tl.load(values + cells, is_held, 0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        highest, total = high, total * shrink + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)  # it is less only in a split without keys
    own = (sequence * kv_heads * GROUP + heads) * splits + split
    tl.store(parts + own[:, None] * SIZE + channels, sums / total[:, None], is_own)
    if logsumexp is not None:
        tl.store(logsumexp + own, highest + tl.log(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _join_splits(parts, logsumexp, out, splits, SIZE: tl.constexpr, SPLITS: tl.constexpr, CHANNELS: tl.constexpr):
    head, every, channels = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, CHANNELS)
    logs = tl.load(logsumexp + head * splits + every, every < splits, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    inside = (every[:, None] < splits) & (channels[None, :] < SIZE)
    own = tl.load(parts + (head * splits + every[:, None]) * SIZE + channels[None, :], inside, 0.0)
    tl.store(out + head * SIZE + channels, tl.sum(own * weights[:, None], 0) / tl.sum(weights), channels < SIZE)


def write_kv(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    (rows, heads, size), k, v, block = k.shape, in_rows(k), in_rows(v), 512
    arguments = (keys, values, k, v, slots, *k.stride()[:2], *v.stride()[:2], heads, size)
    launching.launch(_write_kv, (rows, cdiv(heads * size, block)), *arguments, BLOCK=block)


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int | None) -> Tensor:
    """The number of splits follows from shapes alone, so that a CUDA graph serves sequences of any length."""
    (rows, heads, size), kv_heads, q = q.shape, keys.shape[1], in_rows(q)
    splits = min(_MOST_SPLITS, cdiv(_PROGRAMS, rows * kv_heads))
    out, channels = q.new_empty(q.shape), max(16, next_power_of_2(size))  # a dot product's sides are at least 16
    parts = out if splits == 1 else q.new_empty(rows, heads, splits, size, dtype=torch.float32)
    totals = None if splits == 1 else q.new_empty(rows, heads, splits, dtype=torch.float32)
    launching.launch(
        *(_decode_attention, (rows, kv_heads, splits), q, keys, values, pages.table, pages.lengths, parts, totals),
        *(*q.stride()[:2], pages.table.stride(0), window or 0, float(scale)),
        PAGE=pages.size,
        GROUP=heads // kv_heads,
        SIZE=size,
        HEADS=max(16, next_power_of_2(heads // kv_heads)),
        CHANNELS=channels,
        TOKENS=16 if q.dtype == torch.float32 else 64,
        num_warps=8 if q.dtype == torch.float32 else 4,
    )
    if splits > 1:
        launching.launch(
            _join_splits, (rows * heads,), parts, totals, out, splits, SIZE=size, SPLITS=_MOST_SPLITS, CHANNELS=channels
        )
    return out
