"""Every back end's kernels on ragged sizes, forward and backward, against formulas in float64."""

import os
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from tests.support.kernels import BACKENDS, Trial
from vltrain.checkpoint.quantisation.matrix import Placed, assemble
from vltrain.checkpoint.quantisation.schemes import SCHEMES
from vltrain.layers.contexts import PackedContext, PagedContext
from vltrain.layers.kv_cache import KVCache, KVSpec
from vltrain.ops import cross_entropy, reference
from vltrain.ops.experts import ByExpert, grouped_linear, route
from vltrain.ops.kernels import using
from vltrain.ops.layouts import Pages, slots_of
from vltrain.ops.linear import Factors, linear
from vltrain.ops.lora.dora import Gains, dropped_dora, rescale
from vltrain.ops.lora.dropout import Dropout
from vltrain.ops.rowwise import activate, add, add_rms_norm, rotate_qkv
from vltrain.parallel.shards import Split

# Triton takes seconds for each case, to interpret it or to compile it.
is_slow = "TRITON_INTERPRET" in os.environ or torch.cuda.is_available()
examples = 2 if is_slow else min(25, settings().max_examples // 2)
ragged = settings(max_examples=examples, phases=[Phase.explicit, Phase.generate])
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(autouse=True, scope="module")
def _more_threads_than_tasks_divide_by():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@ragged
@given(st.integers(0, 9) | st.integers(0, 420), st.integers(1, 1100), st.integers(1, 900))
@example(5, 2500, 1700)
def test_linear(backend, rows, inputs, outputs):
    trial = Trial(*backend)
    trial.check(linear, F.linear, trial.draw(rows, inputs), trial.draw(outputs, inputs), trial.draw(outputs))


@ragged
@given(st.integers(1, 200), st.integers(1, 17), st.lists(st.integers(1, 70), min_size=1, max_size=3))
@example(270, 16, [272, 16, 48])
@example(70, 24, [48, 48])
@example(9, 40, [32])
@example(0, 8, [32])
def test_lora(backend, rows, rank, widths):
    def ours(x, weight, bias, a, b):
        return linear(x, weight, bias, Factors(a, b, widths, 0.5))

    def plain(x, weight, bias, a, b):
        return x @ merged(weight, a, b, widths).T + bias

    trial, out = Trial(*backend), sum(widths)
    shapes = [(rows, 37), (out, 37), (out,), (len(widths) * rank, 37), (out, rank)]
    trial.check(ours, plain, *(trial.draw(*shape) for shape in shapes))


@pytest.mark.parametrize(("rate", "has_gains"), [(0.3, False), (0, True), (0.3, True)])
@pytest.mark.parametrize(("rows", "inputs", "widths"), [(270, 300, [272, 16, 48]), (3, 37, [5]), (0, 32, [32])])
def test_lora_with_dropout_or_dora(backend, rows, inputs, widths, rate, has_gains):
    """The norms are taken as 1, so the magnitudes are the gains."""
    trial, out = Trial(*backend), sum(widths)
    keys, seeds = torch.randint(-(2**31), 2**31, [rows], generator=trial.generator).int(), [1, -(2**31), 77]
    dropout = Dropout(rate, keys.to(trial.device), seeds[: len(widths)], 5) if rate else None
    masks = [reference.dropout(torch.ones(rows, inputs), keys, seed, 5, rate, None).double() for seed in seeds]
    weight, bias = trial.draw(out, inputs), trial.draw(out)

    def ours(x, a, b, magnitude=None):
        factors = Factors(a, b, widths, 0.5, dropout)
        if magnitude is None:
            return linear(x, weight, bias, factors)
        gains = Gains(own := magnitude.detach().float(), torch.ones_like(own))
        if dropout:
            return dropped_dora(x, weight, bias, factors, magnitude, gains)
        return rescale(linear(x, weight, bias, factors), bias, magnitude, gains)

    def plain(x, a, b, magnitude=1):
        def dropped(matrix):
            return torch.cat([x * mask @ own.T for mask, own in zip(masks, matrix.split(widths), strict=False)], 1)

        exact = weight.cpu().double()
        return x @ exact.T + bias.cpu().double() + magnitude * dropped(merged(exact, a, b, widths)) - dropped(exact)

    factors = trial.draw(len(widths) * 16, inputs), trial.draw(out, 16)
    trial.check(ours, plain, trial.draw(rows, inputs), *factors, *[1 + trial.draw(out) / 8] * has_gains)


def merged(weight, a, b, widths):
    parts = zip(b.split(widths, -2), a.chunk(len(widths), -2), strict=True)
    return weight + 0.5 * torch.cat([b @ a for b, a in parts], -2)


@ragged
@given(
    st.integers(0, 40),
    st.integers(1, 3),
    st.integers(1, 17),
    st.lists(st.integers(1, 70), min_size=1, max_size=2),
    st.integers(1, 70),
)
@example(100, 2, 16, [144, 16], 80)
@example(2, 3, 24, [272], 32)
@example(2, 3, 40, [272], 32)
@example(0, 2, 16, [32], 32)
def test_experts_with_lora_on_gathered_rows(backend, tokens, top_k, rank, widths, inputs):
    """Expert 0 gets most tokens, and expert 3 none."""
    trial, out = Trial(*backend), sum(widths)
    chosen = torch.tensor([0, 0, 0, 0, 0, 0, 1, 2, 4])[torch.randint(9, (tokens, top_k), generator=trial.generator)]
    by_expert = ByExpert.of(chosen.to(trial.device), 5, trial.kernels)
    of_row, order = chosen.flatten().sort(stable=True)

    def times(rows, *factors):
        matrices = merged(*factors, widths)
        return torch.cat([rows[of_row == expert] @ matrix.T for expert, matrix in enumerate(matrices)])

    def ours(x, weight, a, b, **moves):
        return grouped_linear(x, weight, by_expert.ends, Factors(a, b, widths, 0.5), **moves)

    weight, *factors = (trial.draw(5, *shape) for shape in [(out, inputs), (len(widths) * rank, inputs), (out, rank)])
    # A weight that trains has its rows copied, so each way is also tried with one that doesn't.
    cases = [
        (tokens, {"spread": by_expert}, lambda x, *rest: times(x[order // top_k], *rest)),
        (
            tokens * top_k,
            {"combine": by_expert},
            lambda *all: times(*all)[order.argsort()].view(tokens, top_k, out).sum(1),
        ),
    ]
    for rows, moves, plain in cases:
        x, own = trial.draw(rows, inputs), partial(ours, **moves)
        trial.check(frozen(own, weight), frozen(plain, weight.cpu().double()), x, *factors)
        if tokens < 5:
            trial.check(own, plain, x, weight, *factors)


def frozen(function, weight):
    return lambda x, *others: function(x, weight, *others)


@ragged
@given(st.lists(st.integers(0, 5) | st.integers(0, 70), min_size=1, max_size=5), st.integers(1, 70), st.integers(1, 70))
@example([3, 0, 140, 1], 144, 160)
@example([0, 2, 0, 9, 1], 48, 144)
@example([0, 0, 0], 32, 64)
def test_grouped_linear(backend, counts, outputs, inputs):
    def plain(x, weight):
        return torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(counts), weight, strict=True)])

    trial = Trial(*backend)
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device=trial.device)
    x, weight = trial.draw(sum(counts), inputs), trial.draw(len(counts), outputs, inputs)
    trial.check(lambda x, weight: grouped_linear(x, weight, ends), plain, x, weight)


