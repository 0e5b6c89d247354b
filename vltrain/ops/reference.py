"""Every kernel in plain torch. This defines what the tuned back ends compute, and it runs on any device.

Only `attention` records a gradient itself. The other modules of `ops` pair these functions for autograd.
The fused kernels are defined in `ops.composed`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.ops.composed import (  # noqa: F401
    gathered_matmul,
    gathered_outer,
    lora_gradients,
    lora_matmul,
    norm_rotate,
    qkv_backward,
    route,
    route_backward,
)
from vltrain.ops.layouts import CuSeqlens, Pages, packed
from vltrain.ops.quantised import Quantised, decode, unpack

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_TANH_SLOPE = math.sqrt(8 / math.pi)  # (1 + tanh u) / 2 is sigmoid 2u
AS_SIGMOID = {
    "silu": (1.0, 0.0),
    "quick_gelu": (1.702, 0.0),
    "gelu_pytorch_tanh": (_TANH_SLOPE, _TANH_SLOPE * 0.044715),
}
"""a and b of those that are `x·sigmoid(a·x + b·x³)`, and so share a kernel."""

HASH_FACTORS = 0x7FEB352D, 0x846CA68B - 2**32  # Wellons' lowbias32, as int32

_LOGIT_ROWS = 32  # widened to float32 at a time
_WIDENED_ROWS = 256


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
    """`a·b + bias`, or else `into += a·b`, where `into` may be float32."""
    if into is None:
        return a @ b if bias is None else torch.addmm(bias, a, b)
    return into.addmm_(a, b) if into.dtype == a.dtype else into.add_(a @ b)


def fits_grouped_mm(dtype: torch.dtype, *sizes: int) -> bool:
    return all(size * dtype.itemsize % 16 == 0 for size in sizes)


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Rows `ends[e - 1]:ends[e]` of x [R, K] times `matrices[e]` [K, N]. Groups may be empty. `ends` is int32."""
    if x.is_cpu and fits_grouped_mm(x.dtype, *matrices.shape[1:]):
        return F.grouped_mm(packed(x), matrices, offs=ends)
    return torch.cat([rows @ matrix for rows, matrix in zip(x.tensor_split(ends[:-1].tolist()), matrices, strict=True)])


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[E, N, K]: for each group, its rows of left [R, N], transposed, times its rows of right [R, K]."""
    if left.is_cpu and fits_grouped_mm(left.dtype, left.shape[1], right.shape[1]):
        return F.grouped_mm(packed(left).T, packed(right), offs=ends)
    cuts = ends[:-1].tolist()
    return torch.stack([a.T @ b for a, b in zip(left.tensor_split(cuts), right.tensor_split(cuts), strict=True)])


def dequantise(weight: Quantised, dtype: torch.dtype) -> Tensor:
    """[experts, rows, columns], computed in float32."""
    values = decode(unpack(weight.qweight, weight.kind), weight.kind, weight.table)[..., : weight.columns]
    if weight.maps is None:
        groups = (torch.arange(weight.columns, device=values.device) // weight.group).expand(values.shape)
    else:
        groups = weight.maps[:, : weight.columns].long()[weight.row_maps]
    if weight.zeros is not None:
        values -= weight.zeros.gather(2, groups)
    return values.mul_(weight.scales.gather(2, groups)).to(dtype).contiguous()


def quantised_matmul(x: Tensor, weight: Quantised, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    """`x·weightᵀ + bias`, or with `ends` each group of rows by its own expert."""
    matrices = dequantise(weight, x.dtype).mT
    return matmul(x, matrices[0], bias) if ends is None else grouped_matmul(x, matrices, ends)


def attention(
    q: Tensor, k: Tensor, v: Tensor, queries: CuSeqlens, keys: CuSeqlens, causal: bool, scale: float, window: int | None
) -> Tensor:
    """Within each of the sequences that lie end to end in q [T, H, D] and k, v [L, KV, D].

    A sequence with fewer queries than keys has them at its end. No mask spans more than one sequence.
    """
    # Equal neighbours share a call.
    runs = [(*sizes, len(list(same))) for sizes, same in groupby(zip(queries.lengths, keys.lengths, strict=True))]
    q_sizes, k_sizes = ([run[side] * run[2] for run in runs] for side in (0, 1))
    outputs = []
    for (length, seen, count), *qkv in zip(runs, q.split(q_sizes), k.split(k_sizes), v.split(k_sizes), strict=True):
        mask = None
        if causal and (length < seen or (window is not None and window < seen)):
            own = torch.arange(seen - length, seen, device=q.device)[:, None]
            others = torch.arange(seen, device=q.device)
            mask = others <= own if window is None else (others <= own) & (others > own - window)
        batched = (tensor.unflatten(0, (count, -1)) for tensor in qkv)
        attended = _batched_attention(*batched, mask=mask, causal=causal and mask is None, scale=scale)
        outputs.append(attended.flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _batched_attention(q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """q [B, Q, H, D] against k, v [B, L, KV, D]."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    grouped = q.shape[1] != k.shape[1]
    attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return attended.transpose(1, 2)


