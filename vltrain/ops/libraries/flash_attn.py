"""Attention from the flash-attn package. Its paged form needs pages of 256 tokens, so decoding doesn't use it."""

from flash_attn import flash_attn_varlen_func
from torch import Tensor

from vltrain.ops import reference
from vltrain.ops.layouts import CuSeqlens
from vltrain.ops.libraries.builtin import LARGEST_HEAD


def attention(
    q: Tensor, k: Tensor, v: Tensor, queries: CuSeqlens, keys: CuSeqlens, causal: bool, scale: float, window: int | None
) -> Tensor:
    """Since version 2.1 its causal mask ends at the last key, as ours does. It pads a head's size by itself."""
    if q.shape[2] > LARGEST_HEAD:
        return reference.attention(q, k, v, queries, keys, causal, scale, window)
    return flash_attn_varlen_func(
        *(q, k, v),
        cu_seqlens_q=queries.offsets,
        cu_seqlens_k=keys.offsets,
        max_seqlen_q=queries.longest,
        max_seqlen_k=keys.longest,
        softmax_scale=scale,
        causal=causal,
        window_size=(-1, -1) if window is None else (window - 1, 0),
    )
