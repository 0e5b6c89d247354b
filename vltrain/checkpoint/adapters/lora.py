"""Give a model's projections LoRA factors: one pair for each published projection, as PEFT has them."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import cast

import torch
from torch import Tensor

from vltrain.checkpoint.adapters.targets import Projection, projections, targeted
from vltrain.checkpoint.adapters.token_rows import published_rows
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.names import SCORE_HEAD, part_path, published_name
from vltrain.layers.linear import Linear, Lora
from vltrain.layers.token_rows import TokenRows
from vltrain.models.family import Family
from vltrain.models.model import Model
from vltrain.parallel.mesh import SINGLE

MAGNITUDE = "lora_magnitude_vector"  # DoRA's, in an adapter's file


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    targets: Collection[str]
    seed: int
    dropout: float = 0.0
    rslora: bool = False
    dora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    modules_to_save: Collection[str] = ()
    base_model: str | None = None  # what the adapter calls its base

    def rank_of(self, projection: Projection) -> int:
        return int(projection.value_in(self.rank_pattern, self.rank))

    def scale_of(self, projection: Projection) -> float:
        return projection.value_in(self.alpha_pattern, self.alpha) / divisor(self.rank_of(projection), self.rslora)


def divisor(rank: int, rslora: bool) -> float:
    """The update is scaled by alpha over this."""
    return rank**0.5 if rslora else rank


def alpha_of(scale: float, rank: int, rslora: bool) -> float:
    """Rounded, so that a whole number comes back as one."""
    return float(f"{scale * divisor(rank, rslora):.12g}")


def attach_lora(model: Model, component: str, family: Family, settings: LoraSettings) -> None:
    """Fused projections get the largest of their ranks. What one has no use for is zero, and so gets no gradient."""
    chosen = targeted(projections(model, family), component, settings.targets)
    ranks = defaultdict[str, int](int)
    for each in chosen:
        ranks[_fusable(each)] = max(ranks[_fusable(each)], settings.rank_of(each))
    for path, group in groupby(chosen, key=lambda each: each.path):
        own = list(group)
        groups, scales = [list(each.parts) for each in own], tuple(map(settings.scale_of, own))
        lora = Lora(groups, ranks[_fusable(own[0])], scales, settings.dropout, settings.dora)
        cast(Linear, model.get_submodule(path)).add_lora(lora)


def _fusable(projection: Projection) -> str:
    """The layout decides which of attention's projections are fused, and a checkpoint must suit every layout."""
    return projection.path.rpartition(".")[0] if projection.kind == "attention" else projection.path


def tuned_projections(model: Model, family: Family) -> list[Projection]:
    tuned = {(path, tuple(parts)) for path, linear in model.linears() if linear.lora for parts in linear.lora.groups}
    return [each for each in projections(model, family) if (each.path, each.parts) in tuned]


@dataclass(frozen=True)
class InitialValues:
    """This rank's share of each parameter before training: published, or a new head or factor. B starts at zero."""

    model: Model
    weights: Weights
    settings: LoraSettings
    dtype: torch.dtype
    device: torch.device
    quantisation: str | None = None  # that the `weights` were opened with

    def __call__(self, parameter: str) -> Tensor:
        weights, dtype, device = self.weights, self.dtype, self.device
        path, _, leaf = parameter.rpartition(".")
        module, shape = self.model.get_submodule(path), self.model.get_parameter(parameter).shape
        if path == SCORE_HEAD and weights.folder.has_new_head:
            # Small, since the last norm's gains can be large. Zero would leave the first step without a gradient.
            return (_uniform(shape, self.settings.seed, parameter) * shape[-1] ** -0.5).to(device, dtype)
        if isinstance(module, TokenRows):
            return published_rows(weights, f"{path.removesuffix('.rows')}.weight", module.tokens, dtype).to(device)
        if isinstance(module, Linear) and leaf == "lora_magnitude":
            whole_rows = self._undivided if module.inputs.group.size > 1 else weights
            return module.initial_magnitude(whole_rows.held(f"{path}.weight", dtype, device), dtype).to(dtype)
        if leaf not in ("lora_a", "lora_b"):
            return weights.parameter(parameter, dtype, device)
        value = torch.zeros(shape, dtype=dtype, device=device)
        for placement in self.model.placements(parameter) if leaf == "lora_a" else ():
            part, (*experts, _, inputs) = part_path(path, placement.part), placement.shape
            name, rank = published_name(weights.folder.family.layouts[0], f"{part}.weight"), self._ranks[part]
            whole = torch.zeros(placement.shape)
            whole[..., :rank, :] = _uniform((*experts, rank, inputs), self.settings.seed, name)
            value[placement.in_local.slices] = whole[placement.in_whole.slices]
        return value

    @cached_property
    def _ranks(self) -> dict[str, int]:
        tuned = tuned_projections(self.model, self.weights.folder.family)
        return {part_path(each.path, each.parts[0]): self.settings.rank_of(each) for each in tuned}

    @cached_property
    def _undivided(self) -> Weights:
        return Weights(self.weights.folder, SINGLE, self.quantisation)


def _uniform(shape: tuple[int, ...], seed: int, name: str) -> torch.Tensor:
    """PEFT's distribution, drawn from the seed and the name alone, so that no layout changes it."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
    bound = shape[-1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
