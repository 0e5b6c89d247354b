"""torch's operators that may beat a C++ kernel, the cases in which that can differ, and a sample call for each case.

A case depends on a call's shapes and strides alone, so a recomputed layer gets the same bits. Some calls have none,
and stay with the C++: small ones, such as decoding's; attention for which torch would build a mask;
and the choice of experts, where torch breaks ties in another way.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vltrain.ops import reference
from vltrain.ops.cpp.calls import fresh, recorder
from vltrain.ops.layouts import CuSeqlens

Draw = Callable[..., Tensor]  # random values of a shape, in the dtype that is measured
Sample = Callable[[Draw], tuple[Any, ...]]

FEW_ROWS, MANY_ROWS, LOW_RANK, LONG_SEQUENCE = 32, 128, 64, 256
_PASSES = _FORWARD, _INPUT_GRADIENT, _WEIGHT_GRADIENT = "forward", "input's gradient", "weight's gradient"
_SIZES = {  # rows, and the weight's outputs and inputs
    "few rows": (64, 1536, 768),
    "many rows": (512, 1536, 768),
    "LoRA's A": (512, 16, 768),
    "LoRA's B": (512, 1536, 16),
}
_EXPERTS = 4


class Alternative(NamedTuple):
    run: Callable[..., Any]
    case_of: Callable[..., str | None]  # takes the kernel's arguments
    samples: Mapping[str, Sample]
    margin: float = 1.05  # how many times as fast it must be


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, into: Tensor | None = None) -> Tensor:
    if into is not None and into.dtype == a.dtype:
        return into.addmm_(a, b)
    out = fresh((a.shape[0], b.shape[1]), a.dtype)
    if into is None:
        return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
    return into.add_(torch.mm(a, b, out=out))


def _grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """The loop that `grouped_mm` runs on a CPU, but into memory that the heap can use again."""
    out = fresh((x.shape[0], matrices.shape[2]), x.dtype)
    for matrix, (start, end) in zip(matrices, pairwise([0, *ends.tolist()]), strict=True):
        torch.mm(x[start:end], matrix, out=out[start:end])
    return out


def _grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    out = fresh((len(ends), left.shape[1], right.shape[1]), left.dtype)
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        torch.mm(left[start:end].T, right[start:end], out=out[expert])
    return out


def _gather_rows(rows: Tensor, indices: Tensor, divisor: int) -> Tensor:
    out = fresh((indices.shape[0], rows.shape[1]), rows.dtype)
    return torch.index_select(rows, 0, indices[:, 0] // divisor, out=out)


def _product_case(which: str, rows: int, outputs: int, inputs: int) -> str | None:
    if rows <= MANY_ROWS:
        # A recorded step would hold each output of torch's for good.
        is_small = rows <= FEW_ROWS or min(outputs, inputs) <= LOW_RANK or recorder.get()
        return None if is_small else f"{which}, few rows"
    size = "LoRA's A" if outputs <= LOW_RANK else "LoRA's B" if inputs <= LOW_RANK else "many rows"
    return f"{which}, {size}"


def _matmul_case(a: Tensor, b: Tensor, bias: Tensor | None = None, into: Tensor | None = None) -> str | None:
    (height, depth), width = a.shape, b.shape[1]
    if b.stride(0) == 1:
        return _product_case(_FORWARD, height, width, depth)
    if a.stride(1) == 1:
        return _product_case(_INPUT_GRADIENT, height, depth, width)
    return _product_case(_WEIGHT_GRADIENT, depth, height, width)


def _grouped_matmul_case(x: Tensor, matrices: Tensor, ends: Tensor) -> str | None:
    if recorder.get():  # the loop reads `ends`
        return None
    experts, depth, width = matrices.shape
    if matrices.stride(1) == 1:
        return _product_case(_FORWARD, x.shape[0] // experts, width, depth)
    return _product_case(_INPUT_GRADIENT, x.shape[0] // experts, depth, width)


def _grouped_outer_case(left: Tensor, right: Tensor, ends: Tensor) -> str | None:
    return _product_case(_WEIGHT_GRADIENT, left.shape[0] // len(ends), left.shape[1], right.shape[1])


def _matmul_sample(which: str, rows: int, outputs: int, inputs: int, draw: Draw) -> tuple[Any, ...]:
    if which == _WEIGHT_GRADIENT:
        return draw(rows, outputs).T, draw(rows, inputs)
    weight = draw(outputs, inputs).T if which == _FORWARD else draw(outputs, inputs)
    depth, width = weight.shape
    return draw(rows, depth), weight, None, draw(rows, width) if depth <= LOW_RANK else None  # LoRA adds in place


def _grouped_sample(which: str, rows: int, outputs: int, inputs: int, draw: Draw) -> tuple[Any, ...]:
    rows, outputs = min(rows, 192), min(outputs, 512)
    # No two experts have the same number of rows.
    ends = torch.tensor([rows * count - count * (_EXPERTS - count) for count in range(1, _EXPERTS + 1)]).int()
    if which == _WEIGHT_GRADIENT:
        return draw(_EXPERTS * rows, outputs), draw(_EXPERTS * rows, inputs), ends
    weight = draw(_EXPERTS, outputs, inputs).mT if which == _FORWARD else draw(_EXPERTS, outputs, inputs)
    return draw(_EXPERTS * rows, weight.shape[1]), weight, ends


def _product_samples(sample: Callable[..., tuple[Any, ...]], *passes: str) -> dict[str, Sample]:
    return {f"{which}, {size}": partial(sample, which, *sizes) for which in passes for size, sizes in _SIZES.items()}


def _attention_case(
    q: Tensor, k: Tensor, v: Tensor, queries: CuSeqlens, keys: CuSeqlens, causal: bool, scale: float, window: int | None
) -> str | None:
    needs_mask = causal and (q.shape[0] != k.shape[0] or (window is not None and window < keys.longest))
    if needs_mask or q.shape[0] <= MANY_ROWS:
        return None
    return f"{'causal' if causal else 'bidirectional'}, {'long' if queries.longest > LONG_SEQUENCE else 'short'}"


def _attention_sample(lengths: list[int], heads: int, causal: bool, draw: Draw) -> tuple[Any, ...]:
    """A decoder's is timed with its backward pass. A tower is mostly frozen."""
    kv_heads, cu_seqlens = heads // 3 if causal else heads, CuSeqlens.of(lengths, torch.device("cpu"))
    qkv = [draw(sum(lengths), each, 64).requires_grad_(causal) for each in (heads, kv_heads, kv_heads)]
    return *qkv, cu_seqlens, cu_seqlens, causal, 0.125, None


