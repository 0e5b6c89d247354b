"""The kernels that only a GPU runs, in 16 bits, against float64 on the CPU."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from vltrain.layers.contexts import PackedContext, PagedContext
from vltrain.ops.attention import flash_serves
from vltrain.ops.grouped import grouped_linear

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])]
LENGTHS = [1, 130, 7, 7, 300]


def drawn(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    rounded = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    return [t.cuda().requires_grad_() for t in rounded], [t.double().requires_grad_() for t in rounded]


def assert_rounded(actual, exact):
    assert (actual.cpu().double() - exact).norm() <= 2 * torch.finfo(actual.dtype).eps * exact.norm()


def assert_both_passes(output, inputs, exact_output, exact_inputs):
    (grad,), (exact_grad,) = drawn(output.dtype, output.shape)
    ours = torch.autograd.grad(output, inputs, grad)
    exact = torch.autograd.grad(exact_output, exact_inputs, exact_grad)
    for pair in zip([output, *ours], [exact_output, *exact], strict=True):
        assert_rounded(*pair)


def plain_attention(q, k, v, causal, window):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    sequence = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    seen = (sequence[:, None] == sequence) & ((distance >= 0) | (not causal)) & (distance < (window or len(q)))
    scores = torch.einsum("qhd,khd->hqk", q, k).mul(0.1).masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.mark.parametrize(
    ("head_size", "kv_heads", "causal", "window"),
    [(72, 6, False, None), (80, 6, False, None), (64, 2, True, None), (128, 1, True, 50)],
)
def test_packed_attention(dtype, head_size, kv_heads, causal, window):
    ours, exact = drawn(dtype, *((sum(LENGTHS), heads, head_size) for heads in (6, kv_heads, kv_heads)))
    assert flash_serves(ours[0].device, dtype, head_size)
    output = PackedContext(LENGTHS, causal=causal).attend(*ours, layer=0, scale=0.1, window=window)
    assert_both_passes(output, ours, plain_attention(*exact, causal, window), exact)


@pytest.mark.parametrize("window", [None, 50])
def test_a_shared_prefix(dtype, window):
    """The last sequence takes its first 100 tokens from the second."""
    ours, exact = drawn(dtype, *((sum(LENGTHS), heads, 64) for heads in (6, 2, 2)))
    whole = torch.cat([torch.arange(145), torch.arange(1, 101), torch.arange(245, 445)])
    packed = torch.cat([torch.arange(131), torch.arange(245, 445), torch.arange(131, 145)])
    context = PackedContext([1, 130, 200, 7, 7], [0, 0, 100, 0, 0])
    output = context.attend(*(tensor[packed] for tensor in ours), layer=0, scale=0.1, window=window)
    assert_both_passes(output, ours, plain_attention(*(tensor[whole] for tensor in exact), True, window)[packed], exact)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("new", [[1, 1, 1, 1, 1], [1, 100, 1, 7, 33]])
@torch.no_grad()
def test_paged_attention(dtype, new, window):
    total, ends = sum(LENGTHS), list(accumulate(LENGTHS))
    (q, k, v), exact = drawn(dtype, *((total, heads, 128) for heads in (6, 2, 2)))
    rows = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, new, strict=True)])
    slots = np.random.default_rng(0).permutation(2 * total)[:total]
    pool = q.new_full((1, 2, 2 * total, 2, 128), torch.nan)
    pool[0, 0, slots], pool[0, 1, slots] = k, v
    pool[0, :, slots[rows]] = torch.nan
    context = PagedContext(pool, np.split(slots, ends[:-1]), new)
    output = context.attend(q[rows], k[rows], v[rows], layer=0, scale=0.1, window=window)
    assert_rounded(output, plain_attention(*exact, True, window)[rows])


@pytest.mark.parametrize("counts", [[3, 0, 50, 1], [0, 0, 0, 9], [0, 0, 0, 0]])
@pytest.mark.parametrize("shape", [(32, 64), (16, 40), (12, 22)])
def test_grouped_linear(dtype, counts, shape):
    ours, (x, weight) = drawn(dtype, (sum(counts), shape[1]), (len(counts), *shape))
    output = grouped_linear(*ours, torch.tensor(list(accumulate(counts)), dtype=torch.int32, device="cuda"))
    exact = torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(counts), weight, strict=True)])
    assert_both_passes(output, ours, exact, [x, weight])
