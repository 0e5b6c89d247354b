"""LayerNorm and RMSNorm."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltrain.ops.rowwise import add, add_rms_norm
from vltrain.parallel.collectives import sum_gradients
from vltrain.parallel.mesh import ALONE, Group


@dataclass(frozen=True)
class NormConfig:
    kind: Literal["rms", "layer"]
    eps: float


class Norm(nn.Module):
    def __init__(self, config: NormConfig, width: int) -> None:
        super().__init__()
        self.eps = config.eps
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if config.kind == "layer" else None

    def forward(
        self, x: Tensor, rows_divided_over: Group = ALONE, update: Tensor | None = None, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """`x + scale·update` [T, width], and its norm."""
        weight = sum_gradients(self.weight, rows_divided_over)
        if self.bias is None:
            return add_rms_norm(x, update, scale, weight, self.eps)
        x = x if update is None else add(x, update, scale)
        return x, F.layer_norm(x, x.shape[-1:], weight, sum_gradients(self.bias, rows_divided_over), self.eps)

    def of(self, x: Tensor, rows_divided_over: Group = ALONE) -> Tensor:
        """The norm alone, along the last dimension."""
        return self(x.flatten(0, -2), rows_divided_over)[1].view_as(x)