@ragged
@given(
    st.sampled_from(list(SCHEMES)),
    st.lists(st.integers(0, 5) | st.integers(0, 140), min_size=1, max_size=3),
    st.integers(1, 130),
    st.integers(1, 200) | st.sampled_from([64, 96, 128]),
)
@example("int8", [1], 100, 70)
@example("nf4", [2, 0, 7], 33, 70)
@example("int4", [130], 20, 64)
@example("fp8", [3, 1], 20, 64)
def test_quantised_weights(backend, scheme, counts, outputs, inputs):
    trial = Trial(*backend)
    matrices = [SCHEMES[scheme].quantise(trial.draw(outputs, inputs).cpu()) for _ in counts]
    weight = assemble((len(counts), outputs, inputs), [Placed(index, 0, each) for index, each in enumerate(matrices)])
    weight = weight.changed(lambda tensor: tensor.to(trial.device))
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32, device=trial.device)

    def plain(x):
        return torch.cat(
            [rows @ each.values().double().T for rows, each in zip(x.split(counts), matrices, strict=True)]
        )

    x = trial.draw(sum(counts), inputs)
    trial.check(lambda x: grouped_linear(x, weight, ends) if counts[1:] else linear(x, weight), plain, x)


def plain_attention(q, k, v, causal, window):
    """One sequence, whose queries are its last tokens."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    seen = ((distance >= 0) | (not causal)) & (distance < (window or len(k)))
    scores = torch.einsum("qhd,khd->hqk", q, k).mul(0.1).masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


HEADS = st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 7]), st.sampled_from([6, 20, 64, 72, 80, 128]))
WINDOWS = st.none() | st.integers(1, 120)


@ragged
@given(st.lists(st.integers(1, 300), min_size=1, max_size=3), HEADS, st.booleans(), WINDOWS)
@example([1, 130, 7, 7, 300], (6, 1, 72), False, None)
@example([64, 64, 16], (6, 1, 80), False, None)
def test_packed_attention(backend, lengths, heads, causal, window):
    def plain(*qkv):
        sequences = zip(*(each.split(lengths) for each in qkv), strict=True)
        return torch.cat([plain_attention(*own, causal, window) for own in sequences])

    trial, (kv_heads, group, size), window = Trial(*backend), heads, window if causal else None
    qkv = trial.draw(sum(lengths), kv_heads * (group + 2), size).split([kv_heads * group, kv_heads, kv_heads], 1)
    context = PackedContext(lengths, causal=causal)
    trial.check(lambda *qkv: context.attend(*qkv, layer=0, scale=0.1, window=window), plain, *qkv)


@pytest.mark.parametrize("window", [None, 50])
def test_a_shared_prefix(backend, window):
    def plain(q, k, v):
        later = torch.cat([torch.arange(100), torch.arange(130, 400)])
        first = plain_attention(q[:130], k[:130], v[:130], True, window)
        return torch.cat([first, plain_attention(q[130:], k[later], v[later], True, window)])

    trial, context = Trial(*backend), PackedContext([130, 270], [0, 100])
    qkv = (trial.draw(400, heads, 64) for heads in (6, 2, 2))
    trial.check(lambda *qkv: context.attend(*qkv, layer=0, scale=0.1, window=window), plain, *qkv)


@ragged
@given(
    st.lists(st.tuples(st.integers(0, 200), st.just(1) | st.integers(1, 40)), min_size=1, max_size=4), HEADS, WINDOWS
)
@example([(0, 1), (15, 1), (16, 1), (0, 20), (700, 1)], (2, 8, 128), None)
@example([(2100, 1)], (1, 3, 64), 1500)
def test_paged_attention(backend, sequences, heads, window):
    trial, (kv_heads, group, size), (starts, lengths) = Trial(*backend), heads, zip(*sequences, strict=True)
    ends = np.cumsum([(start + length) // 16 + 1 for start, length in sequences])
    pages = [own.tolist() for own in np.split(np.random.default_rng(0).permutation(ends[-1]), ends[:-1])]
    cache = KVCache({0: KVSpec(kv_heads, size)}, 16 * ends[-1], trial.dtype, trial.device)
    cache.storage.fill_(torch.nan)
    new, expected = [], []
    for own, (start, length) in zip(pages, sequences, strict=True):
        q, kv = trial.draw(length, kv_heads * group, size), trial.draw(2, start + length, kv_heads, size)
        for stored, earlier in zip(cache.keys_and_values(0), kv[:, :start], strict=True):
            stored[slots_of(own, 16, 0, start)] = earlier
        new.append((q, *kv[:, start:]))
        expected.append(plain_attention(q.cpu().double(), *kv.cpu().double(), True, window))
    with using(trial.kernels), torch.no_grad():
        context = PagedContext.of(cache, pages, 16, starts, lengths)
        output = context.attend(*map(torch.cat, zip(*new, strict=True)), layer=0, scale=0.1, window=window)
    trial.assert_close(output, torch.cat(expected))


@pytest.mark.parametrize("padding", [1, 130])  # with many rows, the keys are not split
def test_padding_writes_nothing_and_reads_nothing(backend, padding):
    trial = Trial(*backend)
    if trial.kernels.picks["write_kv"].backend == "reference":
        pytest.skip("the reference is never given padding")
    cache = KVCache({0: KVSpec(2, 16)}, 32, trial.dtype, trial.device)
    cache.storage.fill_(torch.nan)
    q, k, v = trial.draw(3, 1 + padding, 2, 16)
    pages = Pages.of([[1], *[[0]] * padding], [1, *[0] * padding], 16, trial.device)
    context = PagedContext(cache, torch.tensor([16, *[-1] * padding], device=trial.device), [(slice(None), pages)])
    with using(trial.kernels):
        output = context.attend(q, k, v, layer=0, scale=0.1, window=None)
    assert cache.storage.isfinite().sum() == 2 * 2 * 16
    assert output[0].equal(v[0]) and not output[1:].any()


@ragged
@given(st.integers(1, 9), st.integers(1, 19), st.integers(1, 3), st.sampled_from([1, 5, 36, 40, 64]))
@example(3, 9, 2, 36)
def test_qk_norm_and_rotary(backend, rows, heads, kv_heads, half):
    def plain(qkv, weight=None):
        *qk, v = qkv.split([heads, kv_heads, kv_heads], 1)
        if weight is not None:
            pairs = zip(qk, weight.chunk(2), strict=True)
            qk = [x / (x.square().mean(2, keepdim=True) + 0.1).sqrt() * gains for x, gains in pairs]
        turned = (torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles.cpu().double())[:, None] for x in qk)
        return *(torch.cat([each.real, each.imag], -1) for each in turned), v

    def ours(qkv, weight=None):
        return rotate_qkv(qkv, heads, angles.cos(), angles.sin(), weight, 0.1)

    trial = Trial(*backend)
    angles, qkv = trial.draw(rows, half).float() * 3, trial.draw(rows, heads + 2 * kv_heads, 2 * half)
    trial.check(ours, plain, qkv)
    with patch("vltrain.ops.gpu.rotary._SUMMING_PROGRAMS", 2):  # so that a program sums several rows
        trial.check(ours, plain, qkv, trial.draw(4 * half))


@ragged
@given(st.integers(0, 9), st.integers(4, 2100), st.booleans())
@example(530, 7, True)
def test_residual_and_norm(backend, rows, width, has_update):
    def plain(x, weight, update=0):
        summed = x + 0.22 * update
        return summed, summed / (summed.square().mean(1, keepdim=True) + 0.01).sqrt() * weight

    trial = Trial(*backend)
    inputs = trial.draw(rows, width), trial.draw(width), *[trial.draw(rows, width)] * has_update
    trial.check(lambda x, weight, update=None: add_rms_norm(x, update, 0.22, weight, 0.01), plain, *inputs)
    trial.check(lambda x, y: add(x, y, 0.22), lambda x, y: x + 0.22 * y, inputs[0], trial.draw(rows, width))


@ragged
@given(st.integers(0, 9), st.integers(1, 9000))
def test_a_float32_sum_keeps_what_the_update_s_dtype_would_lose(backend, rows, width):
    trial = Trial(*backend)
    total, update = trial.draw(rows, width).float(), trial.draw(rows, width) / 1024
    expected = (total.double() + update.double()).float()
    trial.kernels.accumulate(total, update)
    assert total.equal(expected)


FORMULAS = {
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_pytorch_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


@ragged
@given(
    st.integers(0, 9), st.integers(1, 2100), st.sampled_from(list(FORMULAS)), st.booleans(), st.sampled_from([1, 15])
)
@example(3, 1025, "silu", True, 1)
@example(3, 1025, "gelu_pytorch_tanh", False, 15)
def test_activation(backend, rows, inner, name, gated, spread):
    def plain(x, weights=1):
        return FORMULAS[name](x[:, :inner]) * (x[:, inner:] if gated else 1) * weights

    trial = Trial(*backend)
    x = trial.draw(rows, inner * (1 + gated)) * spread
    for inputs in ([x], [x, trial.draw(rows, 1).float()])[: 1 + gated]:
        trial.check(lambda x, weights=None: activate(x, name, gated, weights), plain, *inputs)


@ragged
@given(st.integers(1, 40), st.integers(2, 9000))
@example(300, 13)
def test_cross_entropy(backend, rows, vocabulary):
    def plain(hidden, weight):
        return F.cross_entropy(hidden @ weight.T * 0.2, targets.cpu(), reduction="none")

    trial = Trial(*backend)
    targets = torch.randint(vocabulary, (rows,), generator=trial.generator).to(trial.device)
    inputs, rest = (trial.draw(rows, 24), trial.draw(vocabulary, 24)), (targets, Split(vocabulary), 0.2)
    with patch.object(cross_entropy, "rows_per_chunk", lambda *_: 256):
        trial.check(lambda *x: cross_entropy.linear_cross_entropy(*x, *rest), lambda *x: plain(*x).sum(), *inputs)
        trial.check(lambda *x: -cross_entropy.target_logprobs(*x, *rest), plain, *inputs)
        weights = torch.linspace(0.25, 3, rows)
        weighted = partial(cross_entropy.linear_cross_entropy, row_weights=weights.to(trial.device))
        trial.check(lambda *x: weighted(*x, *rest), lambda *x: (plain(*x) * weights).sum(), *inputs)


@ragged
@given(st.integers(1, 40), st.integers(1, 5))
@example(300, 1)
def test_cross_entropy_with_replaced_rows(backend, rows, count):
    def plain(hidden, others):
        whole = weight.to(others).index_copy(0, columns.cpu(), others)
        return F.cross_entropy(hidden @ whole.T * 0.2, targets.cpu(), reduction="none")

    def ours(compute, hidden, others):
        return compute(hidden, weight, targets, Split(13), 0.2, replaced=cross_entropy.Replaced(others, columns))

    trial = Trial(*backend)
    targets = torch.randint(13, (rows,), generator=trial.generator).to(trial.device)
    columns = torch.randperm(13, generator=trial.generator)[:count].to(trial.device)
    inputs, weight = (trial.draw(rows, 24), trial.draw(count, 24)), trial.draw(13, 24).detach()
    with patch.object(cross_entropy, "rows_per_chunk", lambda *_: 256):
        trial.check(lambda *x: ours(cross_entropy.linear_cross_entropy, *x), lambda *x: plain(*x).sum(), *inputs)
        trial.check(lambda *x: -ours(cross_entropy.target_logprobs, *x), plain, *inputs)


@ragged
@given(st.integers(1, 20), st.integers(8, 130), st.integers(1, 8), st.booleans(), st.integers(1, 70))
@example(35, 9, 8, True, 3)
def test_routing(backend, rows, experts, top_k, renormalise, width):
    def ours(logits, x):
        probabilities, _, weights, by_expert = route(logits, top_k, renormalise, experts)
        of_row = torch.searchsorted(by_expert.ends, torch.arange(rows * top_k, device=x.device), right=True)
        return probabilities, by_expert.combine((by_expert.spread(x) * weights * marks.to(x)[of_row]).to(x))

    def plain(logits, x):
        probabilities = logits.softmax(1)
        kept = probabilities * (logits >= logits.sort().values[:, -top_k, None])
        return probabilities, x * (kept / (kept.sum(1, keepdim=True) if renormalise else 1) @ marks.cpu().double())

    trial = Trial(*backend)
    logits = (torch.rand(rows, experts, generator=trial.generator).argsort() / 16).to(
        trial.device, trial.dtype
    )  # no ties
    marks = trial.draw(experts, width)
    trial.check(ours, plain, logits, trial.draw(rows, width))


@pytest.mark.parametrize(("choices", "experts"), [(0, 4), (256, 128), (257, 60), (4200, 128)])
def test_sorting_choices(backend, choices, experts):
    """With one program, with several, and with more than one reads the counts of at a time."""
    trial = Trial(*backend)
    chosen = torch.randint(experts - 1, (choices, 1), generator=trial.generator)
    order, places, ends, _ = ByExpert.of(chosen.to(trial.device), experts, trial.kernels)
    expected = np.argsort(chosen[:, 0].numpy(), kind="stable")
    assert order.tolist() == expected.tolist() and places[:, 0].tolist() == np.argsort(expected).tolist()
    assert ends.tolist() == np.bincount(chosen[:, 0].numpy(), minlength=experts).cumsum().tolist()


def test_a_nan_spreads_and_routes_in_bounds(backend):
    """The trainer's guards see a diverged run only if no kernel hides it."""
    trial = Trial(*backend)
    x, kernels = trial.draw(2, 16), trial.kernels
    x[1, 3] = torch.nan
    _, weights, chosen = kernels.choose_experts(x, 3, True)
    assert all(len(set(row)) == 3 and set(row) <= set(range(16)) for row in chosen.tolist())
    normed = kernels.add_norm(x, None, 1.0, trial.draw(16), 1e-6)[1]
    with using(kernels):
        attended = PackedContext([1, 1]).attend(x[:, None], *trial.draw(2, 2, 1, 16), layer=0, scale=1.0, window=None)
    results = [weights, normed, kernels.activate(x, "silu", True, None), kernels.logsumexp(x, 16, 1.0)]
    for result in results + [attended] * (kernels.picks["attention"].backend == "cpp"):
        assert result[0].isfinite().all() and result[1].isnan().any()
