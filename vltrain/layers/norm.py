"""LayerNorm and RMSNorm."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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

    def forward(self, x: Tensor, rows_divided_over: Group = ALONE) -> Tensor:
        weight = sum_gradients(self.weight, rows_divided_over)
        if self.bias is None:
            return F.rms_norm(x, x.shape[-1:], weight, self.eps)
        return F.layer_norm(x, x.shape[-1:], weight, sum_gradients(self.bias, rows_divided_over), self.eps)
