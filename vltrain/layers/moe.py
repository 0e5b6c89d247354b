"""The MoE (mixture-of-experts) layer: stacked experts, and no token dropped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltrain.errors import UserError
from vltrain.layers.dropout import DropoutKeys
from vltrain.layers.linear import Linear, LoraRows
from vltrain.layers.mlp import MLP, MLPConfig
from vltrain.ops.experts import ByExpert, grouped_linear, grouped_update, route
from vltrain.ops.quantised_linear import quantise_inputs
from vltrain.ops.rowwise import activate
from vltrain.parallel.collectives import share_gradient
from vltrain.parallel.dispatch import Dispatch, OwnShare
from vltrain.parallel.mesh import ALONE, Mesh
from vltrain.parallel.shards import Split
from vltrain.platform.transfer import send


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


class ExpertLinear(Linear):
    """A linear layer for each of this rank's experts."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        by_expert: ByExpert,
        lora: LoraRows,
        tags: Tensor | None,
        spreads: bool,
        row_weights: Tensor | None = None,
        is_used: bool = True,
    ) -> Tensor:
        """It either `spreads` each token to its experts' rows first, or weights and combines those rows afterwards.

        `tags` has each row's dropout key, or else its token's place in the batch, which mixed adapters need.
        """
        keys, adapters = (tags, ()) if isinstance(lora, DropoutKeys) else (None, lora)
        weight, factors, ends = self.quantised or self.weight, self.lora_factors(keys), by_expert.ends
        if not adapters and row_weights is None and not (self.quantised and self.quantised.inputs):
            spread, combine = (by_expert, None) if spreads else (None, by_expert)
            return grouped_linear(x, weight, ends, factors, spread, combine, is_used)
        x = by_expert.spread(x) if spreads else x
        y = grouped_linear(quantise_inputs(x, self.quantised, self.inputs.group, ends), weight, ends)
        if factors:
            y += grouped_update(x, factors, ends)
        for rows, own in self.factors_in(adapters):
            assert tags is not None
            y += grouped_update(x, own, ends).where(((tags >= rows.start) & (tags < rows.stop))[:, None], 0)
        return y if spreads else by_expert.combine(y if row_weights is None else y.mul_(row_weights))


class MoE(nn.Module):
    """Tensor parallelism divides every expert's inner width, and expert parallelism divides the experts themselves.

    Like an MLP, it gives this tensor-parallel rank's part of a sum.
    """

    def __init__(self, config: MoEConfig, width: int, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.group = config, mesh.tensor
        self.dispatch = OwnShare if mesh.whole_experts else Dispatch
        self.experts = experts = Split(config.experts, mesh.tensor if mesh.whole_experts else mesh.expert)
        whole, inner = Split(width), Split(config.inner, ALONE if mesh.whole_experts else mesh.tensor, aligned=True)
        # Each tensor-parallel rank has a copy of the gates, and sees only part of their gradient.
        self.router = Linear(whole, Split(config.experts, self.group, copies=self.group.size), bias=False)
        self.expert_up = ExpertLinear(whole, {"expert_gate": inner, "expert_up": inner}, False, "experts", experts)
        self.expert_down = ExpertLinear(inner, whole, False, "experts", experts)
        if config.shared:
            self.shared = MLP(config.shared, width, mesh)
            self.shared_gate = Linear(whole, Split(1, self.group, copies=self.group.size), bias=False)

    def forward(self, x: Tensor, lora: LoraRows = (), is_used: bool = True) -> tuple[Tensor, Routing]:
        config, experts = self.config, self.experts
        probabilities, chosen, weights, by_expert = route(
            self.router(x, lora), config.top_k, config.renormalise, experts.local * experts.slices
        )
        if isinstance(lora, DropoutKeys):
            drops = any(each.lora and each.lora.dropout for each in (self.expert_up, self.expert_down))
            tags = lora.of_choices(chosen)[by_expert.order] if drops else None
        else:
            tags = by_expert.order // config.top_k if lora else None
        if experts.group.size == 1:
            y = self._run_experts(x, by_expert, weights, lora, tags, is_used)
        else:
            # Each row that arrives is like a token that chose one expert.
            dispatch = self.dispatch(by_expert.ends, experts)
            arrived = ByExpert.of(dispatch.arrivals[:, None], experts.local, by_expert.kernels)
            rows, weights = dispatch.send(by_expert.spread(x)), arrived.spread(dispatch.send(weights))
            tags = None if tags is None else dispatch.send(tags)[arrived.order]
            y = by_expert.combine(dispatch.send_back(self._run_experts(rows, arrived, weights, lora, tags, is_used)))
        if config.shared:
            y = y.addcmul(F.sigmoid(self.shared_gate(x, lora)), self.shared(x, lora))
        return y, Routing(share_gradient(probabilities, self.group), chosen)

    def _run_experts(
        self, x: Tensor, by_expert: ByExpert, weights: Tensor, lora: LoraRows, tags: Tensor | None, is_used: bool
    ) -> Tensor:
        # Weighting before the last matmul touches the narrow inner width and keeps no expert output for backward.
        # But a fixed scale for that matmul's inputs was calibrated on unweighted ones.
        down = self.expert_down
        is_late = down.quantised is not None and down.quantised.input_scales is not None
        rows = self.expert_up(x, by_expert, lora, tags, True)
        rows = activate(rows, self.config.activation, True, None if is_late else weights)
        return down(rows, by_expert, lora, tags, False, weights if is_late else None, is_used)


class Balance(NamedTuple):
    loss: Tensor
    expert_tokens: Tensor  # [layers, experts], float32


def balance(routings: Sequence[Routing], lengths: Sequence[int]) -> Balance:
    """The loss is the sum over the packed records of `experts · Σₑ fₑ·pₑ`, averaged over the layers.

    fₑ is the share of a record's tokens that chose expert e, and pₑ its mean probability. Even routing scores top_k.
    """
    first, layers, records = routings[0].probabilities, len(routings), len(lengths)
    experts, device = first.shape[1], first.device
    record_of = send(np.repeat(np.arange(records), lengths), device)
    # [records, T]. A matmul with it averages each record, in one launch and with no copy of the probabilities.
    means = (record_of == torch.arange(records, device=device)[:, None]).float()
    means /= (sizes := means.sum(1, keepdim=True))
    cells = torch.stack([routing.chosen for routing in routings]).add_(record_of[:, None] * experts).flatten(1)
    # Sums of ones are exact, in whatever order they are made.
    counts = first.new_zeros(layers, records * experts).scatter_add_(1, cells, first.new_ones(1).expand(cells.shape))
    counts = counts.view(layers, records, experts)
    probabilities = torch.stack([means @ routing.probabilities for routing in routings])
    return Balance((probabilities * (counts / sizes)).sum() * (experts / layers), counts.sum(1))
