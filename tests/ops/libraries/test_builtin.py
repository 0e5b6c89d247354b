"""torch's fused CUDA operators as we call them, on stand-ins that keep CUDA's rules, against formulas in float64."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.simulated.host import simulated_gpu
from vltrain.ops.layouts import CuSeqlens
from vltrain.ops.libraries import builtin

DTYPE = torch.bfloat16


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DTYPE) for shape in shapes]


def assert_close(found, exact):
    """Row by row, so that one wrong query or group can't hide among the others."""
    assert found.shape == exact.shape and found.dtype == DTYPE
    errors, norms = (found.double() - exact).norm(dim=-1), exact.norm(dim=-1)
    assert (errors <= 2 * torch.finfo(DTYPE).eps * norms + 1e-6).all()


LAYOUTS = {
    "dense": lambda x: x,
    "part of a fused projection": lambda x: torch.cat([x, x], -2).chunk(2, -2)[1],
    "transposed": lambda x: x.mT.contiguous().mT,
}


def exact_attention(q, k, v, lengths, key_lengths, causal, scale, window):
    """A query at a time. Those of a sequence are its last tokens, and a window includes a query's own token."""
    rows, head_of = [], torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    for length, seen, end in zip(lengths, key_lengths, accumulate(key_lengths), strict=True):
        for own in range(end - length, end):
            visible = slice(max(end - seen, own + 1 - (window or seen)), own + 1 if causal else end)
            shares = (scale * (k[visible, head_of] * q[len(rows)]).sum(2)).softmax(0)
            rows.append((shares[:, :, None] * v[visible, head_of]).sum(0))
    return torch.stack(rows)


def check_attention(lengths, key_lengths, causal, window, size=16, kv_heads=2, layout="dense"):
    q_shape, k_shape = (sum(lengths), 4, size), (sum(key_lengths), kv_heads, size)
    *inputs, grad = draw(q_shape, k_shape, k_shape, q_shape)
    with simulated_gpu() as card:
        leaves = [each.to(card.device).requires_grad_() for each in inputs]
        cu_seqlens, sent = [CuSeqlens.of(each, card.device) for each in (lengths, key_lengths)], grad.to(card.device)
        card.log.clear()
        output = builtin.attention(*map(LAYOUTS[layout], leaves), *cu_seqlens, causal, 0.3, window)
        output.backward(sent)
        assert not card.logged("wait")
        found = [each.detach().cpu() for each in (output, *(leaf.grad for leaf in leaves))]
    leaves = [each.double().requires_grad_() for each in inputs]
    exact = exact_attention(*leaves, lengths, key_lengths, causal, 0.3, window)
    assert_close(found[0], exact)
    for ours, theirs in zip(found[1:], torch.autograd.grad(exact, leaves, grad.double()), strict=True):
        assert_close(ours.flatten(), theirs.flatten())
    return card.logged("kernel")


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1, max_size=3),
    st.sampled_from([(False, None), (True, None), (True, 1), (True, 4), (True, 30)]),
    st.sampled_from([1, 2, 4]),
)
def test_attention_over_any_sequences(sequences, mask, kv_heads):
    check_attention([new for new, _ in sequences], list(map(sum, sequences)), *mask, kv_heads=kv_heads)


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 1), (True, 4)])
def test_attention_s_mask_ends_at_the_last_key(causal, window):
    check_attention([1, 7, 3], [6, 7, 12], causal, window)


@pytest.mark.parametrize("size", [12, 72, 80, 128, 192, 256])
def test_attention_takes_any_head_size_and_is_fused_where_all_cards_can(size):
    launched = check_attention([5, 2], [5, 4], True, 3, size)
    assert launched.count("_flash_attention_forward") == launched.count("_flash_attention_backward") == (size <= 192)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_takes_any_layout(layout):
    check_attention([5, 2], [5, 4], True, None, layout=layout)


def check_grouped(sizes, inner=16, outer=24, layout="dense", offset=0):
    """The three products of an expert layer: its output, and the gradients of its input and its weight."""
    x, weight, grad = inputs = draw((sum(sizes), inner), (len(sizes), outer, inner), (sum(sizes), outer))
    with simulated_gpu() as card:
        rows, matrices, grads = (LAYOUTS[layout](each.to(card.device)) for each in inputs)
        if offset:
            matrices = torch.cat([matrices.new_zeros(offset), matrices.flatten()])[offset:].view(weight.shape)
        ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=card.device)
        card.log.clear()
        found = [builtin.grouped_matmul(rows, matrices.mT, ends), builtin.grouped_matmul(grads, matrices, ends)]
        found.append(builtin.grouped_outer(grads, rows, ends))
        assert not card.logged("wait")
        found = [each.cpu() for each in found]
    belongs = torch.eye(len(sizes), dtype=torch.float64).repeat_interleave(torch.tensor(sizes), 0)
    formulas = [("re,ri,eoi->ro", x, weight), ("re,ro,eoi->ri", grad, weight), ("re,ro,ri->eoi", grad, x)]
    for ours, (formula, left, right) in zip(found, formulas, strict=True):
        assert_close(ours, torch.einsum(formula, belongs, left.double(), right.double()))
    return card.logged("kernel")


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 0, 1, 3, 8, 13]), min_size=1, max_size=5))
def test_grouped_products_over_any_groups(sizes):
    check_grouped(sizes)


@pytest.mark.parametrize("sizes", [[0, 0, 0], [0, 1, 0], [0, 5, 0, 3, 0]], ids=["no rows", "one row", "empty groups"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_grouped_products_take_any_layout(layout, sizes):
    check_grouped(sizes, layout=layout)


def test_a_weight_may_start_anywhere():
    """As one does in ZeRO's flat buffer, after a parameter of an odd size."""
    check_grouped([2, 0, 9], offset=4)


@pytest.mark.parametrize(("inner", "outer", "fused"), [(16, 24, 3), (8, 8, 3), (16, 4, 0), (20, 24, 0), (1, 8, 0)])
def test_grouped_products_are_torch_s_where_rows_are_multiples_of_16_bytes(inner, outer, fused):
    assert check_grouped([2, 0, 9], inner, outer).count("_grouped_mm") == fused
