"""The pre-norm transformer block of every decoder and vision tower."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from vltrain.layers.attention import Attention, AttentionConfig
from vltrain.layers.contexts import AttentionContext
from vltrain.layers.mlp import MLP, MLPConfig
from vltrain.layers.moe import MoE, MoEConfig, Routing
from vltrain.layers.norm import Norm, NormConfig
from vltrain.layers.rotary import Rotation
from vltrain.parallel.mesh import Mesh


@dataclass(frozen=True)
class BlockConfig:
    attention: AttentionConfig
    mlp: MLPConfig | MoEConfig
    norm: NormConfig
    residual_scale: float = 1.0


class Block(nn.Module):
    def __init__(self, config: BlockConfig, width: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.residual_scale = config.residual_scale
        self.attention_norm = Norm(config.norm, width)
        self.attention = Attention(config.attention, width, layer, mesh)
        self.mlp_norm = Norm(config.norm, width)
        self.mlp = MoE(config.mlp, width, mesh) if isinstance(config.mlp, MoEConfig) else MLP(config.mlp, width, mesh)

    def forward(self, x: Tensor, rotation: Rotation | None, context: AttentionContext) -> tuple[Tensor, Routing | None]:
        x = x.add(self.attention(self.attention_norm(x), rotation, context), alpha=self.residual_scale)
        update = self.mlp(self.mlp_norm(x))
        update, routing = update if isinstance(self.mlp, MoE) else (update, None)
        return x.add(update, alpha=self.residual_scale), routing


def run_block(
    block: nn.Module, x: Tensor, rotation: Rotation | None, context: AttentionContext, recompute: bool
) -> tuple[Tensor, Routing | None]:
    """With `recompute`, the block's activations are rebuilt during backward instead of kept."""
    if not recompute:
        return block(x, rotation, context)
    # Stopping the second forward early would skip the hooks that release ZeRO-3's weights, and the shapes of
    # released weights can't be compared.
    with set_checkpoint_early_stop(False):
        return checkpoint(
            block, x, rotation, context, use_reentrant=False, preserve_rng_state=False, determinism_check="none"
        )
