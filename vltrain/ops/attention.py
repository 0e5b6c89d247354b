"""Attention over packed sequences and over a paged cache. No mask ever spans more than one sequence."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Bounds(NamedTuple):
    """Where sequences that lie end to end begin, on the device."""

    offsets: Tensor  # [sequences + 1], int32
    longest: int

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "Bounds":
        offsets = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)
        return Bounds(offsets.to(device, non_blocking=True), max(lengths))


@cache
def flash_serves(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or head_size % 8 or head_size > 192:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, queries: Bounds, keys: Bounds, *, causal: bool, scale: float, window: int | None
) -> Tensor:
    """All sequences in one kernel. A sequence with fewer queries than keys has them at its end."""
    # What `varlen_attn` calls. That function changes its arguments between the torch versions that we support.
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v, queries.offsets, keys.offsets, queries.longest, keys.longest, 0.0, causal, False),
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )[0]


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    key_lengths: Sequence[int],
    *,
    causal: bool,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """Attention within each of the sequences that lie end to end in q [T, H, D] and k, v [L, KV, D].

    A sequence with fewer queries than keys has them at its end.
    """
    # Equal neighbours share a call.
    runs = [(*sizes, len(list(same))) for sizes, same in groupby(zip(lengths, key_lengths, strict=True))]
    q_sizes, k_sizes = ([run[side] * run[2] for run in runs] for side in (0, 1))
    outputs = []
    for (length, keys, count), *qkv in zip(runs, q.split(q_sizes), k.split(k_sizes), v.split(k_sizes), strict=True):
        mask = None
        if length < keys or (window is not None and window < keys):
            mask = causal_mask(torch.arange(keys - length, keys, device=q.device)[None], keys, window)
        batched = (tensor.unflatten(0, (count, -1)) for tensor in qkv)
        outputs.append(attention(*batched, mask=mask, causal=causal and mask is None, scale=scale).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def paged_attention(q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, mask: Tensor, scale: float) -> Tensor:
    """q [B, Q, H, D] against the rows `slots` [B, L] of the pools `keys` and `values` [slots, KV, D]."""
    k, v = (pool.index_select(0, slots.flatten()).unflatten(0, slots.shape) for pool in (keys, values))
    return attention(q, k, v, mask=mask, scale=scale)


def causal_mask(query_indices: Tensor, length: int, window: int | None) -> Tensor:
    """[B, 1, Q, length]: which keys the queries at `query_indices` [B, Q] of their sequences may see."""
    queries, keys = query_indices[:, None, :, None], torch.arange(length, device=query_indices.device)
    return keys <= queries if window is None else (keys <= queries) & (keys > queries - window)


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """q [B, Q, H, D] against k, v [B, L, KV, D]."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped).transpose(
        1, 2
    )
