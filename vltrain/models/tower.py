"""The packed vision transformer of every family."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor, nn

from vltrain.layers.block import Block, BlockConfig
from vltrain.layers.contexts import PackedContext
from vltrain.layers.dropout import DropoutKeys
from vltrain.layers.embedding import Embedding
from vltrain.layers.linear import Linear
from vltrain.layers.norm import Norm
from vltrain.models.batch import Grid
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.parallel.sequence import parallelism_for
from vltrain.parallel.shards import Split
from vltrain.platform.transfer import send


@dataclass(frozen=True)
class PositionTable:
    """A learned square of positions, stretched over each view."""

    side: int
    # (patches along an axis, side) -> the table lines that each patch mixes, and their weights; both [patches, k]
    lookup: Callable[[int, int], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class TowerConfig:
    width: int
    depth: int
    block: BlockConfig
    patch_shape: tuple[int, ...]  # of the published convolution's kernel
    patch_bias: bool
    merge: int  # patches arrive in squares of this side, so that a connector joins them by reshaping
    table: PositionTable | None = None
    final_norm: bool = False
    window: int | None = None  # in patches
    unwindowed_layers: tuple[int, ...] = ()
    taps: tuple[int, ...] = ()  # layers whose output also goes to the connector


def patch_coordinates(grid: Grid, merge: int) -> Tensor:
    """[2, P]: each patch's row and column, in the order in which patches arrive."""
    rows_and_columns = torch.stack(torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij"))
    return rearrange(rows_and_columns, "n (h a) (w b) -> n (h w a b)", a=merge, b=merge)


class Tower(nn.Module):
    def __init__(self, config: TowerConfig, mesh: Mesh) -> None:
        super().__init__()
        self.config = config
        if mesh.tensor.size not in config.block.mixer.tensor_parallel_sizes():
            mesh = SINGLE  # every rank then holds the whole tower
        self.group = mesh.tensor
        self.patch = Linear(Split(math.prod(config.patch_shape)), Split(config.width), config.patch_bias)
        if config.table:
            self.table = Embedding(Split(config.table.side**2), config.width)
        self.layers = nn.ModuleList(Block(config.block, config.width, index, mesh) for index in range(config.depth))
        if config.final_norm:
            self.norm = Norm(config.block.norm, config.width)

    def forward(
        self, patches: Tensor, grids: Sequence[Grid], recompute: int = 0, dropout: DropoutKeys | None = None
    ) -> Tensor:
        """patches: [P, values per patch]. Returns [P, width · (1 + taps)], the last layer's output first."""
        config, device = self.config, patches.device
        coordinates = [patch_coordinates(grid, config.merge) for grid in grids]
        x = self.patch(patches)
        if config.table:
            lines, weights = _table_lines(config.table, grids, coordinates)
            x = x + (self.table(send(lines, device)) * send(weights, device)[..., None]).sum(1).to(x.dtype)
        positions = torch.cat(coordinates, 1)
        whole = windowed = PackedContext([rows * columns for rows, columns in grids], causal=False)
        if config.window:
            order, lengths = _window_order(config.window, grids, coordinates)
            x, positions = x.index_select(0, send(order, device)), positions[:, order]
            windowed = PackedContext(lengths, causal=False)
        rotary = config.block.rotary
        rotation = rotary.at(send(positions, device)) if rotary else None
        parallelism, tapped = parallelism_for(x, self.group), []
        x = parallelism.divide(x)
        for index, block in enumerate(self.layers):
            context = whole if index in config.unwindowed_layers else windowed
            x, _ = block(x, parallelism, rotation, context, dropout or (), index < recompute)
            if index in config.taps:
                tapped.append(x)
        x = self.norm.of(x, parallelism.divided_over) if config.final_norm else x
        x = parallelism.join(torch.cat([x, *tapped], 1) if tapped else x)
        return x.index_select(0, send(order.argsort(), device)) if config.window else x


def _table_lines(table: PositionTable, grids: Sequence[Grid], coordinates: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    lines, weights = [], []
    for (rows, columns), (y, x) in zip(grids, coordinates, strict=True):
        (y_lines, y_weights), (x_lines, x_weights) = table.lookup(rows, table.side), table.lookup(columns, table.side)
        lines.append((y_lines[y, :, None] * table.side + x_lines[x, None]).flatten(1))
        weights.append((y_weights[y, :, None] * x_weights[x, None]).flatten(1))
    return torch.cat(lines), torch.cat(weights)


def _window_order(window: int, grids: Sequence[Grid], coordinates: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """The permutation that brings each window's patches together, and the windows' sizes."""
    window_ids, first = [], 0
    for (rows, columns), (y, x) in zip(grids, coordinates, strict=True):
        window_ids.append(first + y // window * columns + x // window)
        first += rows * columns
    sorted_ids, order = torch.cat(window_ids).sort(stable=True)
    return order, sorted_ids.unique_consecutive(return_counts=True)[1].tolist()
