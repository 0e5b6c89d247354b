"""A plain or gated feed-forward layer, divided along its inner width."""

from dataclasses import dataclass

from torch import Tensor, nn

from vltrain.layers.linear import Linear, LoraRows
from vltrain.ops.rowwise import activate
from vltrain.parallel.mesh import Mesh
from vltrain.parallel.shards import Split


@dataclass(frozen=True)
class MLPConfig:
    inner: int
    activation: str
    gated: bool
    bias: bool


class MLP(nn.Module):
    """Any inner width splits: padding units start at zero, get no gradient, and so stay at zero."""

    def __init__(self, config: MLPConfig, width: int, mesh: Mesh, output_width: int | None = None) -> None:
        super().__init__()
        self.config = config
        inner = Split(config.inner, mesh.tensor, aligned=True)
        self.up = Linear(Split(width), {"gate": inner, "up": inner} if config.gated else inner, config.bias, "mlp")
        self.down = Linear(inner, Split(output_width or width), config.bias, "mlp")

    def forward(self, x: Tensor, lora: LoraRows = (), is_used: bool = True) -> Tensor:
        return self.down(activate(self.up(x, lora), self.config.activation, self.config.gated), lora, is_used)
