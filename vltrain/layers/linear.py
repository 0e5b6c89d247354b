"""Linear layers that are whole, or divided by output (column-parallel) or by input (row-parallel)."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vltrain.errors import UserError
from vltrain.layers.dropout import DropoutKeys, seed_of
from vltrain.ops.kernels import kernels_for
from vltrain.ops.linear import Factors, Weight, linear, matrix_of, mixed_linear
from vltrain.ops.lora.dora import Gains, dropped_dora, inverse_norms, rescale, squared_norms
from vltrain.ops.lora.dropout import Dropout
from vltrain.ops.quantised import Quantised
from vltrain.ops.quantised_linear import quantise_inputs
from vltrain.parallel.collectives import all_reduce, sum_gradients
from vltrain.parallel.shards import Shard, Split, sum_copies

LORA_PARAMETERS = ("lora_a", "lora_b", "lora_magnitude")


class Lora(NamedTuple):
    """Each group of parts has its own rows of A, named after its first part. A part in no group gets no update."""

    groups: Sequence[Sequence[str]]  # in the layer's order
    rank: int
    scales: Sequence[float]  # one for each group
    dropout: float = 0.0
    dora: bool = False


Adapters = Sequence[tuple[slice, Mapping[nn.Module, Any]]]
"""For a batch that mixes adapters: runs of its rows, each with its adapter's own layers, by the base's."""

LoraRows = Adapters | DropoutKeys
"""What LoRA must know of a batch's rows: their adapters in serving, or their keys in training with dropout."""