_ATTENTION_SAMPLES: dict[str, Sample] = {
    "causal, short": partial(_attention_sample, [90, 131], 9, True),
    "causal, long": partial(_attention_sample, [800], 3, True),
    "bidirectional, short": partial(_attention_sample, [64] * 8, 12, False),
    "bidirectional, long": partial(_attention_sample, [1024], 3, False),
}


def _many_rows(first: Tensor, *_: Any) -> str | None:
    return "many rows" if first.shape[0] > MANY_ROWS and not recorder.get() else None


def _activation_case(x: Tensor, name: str, gated: bool, row_weights: Tensor | None) -> str | None:
    return _many_rows(x) and ("gated" if gated else "plain")


def _gather_case(rows: Tensor, indices: Tensor, divisor: int) -> str | None:
    return _many_rows(indices) if indices.shape[1] == 1 else None


_ROWWISE_MARGIN = 1.25  # they are a small part of a step, and a reference's temporaries make the heap grow


def _rowwise(run: Callable[..., Any], sample: Sample, case_of: Callable[..., str | None] = _many_rows) -> Alternative:
    return Alternative(run, case_of, {"many rows": sample}, _ROWWISE_MARGIN)


_SWIGLU, _GELU = ("silu", True, None), ("gelu_pytorch_tanh", False, None)
ALTERNATIVES = {
    "matmul": Alternative(_matmul, _matmul_case, _product_samples(_matmul_sample, *_PASSES)),
    "grouped_matmul": Alternative(
        _grouped_matmul, _grouped_matmul_case, _product_samples(_grouped_sample, _FORWARD, _INPUT_GRADIENT)
    ),
    "grouped_outer": Alternative(
        _grouped_outer, _grouped_outer_case, _product_samples(_grouped_sample, _WEIGHT_GRADIENT)
    ),
    "attention": Alternative(reference.attention, _attention_case, _ATTENTION_SAMPLES),
    "rotate": _rowwise(
        reference.rotate, lambda draw: (draw(512, 9, 64), draw(512, 3, 64), *draw(2, 512, 32).float(), 1.0)
    ),
    "accumulate": _rowwise(reference.accumulate, lambda draw: (draw(512, 768).float(), draw(512, 768))),
    "add_norm": _rowwise(reference.add_norm, lambda draw: (*draw(2, 512, 768), 1.0, draw(768), 1e-5)),
    "norm_backward": _rowwise(reference.norm_backward, lambda draw: (*draw(3, 512, 768), draw(768), 1e-5, False)),
    "activate": Alternative(
        reference.activate,
        _activation_case,
        {"gated": lambda draw: (draw(512, 2048), *_SWIGLU), "plain": lambda draw: (draw(512, 1024), *_GELU)},
        _ROWWISE_MARGIN,
    ),
    "activate_backward": Alternative(
        reference.activate_backward,
        lambda grad, *others: _activation_case(*others),
        {
            "gated": lambda draw: (draw(512, 1024), draw(512, 2048), *_SWIGLU),
            "plain": lambda draw: (*draw(2, 512, 1024), *_GELU),
        },
        _ROWWISE_MARGIN,
    ),
    "logsumexp": _rowwise(reference.logsumexp, lambda draw: (draw(160, 8192), 8192, 1.0)),
    "softmax_gradient": _rowwise(
        reference.softmax_gradient,
        lambda draw: (draw(160, 8192), 8192, 1.0, draw(160).float() + 10, torch.arange(160), None),
    ),
    "sum_rows": _rowwise(_gather_rows, lambda draw: (draw(256, 768), torch.arange(1024)[:, None], 4), _gather_case),
}
