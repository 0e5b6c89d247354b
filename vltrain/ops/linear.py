"""Linear maps, with a low-rank update or an activation folded in."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _tanh_gelu(x: Tensor) -> Tensor:
    if x.requires_grad or x.device.type != "cpu" or x.dtype != torch.float32:
        return F.gelu(x, approximate="tanh")
    # (1 + tanh u) / 2 is sigmoid 2u, which a CPU computes in half the time.
    slope = math.sqrt(8 / math.pi)
    return torch.addcmul(x.new_tensor(slope), x, x, value=slope * 0.044715).mul_(x).sigmoid_().mul_(x)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_ONEDNN_GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    if activation in _ONEDNN_GELUS and _onednn_serves(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], _ONEDNN_GELUS[activation])
    y = _Linear.apply(x, weight, bias, None, None, (), 0.0) if torch.is_grad_enabled() else F.linear(x, weight, bias)
    return ACTIVATIONS[activation](y) if activation else y


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, widths: Sequence[int], scale: float
) -> Tensor:
    """`x·Wᵀ + bias + scale·x·Aᵀ·Bᵀ`, where each run of `widths` output columns has its own rows of `a`.

    a: [len(widths) * rank, in]; b: [out, rank].
    """
    return _Linear.apply(x, weight, bias, a, b, widths, scale)


def add_update(y: Tensor, x: Tensor, a: Tensor, b: Tensor, widths: Sequence[int], scale: float) -> Tensor:
    """Add the low-rank term of `lora_linear` to y, in place. Returns `scale·x·Aᵀ`."""
    low = F.linear(x, a).mul_(scale)
    for y_part, low_part, b_part in zip(y.split(widths, 1), low.chunk(len(widths), 1), b.split(widths), strict=True):
        y_part.addmm_(low_part, b_part.T)
    return low


def _onednn_serves(x: Tensor) -> bool:
    # The fused operator has no backward, and gives no gradient instead of failing.
    if torch.is_grad_enabled() or x.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() != "AVX512":  # with AVX2 it is far slower than a separate pass
        return False
    return x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class _Linear(torch.autograd.Function):
    """Accumulates the update in place, and keeps no view of a weight: a view would stop ZeRO-3 from freeing it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        widths: Sequence[int],
        scale: float,
    ) -> Tensor:
        y = F.linear(x, weight, bias)
        low = None if a is None or b is None else add_update(y, x, a, b, widths, scale)
        ctx.weights, ctx.widths, ctx.scale = (weight, a, b), widths, scale
        ctx.save_for_backward(x if weight.requires_grad or a is not None else None, low)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low), (weight, a, b), widths = ctx.saved_tensors, ctx.weights, ctx.widths
        grad_x = grad @ weight if ctx.needs_input_grad[0] else None
        grad_weight = grad.T @ x if ctx.needs_input_grad[1] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grad_a = grad_b = None
        if a is not None:
            parts = list(zip(grad.split(widths, 1), low.chunk(len(widths), 1), b.split(widths), strict=True))
            grad_low = torch.cat([grad_part @ b_part for grad_part, _, b_part in parts], 1).mul_(ctx.scale)
            grad_a = grad_low.T @ x
            grad_b = torch.cat([grad_part.T @ low_part for grad_part, low_part, _ in parts])
            if grad_x is not None:
                grad_x.addmm_(grad_low, a)
        return grad_x, grad_weight, grad_bias, grad_a, grad_b, None, None
