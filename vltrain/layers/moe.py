"""The mixture-of-experts layer: stacked experts, and no token dropped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltrain.errors import UserError
from vltrain.layers.linear import Adapters, Linear
from vltrain.layers.mlp import MLP, MLPConfig
from vltrain.ops.experts import ByExpert, choose_experts, grouped_linear
from vltrain.ops.kernels import kernels_for
from vltrain.ops.quantised_linear import rounded_inputs
from vltrain.ops.rowwise import activate
from vltrain.parallel.collectives import share_gradient
from vltrain.parallel.dispatch import Dispatch, OwnShare
from vltrain.parallel.mesh import ALONE, Mesh
from vltrain.parallel.shards import Split


@dataclass(frozen=True)
class MoEConfig:
    experts: int
    top_k: int
    inner: int
    activation: str
    renormalise: bool
    shared: MLPConfig | None = None

    def __post_init__(self) -> None:
        if self.experts and not 1 <= self.top_k <= self.experts:
            raise UserError(f"num_experts_per_tok = {self.top_k} must be between 1 and the {self.experts} experts.")


class Routing(NamedTuple):
    """What one layer's router decided."""

    probabilities: Tensor  # [T, experts], float32
    chosen: Tensor  # [T, top_k]

    def choices(self) -> Tensor:
        """[T, experts]: 1 where the token went."""
        return torch.zeros_like(self.probabilities).scatter_(1, self.chosen, 1.0)


class ExpertLinear(Linear):
    """A linear layer for each of this rank's experts."""

    def forward(self, x: Tensor, ends: Tensor, tokens: Tensor | None, adapters: Adapters) -> Tensor:  # type: ignore[override]
        """`tokens` is each row's place in the batch, which `adapters` need."""
        y = grouped_linear(
            rounded_inputs(x, self.quantised, self.inputs.group, ends), self.quantised or self.weight, ends
        )
        for rows, twin in self.twins_in(adapters):
            assert tokens is not None and isinstance(twin, ExpertLinear)
            y += twin.update(x, ends).where(((tokens >= rows.start) & (tokens < rows.stop))[:, None], 0)
        return y if self.lora is None else y.add_(self.update(x, ends))

    def update(self, x: Tensor, ends: Tensor) -> Tensor:
        a, b = cast(tuple[Tensor, Tensor], self.lora_factors())
        low = grouped_linear(x, a, ends) * self.lora_scale
        parts = zip(low.chunk(len(self.lora_widths), 1), b.split(self.lora_widths, 1), strict=True)
        updates = [grouped_linear(low_part, b_part, ends) for low_part, b_part in parts]
        return torch.cat(updates, 1) if updates[1:] else updates[0]


class MoE(nn.Module):
    """Tensor parallelism divides every expert's inner width, and expert parallelism divides the experts themselves.

    Like an MLP, it gives this tensor-parallel rank's part of a sum.
    """

    def __init__(self, config: MoEConfig, width: int, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.group = config, mesh.tensor
        self.dispatch = OwnShare if mesh.whole_experts else Dispatch
        self.experts = experts = Split(config.experts, mesh.tensor if mesh.whole_experts else mesh.expert)
        whole, inner = Split(width), Split(config.inner, ALONE if mesh.whole_experts else mesh.tensor)
        # Each tensor-parallel rank has a copy of the gates, and sees only part of their gradient.
        self.router = Linear(whole, Split(config.experts, self.group, copies=self.group.size), bias=False)
        self.expert_up = ExpertLinear(whole, {"expert_gate": inner, "expert_up": inner}, False, "experts", experts)
        self.expert_down = ExpertLinear(inner, whole, False, "experts", experts)
        if config.shared:
            self.shared = MLP(config.shared, width, mesh)
            self.shared_gate = Linear(whole, Split(1, self.group, copies=self.group.size), bias=False)

    def forward(self, x: Tensor, adapters: Adapters = ()) -> tuple[Tensor, Routing]:
        config = self.config
        probabilities, weights, chosen = choose_experts(self.router(x, adapters), config.top_k, config.renormalise)
        by_expert = ByExpert.of(chosen, self.experts.local * self.experts.slices, kernels_for(x))
        dispatch = self.dispatch(by_expert.ends, self.experts)
        rows = dispatch.send(by_expert.spread(x))
        tokens = dispatch.send(by_expert.order // config.top_k) if adapters else None
        # Weighting before the last matmul touches the narrow inner width and keeps no expert output for backward.
        row_weights = dispatch.send(by_expert.sort(weights))
        # But a fixed scale for that matmul's inputs was calibrated on unweighted ones.
        is_late = self.expert_down.quantised is not None and self.expert_down.quantised.input_scales is not None
        rows = self.expert_up(rows, dispatch.ends, tokens, adapters)
        rows = activate(rows, config.activation, True, None if is_late else row_weights)
        rows = self.expert_down(rows, dispatch.ends, tokens, adapters)
        y = by_expert.combine(dispatch.send_back(rows.mul_(row_weights) if is_late else rows))
        if config.shared:
            y = y + F.sigmoid(self.shared_gate(x, adapters)) * self.shared(x, adapters)
        return y, Routing(share_gradient(probabilities, self.group), chosen)


def balancing_loss(routings: Sequence[Routing], lengths: Sequence[int]) -> Tensor:
    """The sum over the packed records of `experts · Σₑ fₑ·pₑ`, averaged over the layers.

    fₑ is the share of a record's tokens that chose expert e, and pₑ its mean probability. Even routing scores top_k.
    """
    probabilities = torch.stack([routing.probabilities for routing in routings], 1).split(list(lengths))
    choices = torch.stack([routing.choices() for routing in routings], 1).split(list(lengths))
    products = torch.stack([p.mean(0) * f.mean(0) for p, f in zip(probabilities, choices, strict=True)])
    return products.mean(1).sum() * products.shape[-1]
