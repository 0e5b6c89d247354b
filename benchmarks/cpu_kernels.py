"""Each C++ kernel beside torch's best operator for it: `python -m benchmarks.cpu_kernels [WORD ...]`.

The sizes are SmolVLM-256M's, and for experts those of a small MoE. A ratio above 1 means that the C++ is faster.
Decoding's sizes are replayed from a recording on both sides, as the server runs them.
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.support.ratios import ratio_of
from vltrain.ops import reference
from vltrain.ops.cpp import kernels as cpp
from vltrain.ops.cpp.autotune import seconds_per_call
from vltrain.ops.cpp.recording import RecordedStep
from vltrain.ops.layouts import CuSeqlens, Pages
from vltrain.ops.quantised import Kind, Quantised
from vltrain.platform.device import describe
from vltrain.platform.host import reuse_freed_memory

CPU, aten = torch.device("cpu"), torch.ops.aten
WIDTH, INNER, VOCABULARY, EXPERTS, TOP_K = 576, 1536, 49280, 16, 4
TRAINING, DECODING = 768, (1, 16)  # rows
REPEATS = 10  # of a kernel in a recording
Work = Callable[[], Any]
Case = tuple[str, Work, list[Work]]  # its name, ours, and torch's ways, of which the fastest counts
Draw = Callable[..., Tensor]


def case(name: str, function: str, *arguments: Any, also: Work | None = None) -> Case:
    ours, plain = (partial(getattr(module, function), *arguments) for module in (cpp, reference))
    return f"{function}, {name}", ours, [plain, also] if also else [plain]


def products(draw: Draw) -> Iterator[Case]:
    weight, x, grad = draw(2 * INNER, WIDTH), draw(TRAINING, WIDTH), draw(TRAINING, 2 * INNER)
    for rows in (*DECODING, 64, 256, TRAINING):
        yield case(f"{rows} rows", "matmul", x[:rows], weight.T)
    yield case("tower", "matmul", draw(1024, 768), draw(3072, 768).T, draw(3072))
    yield case("input's gradient", "matmul", grad, weight)
    yield case("input's gradient, 64 rows", "matmul", grad[:64], weight)
    yield case("weight's gradient", "matmul", grad.T, x)
    a, b, low = draw(16, WIDTH), draw(2 * INNER, 16), draw(TRAINING, 16)
    yield case("LoRA's A", "matmul", x, a.T)
    yield case("LoRA's B", "matmul", low, b.T, None, grad.clone())
    yield case("LoRA's gradient through B", "matmul", grad, b)
    yield case("LoRA's gradient through A", "matmul", low, a, None, x.clone())
    yield case("gradient of LoRA's A", "matmul", low.T, x)
    yield case("gradient of LoRA's B", "matmul", grad.T, low)


def experts(draw: Draw) -> Iterator[Case]:
    weight = draw(EXPERTS, 512, WIDTH)
    for tokens in (*DECODING, 192, TRAINING):
        logits, name = draw(tokens, EXPERTS), f"{tokens} tokens"
        chosen = reference.choose_experts(logits, TOP_K, True)[2]
        order, places, ends = reference.sort_by_expert(chosen, EXPERTS)
        x, grad = draw(tokens * TOP_K, WIDTH), draw(tokens * TOP_K, 512)
        yield case(name, "grouped_matmul", x, weight.mT, ends)
        if tokens not in DECODING:
            yield case(f"backward, {name}", "grouped_matmul", grad, weight, ends)
            yield case(name, "grouped_outer", grad, x, ends)
        yield case(name, "choose_experts", logits, TOP_K, True)
        yield case(name, "sort_by_expert", chosen, EXPERTS)
        spread = partial(torch.index_select, x, 0, order // TOP_K)
        yield case(f"to experts, {name}", "sum_rows", x, order[:, None], TOP_K, also=spread)
        yield case(f"back, {name}", "sum_rows", x, places, 1, also=partial(F.embedding_bag, places, x, mode="sum"))


def quantised(draw: Draw) -> Iterator[Case]:
    qweight, scales = torch.randint(256, (1, INNER, WIDTH), dtype=torch.uint8), draw(1, INNER, 1)
    weight, plain = Quantised(Kind.INT8, WIDTH, qweight, scales, WIDTH), qweight[0].view(torch.int8)
    yield case("int8", "dequantise", weight, scales.dtype, also=lambda: plain.to(scales.dtype).mul_(scales[0]))
    for rows in DECODING:
        packed = partial(torch._weight_int8pack_mm, x := draw(rows, WIDTH), plain, scales.flatten())
        yield case(f"int8, {rows} rows", "quantised_matmul", x, weight, None, None, also=packed)


def attention(draw: Draw) -> Iterator[Case]:
    for name, lengths, heads, kv_heads, causal in (
        ("tower", [1024], 12, 12, False),
        ("short records", range(92, 100), 9, 3, True),
        ("long record", [1024], 9, 3, True),
    ):
        cu_seqlens = CuSeqlens.of(lengths, CPU)
        qkv = [draw(sum(lengths), each, 64).requires_grad_() for each in (heads, kv_heads, kv_heads)]
        yield (forward := case(name, "attention", *qkv, cu_seqlens, cu_seqlens, causal, 0.125, None))
        ours, plain = (
            partial(torch.autograd.grad, work(), qkv, draw(*qkv[0].shape), retain_graph=True)
            for work in (forward[1], *forward[2])
        )
        yield f"attention, backward, {name}", ours, [plain]
    for rows in DECODING:
        pages = Pages.of(torch.arange(rows * 16).view(rows, 16).tolist(), [256] * rows, 16, CPU)
        q, pools = draw(rows, 9, 64), draw(2, rows * 256, 3, 64)
        unpaged = pools.unflatten(1, (rows, 256)).transpose(2, 3)  # torch is spared the gathering
        batched = partial(F.scaled_dot_product_attention, q.unflatten(1, (3, 3)), *unpaged)
        yield case(f"{rows} rows", "decode_attention", q, *pools, pages, 0.125, None, also=batched)
        yield case(f"{rows} rows", "write_kv", *pools, *draw(2, rows, 3, 64), torch.arange(rows))


def norm_backward(grad: Tensor, passing: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """torch fuses only LayerNorm's on a CPU. With means of 0, that lacks just one term of RMSNorm's."""
    factors = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_().div_(WIDTH).add_(1e-5).rsqrt_()
    wanted, means = [True, False, False], torch.zeros_like(factors)
    centred = aten.native_layer_norm_backward(grad, x, [WIDTH], means, factors, weight, None, wanted)[0]
    return centred.add_(passing).add_((grad @ weight)[:, None] * factors / WIDTH)


def swiglu_backward(grad: Tensor, x: Tensor) -> None:
    (gates, values), (for_gates, for_values) = x.chunk(2, 1), torch.empty_like(x).chunk(2, 1)
    aten.silu_backward(grad * values, gates, grad_input=for_gates)
    torch.mul(grad, F.silu(gates), out=for_values)


def rowwise(draw: Draw) -> Iterator[Case]:
    for rows in (*DECODING, TRAINING):
        name, (x, update, grad), weight = f"{rows} rows", draw(3, rows, WIDTH), draw(WIDTH)
        wide, narrow, tables = draw(rows, 2 * INNER), draw(rows, INNER), torch.randn(2, rows, 32)
        yield case(name, "rotate", draw(rows, 9, 64), draw(rows, 3, 64), *tables, 1.0)
        yield case(name, "add", x, update, 1.0)
        yield case(name, "add_norm", x, update, 1.0, weight, 1e-5)
        yield case(f"SwiGLU, {name}", "activate", wide, "silu", True, None)
    fused = partial(norm_backward, grad, update, x, weight)
    yield case(name, "norm_backward", grad, update, x, weight, 1e-5, False, also=fused)
    yield case(name, "accumulate", wide.float().clone(), wide)
    yield case(
        "SwiGLU", "activate_backward", narrow, wide, "silu", True, None, also=partial(swiglu_backward, narrow, wide)
    )
    gelu, fused = ("gelu_pytorch_tanh", False, None), partial(aten.gelu_backward, wide, wide, approximate="tanh")
    yield case("GELU", "activate", wide, *gelu)
    yield case("GELU", "activate_backward", wide, wide, *gelu, also=fused)


def cross_entropy(draw: Draw) -> Iterator[Case]:
    logits, targets = draw(128, VOCABULARY), torch.randint(VOCABULARY, (128,))
    totals = reference.logsumexp(logits, VOCABULARY, 1.0)
    yield case("128 rows", "logsumexp", logits, VOCABULARY, 1.0, also=partial(logits.log_softmax, 1))
    yield case("128 rows", "softmax_gradient", logits, VOCABULARY, 1.0, totals, targets, None, also=logits.exp)


def replayed(work: Work) -> Work:
    def repeat() -> Any:
        for _ in range(REPEATS):
            work()

    return RecordedStep(repeat).replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names have one of these")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    reuse_freed_memory()
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    print(f"{describe(CPU)}; torch {torch.__version__}\n\n| Kernel | Dtype | C++, µs | Speed beside torch |")
    print("| --- | --- | --- | --- |")
    groups = products, experts, quantised, attention, rowwise, cross_entropy
    for dtype, group in product(("float32", "bfloat16"), groups):
        for name, ours, others in group(partial(torch.randn, dtype=getattr(torch, dtype))):
            if not arguments.words or any(word in f"{name}, {dtype}" for word in arguments.words):
                works, calls = [ours, *others], 1
                if re.search(rf"\b({'|'.join(map(str, DECODING))}) (rows|tokens)", name):
                    works, calls = list(map(replayed, works)), REPEATS
                rounds = [
                    [seconds_per_call(work, clock) / calls for work in works] for _ in range(arguments.rounds + 1)
                ]
                own, best = [each[0] for each in rounds[1:]], [min(each[1:]) for each in rounds[1:]]
                print(f"| {name} | {dtype} | {min(own) * 1e6:,.1f} | {ratio_of(best, own)} |", flush=True)


if __name__ == "__main__":
    main()