def decode_attention(q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int | None) -> Tensor:
    """Each sequence's last token, q [B, H, D], against its slots of the pools `keys` and `values` [slots, KV, D]."""
    outputs = []
    for own, table, length in zip(q, pages.table, pages.known_lengths, strict=True):
        seen, held = slice(max(0, length - (window or length)), length), table[: -(-length // pages.size)]
        k, v = (
            pool.unflatten(0, (-1, pages.size)).index_select(0, held).flatten(0, 1)[seen] for pool in (keys, values)
        )
        outputs.append(_batched_attention(own[None, None], k[None], v[None], mask=None, causal=False, scale=scale)[0])
    return torch.cat(outputs)


def write_kv(keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """The tuned back ends also skip a negative slot, which pads a replayed batch."""
    keys.index_copy_(0, slots, k)
    values.index_copy_(0, slots, v)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    """Turn the channel pairs (i, i + D/2) of q and k [T, heads, D] by float32 tables [T, D/2]; by -1, back."""
    cos, sin = torch.cat([cos, cos], 1)[:, None], torch.cat([-sin, sin], 1)[:, None]
    q, k = (torch.addcmul(x * cos, x.roll(x.shape[2] // 2, 2), sin, value=direction).to(x.dtype) for x in (q, k))
    return q, k


def add(x: Tensor, update: Tensor, scale: float) -> Tensor:
    return x.add(update, alpha=scale)


def accumulate(total: Tensor, update: Tensor) -> None:
    """`total += update` [T, width], where `total` is float32."""
    total.add_(update)


def add_norm(x: Tensor, update: Tensor | None, scale: float, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x + scale·update` [T, width], and its RMSNorm."""
    summed = x if update is None else add(x, update, scale)
    return summed, F.rms_norm(summed, x.shape[1:], weight, eps)


def norm_backward(
    grad: Tensor, passing: Tensor | None, x: Tensor, weight: Tensor, eps: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of an RMSNorm's input, plus what is `passing` the norm by, and if it `trains`, of its weight."""
    grad_x, grad_weight = _gradients(lambda x, weight: F.rms_norm(x, x.shape[1:], weight, eps), grad, x, weight)
    return grad_x if passing is None else grad_x + passing, grad_weight if trains else None


def activate(x: Tensor, name: str, gated: bool, row_weights: Tensor | None) -> Tensor:
    """If `gated`, the first half of x [T, 2·inner] gates the second, as in SwiGLU. `row_weights`: float32 [T, 1]."""
    gates, values = x.chunk(2, 1) if gated else (x, None)
    y = ACTIVATIONS[name](gates) if values is None else ACTIVATIONS[name](gates) * values
    return y if row_weights is None else y * row_weights.to(x.dtype)


def activate_backward(
    grad: Tensor, x: Tensor, name: str, gated: bool, row_weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if row_weights is None:
        return _gradients(lambda x: activate(x, name, gated, None), grad, x)[0], None
    grad_x, grad_weights = _gradients(lambda x, weights: activate(x, name, gated, weights), grad, x, row_weights)
    return grad_x, grad_weights


def _gradients(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(function(*leaves), leaves, grad)


def scrambled(numbers: Tensor) -> Tensor:
    """A hash of each int32, whose products wrap around. No two numbers have the same."""
    numbers = numbers * HASH_FACTORS[0]
    numbers ^= (numbers >> 15).bitwise_and_(0x1FFFF)
    numbers *= HASH_FACTORS[1]
    return numbers.bitwise_xor_((numbers >> 16).bitwise_and_(0xFFFF))


def dropout_threshold(rate: float) -> int:
    """That share of all int32 is below it."""
    return int(rate * 2**32) - 2**31


def _in_runs(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few rows of each at a time, so that what is made of them in 32 bits stays small."""
    return zip(*(each.split(_WIDENED_ROWS) for each in tensors), strict=True)


def dropout(x: Tensor, keys: Tensor, seed: int, first: int, rate: float, into: Tensor | None) -> Tensor:
    """The dropout of x [R, width], or else `into` with that added.

    The mask follows from the rows' int32 keys, the seed, and the columns' places, which count from `first`.
    """
    places = torch.arange(first, first + x.shape[1], dtype=torch.int32, device=x.device)
    columns, out = scrambled(scrambled(places) + seed), x.new_zeros(x.shape) if into is None else into
    for rows, own, total in _in_runs(x, keys, out):
        is_dropped = scrambled(own[:, None] ^ columns) < dropout_threshold(rate)
        total.add_(rows.masked_fill(is_dropped, 0).float(), alpha=1 / (1 - rate))
    return out


def scale_columns(y: Tensor, gains: Tensor, bias: Tensor | None) -> Tensor:
    """`(y - bias)·gains + bias` for y [T, width] and float32 gains [width]."""
    out, offsets = y.new_empty(y.shape), None if bias is None else bias * (1 - gains)
    for rows, own in _in_runs(y, out):
        own.copy_(rows * gains if offsets is None else torch.addcmul(offsets, rows, gains))
    return out


def scale_columns_backward(grad: Tensor, y: Tensor, gains: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of y and of the gains."""
    grad_gains = torch.zeros_like(gains)
    for own, rows in _in_runs(grad, y):
        grad_gains += ((rows.float() if bias is None else rows.float() - bias) * own).sum(0)
    return scale_columns(grad, gains, None), grad_gains


def logsumexp(logits: Tensor, held: int, scale: float) -> Tensor:
    """Float32 [rows]: `log Σ exp(scale·logit)` over each row's first `held` columns."""
    return torch.cat([(rows[:, :held].float() * scale).logsumexp(1) for rows in logits.split(_LOGIT_ROWS)])


def softmax_gradient(
    logits: Tensor, held: int, scale: float, totals: Tensor, targets: Tensor, row_weights: Tensor | None
) -> None:
    """Overwrite the logits with their probabilities, less 1 at each row's target unless that is -1, times a weight."""
    for start in range(0, len(logits), _LOGIT_ROWS):
        rows = slice(start, start + _LOGIT_ROWS)
        shares = (logits[rows].float() * scale).sub_(totals[rows, None]).exp_()
        shares[:, held:] = 0
        shares.scatter_add_(1, targets[rows, None].clamp(min=0), -(targets[rows, None] >= 0).float())
        logits[rows] = shares if row_weights is None else shares.mul_(row_weights[rows, None])


def choose_experts(logits: Tensor, top_k: int, renormalise: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Float32 probabilities [T, experts], and the weights and numbers [T, top_k] of each token's best experts."""
    probabilities = logits.float().softmax(1)
    weights, chosen = probabilities.topk(top_k)
    return probabilities, weights / weights.sum(1, keepdim=True) if renormalise else weights, chosen


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The stable order of the flattened choices, each choice's place in that order, and where each expert's end."""
    ordered, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(ordered, torch.arange(experts, device=chosen.device), right=True, out_int32=True)
    return order, order.argsort().view_as(chosen), ends


def sum_rows(rows: Tensor, indices: Tensor, divisor: int) -> Tensor:
    """Row i is the sum over j of `rows[indices[i, j] // divisor]`."""
    taken = rows.index_select(0, indices.flatten() // divisor)
    return taken if indices.shape[1] == 1 else taken.unflatten(0, indices.shape).sum(1)
