"""Linear layers that are whole, or divided by output (column-parallel) or by input (row-parallel)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from vltrain.ops.linear import ACTIVATIONS, linear, lora_linear
from vltrain.parallel.collectives import sum_gradients, sum_outputs
from vltrain.parallel.shards import Shard, Split, sum_copies


class Linear(nn.Module):
    """One matmul for one or several named projections of the same input, with optional LoRA factors."""

    bias: nn.Parameter | None
    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None

    def __init__(
        self,
        inputs: Split,
        outputs: Split | Mapping[str, Split],
        bias: bool,
        lora_target: str | None = None,
        stack: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = {"": outputs} if isinstance(outputs, Split) else dict(outputs)
        self.output_split = next(iter(self.outputs.values()))  # fused parts share their group and copies
        self.lora_target = lora_target
        self.lora_widths: tuple[int, ...] = ()
        self.lora_scale = 0.0
        width = sum(split.local for split in self.outputs.values())
        self.weight = nn.Parameter(torch.empty(*stack, width, inputs.local))
        self.register_parameter("bias", nn.Parameter(torch.empty(width)) if bias else None)
        self.register_parameter("lora_a", None)
        self.register_parameter("lora_b", None)
        by_input, by_output = Shard(-1, {"": inputs}), Shard(-2, self.outputs)
        self.shards = {
            "weight": by_input if inputs.group.size > 1 else by_output,
            "bias": Shard(-1, self.outputs),
            "lora_a": by_input,
            "lora_b": by_output,
        }

    def add_lora(self, a: Tensor, widths: Sequence[int], scale: float) -> None:
        """Start from the whole factor `a` [len(widths) * rank, in] and a zero B. See `ops.linear.lora_linear`."""
        self.lora_widths, self.lora_scale = tuple(widths), scale
        self.lora_a = nn.Parameter(self.inputs.take(a, -1).to(self.weight))
        self.lora_b = nn.Parameter(self.weight.new_zeros(*self.weight.shape[:-1], a.shape[-2] // len(widths)))

    def merged(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """This rank's weight with its LoRA update added, in float32."""
        factors = zip(b.float().split(self.lora_widths, -2), a.float().chunk(len(self.lora_widths), -2), strict=True)
        return torch.cat([b_part @ a_part for b_part, a_part in factors], -2).mul_(self.lora_scale).add_(weight)

    def lora_factors(self) -> tuple[Tensor, Tensor] | None:
        if self.lora_a is None or self.lora_b is None:
            return None
        # The factor on the undivided side is the same on every rank, but each sees only part of its gradient.
        a = sum_gradients(self.lora_a, self.output_split.group)
        return a, sum_copies(sum_gradients(self.lora_b, self.inputs.group), self.output_split)

    def forward(self, x: Tensor, activation: str | None = None) -> Tensor:
        """x: [T, in]."""
        if self.inputs.group.size > 1:
            y = sum_outputs(self._product(x, None, None), self.inputs.group)
            return y if self.bias is None else y + self.bias
        bias = None if self.bias is None else sum_copies(self.bias, self.output_split)
        return self._product(sum_gradients(x, self.output_split.group), bias, activation)

    def _product(self, x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        weight = sum_copies(self.weight, self.output_split)
        if (factors := self.lora_factors()) is None:
            return linear(x, weight, bias, activation)
        y = lora_linear(x, weight, bias, *factors, self.lora_widths, self.lora_scale)
        return ACTIVATIONS[activation](y) if activation else y
