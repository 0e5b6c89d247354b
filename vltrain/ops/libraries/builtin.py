"""torch's own fused operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.ops import reference
from vltrain.ops.kernels import choose_kernels
from vltrain.ops.layouts import CuSeqlens, in_rows, packed

LARGEST_HEAD = 192  # above it, flash attention has no backward pass on some cards


def attention(
    q: Tensor, k: Tensor, v: Tensor, queries: CuSeqlens, keys: CuSeqlens, causal: bool, scale: float, window: int | None
) -> Tensor:
    if (size := q.shape[2]) > LARGEST_HEAD:
        return reference.attention(q, k, v, queries, keys, causal, scale, window)
    q, k, v = (F.pad(each, (0, -size % 8)) if size % 8 else in_rows(each) for each in (q, k, v))
    # What `varlen_attn` calls. That function changes its arguments between the torch versions that we support.
    attended = torch.ops.aten._flash_attention_forward(
        *(q, k, v, queries.offsets, keys.offsets, queries.longest, keys.longest, 0.0, causal, False),
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )[0]
    return attended[:, :, :size] if size % 8 else attended


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    # It must start on a boundary too, which a weight in ZeRO's flat buffer may not.
    if reference.fits_grouped_mm(x.dtype, *matrices.shape[1:], int(matrices.storage_offset())):
        return F.grouped_mm(packed(x), matrices, offs=ends)
    return choose_kernels(x.device, x.dtype, "reference,grouped_matmul=triton").grouped_matmul(x, matrices, ends)


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if reference.fits_grouped_mm(left.dtype, left.shape[1], right.shape[1]):
        return F.grouped_mm(packed(left).T, packed(right), offs=ends)
    return choose_kernels(left.device, left.dtype, "reference,grouped_matmul=triton").grouped_outer(left, right, ends)
