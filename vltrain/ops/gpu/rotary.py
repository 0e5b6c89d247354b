"""The rotary embedding of queries and keys together. Its tables already hold each frequency's axis of M-RoPE."""

import triton
import triton.language as tl
from torch import Tensor

from vltrain.ops.gpu import launching
from vltrain.ops.layouts import in_rows

_HEADS = 8  # for a program


@triton.jit
def _turn(x, x_head, out, first, heads, cos, sin, half, HEADS: tl.constexpr, HALF: tl.constexpr):
    own, pairs = first + tl.arange(0, HEADS)[:, None], tl.arange(0, HALF)[None, :]
    inside = (own < heads) & (pairs < half)
    x += own * x_head + pairs
    out += own * 2 * half + pairs
    low, high = tl.load(x, inside).to(tl.float32), tl.load(x + half, inside).to(tl.float32)
    tl.store(out, low * cos - high * sin, inside)
    tl.store(out + half, high * cos + low * sin, inside)


@triton.jit
def _rotate(
    q, k, cos, sin, turned_q, turned_k, q_row, q_head, k_row, k_head, heads, kv_heads, half, direction,
    HEADS: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    row, first, pairs = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS, tl.arange(0, HALF)[None, :]
    c = tl.load(cos + row * half + pairs, pairs < half)
    s = tl.load(sin + row * half + pairs, pairs < half) * direction
    _turn(q + row * q_row, q_head, turned_q + row * heads * 2 * half, first, heads, c, s, half, HEADS, HALF)
    _turn(k + row * k_row, k_head, turned_k + row * kv_heads * 2 * half, first, kv_heads, c, s, half, HEADS, HALF)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    q, k, half = in_rows(q), in_rows(k), cos.shape[1]
    turned = q.new_empty(q.shape), k.new_empty(k.shape)
    launching.launch(
        *(
            _rotate,
            (len(q), triton.cdiv(max(q.shape[1], k.shape[1]), _HEADS)),
            q,
            k,
            cos.contiguous(),
            sin.contiguous(),
        ),
        *(*turned, *q.stride()[:2], *k.stride()[:2], q.shape[1], k.shape[1], half, float(direction)),
        HEADS=_HEADS,
        HALF=triton.next_power_of_2(half),
        num_warps=2,
    )
    return turned
