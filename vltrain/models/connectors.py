"""What turns a tower's output into the language model's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vltrain.layers.dropout import DropoutKeys
from vltrain.layers.linear import Linear, LoraRows
from vltrain.layers.mlp import MLP, MLPConfig
from vltrain.layers.norm import Norm, NormConfig
from vltrain.layers.rotary import base_frequencies
from vltrain.models.batch import Grid
from vltrain.models.tower import TowerConfig, patch_coordinates
from vltrain.ops.kernels import kernels_for
from vltrain.ops.layouts import CuSeqlens
from vltrain.parallel.mesh import ALONE, Mesh
from vltrain.parallel.sequence import TensorParallel
from vltrain.parallel.shards import Split
from vltrain.platform.transfer import send


@dataclass(frozen=True)
class MergerConfig:
    """Joins each square of patches into one token: by a linear map alone, or by a norm and an MLP."""

    norm: NormConfig | None = None


@dataclass(frozen=True)
class ResamplerConfig:
    """Sums up each view in a fixed number of tokens, by cross-attention from learned queries."""

    queries: int
    head_size: int
    norm: NormConfig


class _Merge(nn.Module):
    def __init__(self, config: MergerConfig, tower: TowerConfig, width: int, mesh: Mesh, norm_after: bool) -> None:
        super().__init__()
        self.merged_width = tower.width * tower.merge**2
        self.norm_width = self.merged_width if norm_after else tower.width
        self.norm = Norm(config.norm, self.norm_width) if config.norm else None
        self.parallelism = TensorParallel(mesh.tensor if config.norm else ALONE)
        self.project: nn.Module
        if config.norm:
            mlp = MLPConfig(self.merged_width, "gelu", gated=False, bias=True)
            self.project = MLP(mlp, self.merged_width, mesh, width)
        else:
            self.project = Linear(Split(self.merged_width), Split(width), bias=False, lora_target="mlp")

    def forward(self, states: Tensor, lora: LoraRows) -> Tensor:
        if self.norm:
            states = self.norm.of(states.reshape(-1, self.norm_width))
        states = self.parallelism.enter(states.reshape(-1, self.merged_width))
        return self.parallelism.leave(self.project(states, lora))


class Merger(nn.Module):
    def __init__(self, config: MergerConfig, tower: TowerConfig, width: int, mesh: Mesh) -> None:
        super().__init__()
        self.patches_per_token = tower.merge**2
        self.last = _Merge(config, tower, width, mesh, norm_after=False)
        self.taps = nn.ModuleList(_Merge(config, tower, width, mesh, norm_after=True) for _ in tower.taps)

    def forward(self, states: Tensor, grids: Sequence[Grid], dropout: DropoutKeys | None = None) -> Tensor:
        merges = [self.last, *self.taps]
        lora = DropoutKeys(dropout.keys[:: self.patches_per_token].contiguous()) if dropout else ()
        slabs = states.chunk(len(merges), 1)
        return torch.cat([merge(slab, lora) for merge, slab in zip(merges, slabs, strict=True)], 1)


class Resampler(nn.Module):
    def __init__(self, config: ResamplerConfig, tower: TowerConfig, width: int, mesh: Mesh) -> None:
        super().__init__()
        self.head_size, self.width = config.head_size, width
        whole = Split(width)
        heads = Split(width, mesh.tensor if width // config.head_size % mesh.tensor.size == 0 else ALONE)
        self.parallelism = TensorParallel(heads.group)
        self.queries = nn.Parameter(torch.empty(config.queries, width))
        self.widen = Linear(Split(tower.width), whole, False, "mlp") if tower.width != width else None
        self.query_norm, self.state_norm, self.output_norm = (Norm(config.norm, width) for _ in range(3))
        self.q, self.k, self.v = (Linear(whole, heads, bias=True) for _ in range(3))
        self.output = Linear(heads, whole, bias=True)
        self.project = Linear(whole, whole, bias=False)

    def forward(self, states: Tensor, grids: Sequence[Grid], dropout: DropoutKeys | None = None) -> Tensor:
        states = self.state_norm.of(self.widen(states, dropout or ()) if self.widen else states)
        positions = torch.cat([self._position_encoding(grid, states.device) for grid in grids]).to(states.dtype)
        queries, states = self.parallelism.enter(self.query_norm.of(self.queries)), self.parallelism.enter(states)
        q, k, v = (
            projected.unflatten(1, (-1, self.head_size))
            for projected in (self.q(queries), self.k(states + positions), self.v(states))
        )
        cu_seqlens = CuSeqlens.of([len(q)] * len(grids), q.device), CuSeqlens.of(list(map(math.prod, grids)), q.device)
        summaries = kernels_for(q).attention(
            q.repeat(len(grids), 1, 1), k, v, *cu_seqlens, False, self.head_size**-0.5, None
        )
        return self.project(self.output_norm.of(self.parallelism.leave(self.output(summaries.flatten(1)))))

    def _position_encoding(self, grid: Grid, device: torch.device) -> Tensor:
        coordinates = send(patch_coordinates(grid, 1), device)
        y, x = coordinates[..., None] * send(base_frequencies(10000.0, self.width // 2), device)
        return torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], 1)