class Linear(nn.Module):
    """One matmul for one or several named projections of the same input, with optional LoRA factors.

    A row-parallel one gives this rank's part of a sum. The caller does the collectives, with `parallel.sequence`.
    """

    bias: nn.Parameter | None
    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None
    lora_magnitude: nn.Parameter | None

    def __init__(
        self,
        inputs: Split,
        outputs: Split | Mapping[str, Split],
        bias: bool,
        lora_target: str | None = None,
        experts: Split | None = None,
    ) -> None:
        super().__init__()
        self.inputs, self.experts = inputs, experts
        self.outputs = {"": outputs} if isinstance(outputs, Split) else dict(outputs)
        self.output_split = next(iter(self.outputs.values()))  # fused parts share their group and copies
        self.lora_target = lora_target
        self.lora: Lora | None = None
        self.lora_widths: tuple[int, ...] = ()
        self.lora_is_active = True
        self.path = ""  # in its model, which gives its dropout masks of their own
        self._gains: Gains | None = None
        width = sum(split.local for split in self.outputs.values())
        stack = [experts.local] if experts else []
        self.shape = (*stack, width, inputs.local)
        self.weight = nn.Parameter(torch.empty(self.shape))
        self.quantised: Quantised | None = None  # in place of the weight
        self.register_parameter("bias", nn.Parameter(torch.empty(width)) if bias else None)
        for name in LORA_PARAMETERS:
            self.register_parameter(name, None)
        self.shards = {"weight": Shard(-2, self.outputs, inputs, experts), "bias": Shard(-1, self.outputs)}

    def hold_quantised(self, weight: Quantised) -> None:
        """It is no parameter, so neither an optimizer nor DeepSpeed ever sees it."""
        self.register_parameter("weight", None)
        if weight.inputs and self.inputs.step % (weight.inputs.group or 1):
            raise UserError(
                f"the checkpoint quantises inputs in groups of {weight.inputs.group}, but a rank has "
                f"{self.inputs.step} of a layer's. Use another tensor-parallel size."
            )
        self.quantised = weight

    def add_lora(self, lora: Lora) -> None:
        """Factors without values yet. B and DoRA's magnitude have rows only for the parts in the groups."""
        if lora.dora and self.experts:
            raise UserError(
                "DoRA can't adapt stacked experts, as PEFT has none for them. Leave them out of the targets."
            )
        self.lora, groups, rank = lora, lora.groups, lora.rank
        *stack, width, inputs = self.shape
        adapted = {part: self.outputs[part] for parts in groups for part in parts}
        starts = dict(
            zip(self.outputs, accumulate((each.local for each in self.outputs.values()), initial=0), strict=False)
        )
        # To the kernels, a part in no group is more columns of a neighbour, with zeros in B.
        self.lora_widths = tuple(b - a for a, b in pairwise([0, *(starts[parts[0]] for parts in groups[1:]), width]))
        rows = sum(split.local for split in adapted.values())
        self.lora_a = nn.Parameter(torch.empty(*stack, len(groups) * rank, inputs, device="meta"))
        self.lora_b = nn.Parameter(torch.empty(*stack, rows, rank, device="meta"))
        self.lora_magnitude = nn.Parameter(torch.empty(rows, device="meta")) if lora.dora else None
        self.shards["lora_a"] = Shard(-2, {parts[0]: Split(rank) for parts in groups}, self.inputs, self.experts)
        self.shards["lora_b"] = Shard(-2, adapted, None, self.experts)
        self.shards["lora_magnitude"] = Shard(-1, adapted)
        # The same in every layout, however projections are fused.
        parent, _, name = self.path.rpartition(".")
        self._dropout_seeds = [seed_of(parent, parts[0] or name) for parts in groups]

    def initial_magnitude(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        """The norms of this rank's rows, in float32. `weight` has them whole, even if the layer is row-parallel."""
        like = weight.scales.new_empty(0, dtype=dtype) if isinstance(weight, Quantised) else weight
        norms = torch.linalg.vector_norm(matrix_of(kernels_for(like), weight, dtype), dim=1, dtype=torch.float32)
        by_part = dict(zip(self.outputs, norms.split([split.local for split in self.outputs.values()]), strict=True))
        return torch.cat([by_part[part] for part in self.shards["lora_b"].parts])

    def merged(self, weight: Tensor, a: Tensor, b: Tensor, magnitude: Tensor | None = None) -> Tensor:
        """The whole weight with its LoRA update added and DoRA's `magnitude` applied, in float32."""
        a, b, widths, scale, _ = self._factors(a.float(), b.float())
        factors = zip(b.split(widths, -2), a.chunk(len(widths), -2), strict=True)
        merged = torch.cat([b_part @ a_part for b_part, a_part in factors], -2).mul_(scale).add_(weight)
        if self.lora_magnitude is None:
            return merged
        assert magnitude is not None
        return merged.mul_(self._gains_of(magnitude, torch.linalg.vector_norm(merged, dim=1).square_()).gains[:, None])

    def _widened(self, values: Tensor, dim: int, fill: float) -> Tensor:
        """From rows for the parts that LoRA adapts to rows for all."""
        adapted, shape = self.shards["lora_b"].parts, list(values.shape)
        if len(adapted) == len(self.outputs):
            return values
        by_part = dict(zip(adapted, values.split([split.local for split in adapted.values()], dim), strict=True))
        for part in self.outputs.keys() - adapted.keys():
            shape[dim] = self.outputs[part].local
            by_part[part] = values.new_full(shape, fill)
        return torch.cat([by_part[part] for part in self.outputs], dim)

    def _factors(self, a: Tensor, b: Tensor, keys: Tensor | None = None) -> Factors:
        assert self.lora
        b, scales, dropout = self._widened(b, -2, 0.0), self.lora.scales, None
        scale = scales[0]
        if len(set(scales)) > 1:  # the kernels take only one
            each_b = b.split(self.lora_widths, -2)
            b, scale = torch.cat([own * by for own, by in zip(each_b, scales, strict=True)], -2), 1.0
        if keys is not None and self.lora.dropout:
            dropout = Dropout(self.lora.dropout, keys, self._dropout_seeds, self.inputs.start)
        return Factors(a, b, self.lora_widths, scale if self.lora_is_active else 0.0, dropout)

    def _summed(self, parameter: Tensor) -> Tensor:
        """With a row for each output. Ranks that hold the same rows each see only part of their gradient."""
        return sum_copies(sum_gradients(parameter, self.inputs.group), self.output_split)

    def lora_factors(self, keys: Tensor | None = None) -> Factors | None:
        """With dropout, if there are `keys` for the rows."""
        if (a := self.lora_a) is None or (b := self.lora_b) is None:
            return None
        summed_b = self._summed(b)
        return self._factors(sum_gradients(a, self.output_split.group), summed_b, keys)

    def factors_in(self, adapters: Adapters) -> list[tuple[slice, Factors]]:
        return [(rows, own) for rows, layers in adapters if self in layers and (own := layers[self].lora_factors())]

    def _gains_of(self, magnitude: Tensor, squares: Tensor) -> Gains:
        inverse = inverse_norms(squares)
        is_adapted = self._widened(torch.ones_like(magnitude, dtype=torch.bool), 0, False)
        return Gains((self._widened(magnitude, 0, 0.0) * inverse).where(is_adapted, 1), inverse)

    def dora_gains(self) -> Gains | None:
        """They are kept until `forget_gains`. The ranks of a row-parallel layer must first ask for them together."""
        if self.lora_magnitude is None or not self.lora_is_active:
            return None
        if self._gains is None:
            assert self.lora_a is not None and self.lora_b is not None
            with torch.no_grad():
                squares = squared_norms(self.quantised or self.weight, self._factors(self.lora_a, self.lora_b))
                self._gains = self._gains_of(self.lora_magnitude, all_reduce(squares, self.inputs.group))
        return self._gains

    def forget_gains(self) -> None:
        """After the weight, a factor or the magnitude has changed."""
        self._gains = None

    def forward(self, x: Tensor, lora: LoraRows = (), is_used: bool = True) -> Tensor:
        """x: [T, in]. A result that `is_used` by nothing is not computed."""
        keys, adapters = (lora.keys, ()) if isinstance(lora, DropoutKeys) else (None, lora)
        bias = None if self.bias is None else sum_copies(self.bias, self.output_split)
        if bias is not None and self.inputs.group.rank > 0:
            bias = bias - bias.detach()  # it enters the sum once, but every rank's copy needs its gradient
        weight: Weight = self.quantised or sum_copies(self.weight, self.output_split)
        quantised_x, factors = quantise_inputs(x, self.quantised, self.inputs.group), self.lora_factors(keys)
        gains, magnitude = self.dora_gains(), None
        if gains and self.lora_magnitude is not None and self.lora_magnitude.requires_grad:
            magnitude = self._widened(self._summed(self.lora_magnitude), 0, 0.0)
        if gains and factors and factors.dropout:
            return dropped_dora(x, weight, bias, factors, magnitude, gains)
        if quantised_x is x and not adapters:
            y = linear(x, weight, bias, factors, is_used or bool(gains))  # the magnitude's gradient needs the result
        else:
            runs = [(slice(None), factors)] if factors else self.factors_in(adapters)
            y = mixed_linear(x, quantised_x, weight, bias, runs)
        for rows, layers in adapters:
            if self in layers and (own := layers[self].dora_gains()):
                y[rows] = rescale(y[rows], bias, None, own)
        return rescale(y, bias, magnitude, gains) if gains else y
