"""The pre-norm transformer block of every decoder and vision tower."""

from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vltrain.layers.contexts import MixerContext
from vltrain.layers.linear import LoraRows
from vltrain.layers.mixer import Mixer, MixerConfig
from vltrain.layers.mlp import MLP, MLPConfig
from vltrain.layers.moe import MoE, MoEConfig, Routing
from vltrain.layers.norm import Norm, NormConfig
from vltrain.layers.rotary import Rotary, Rotation
from vltrain.ops.kernels import kernels_for, using
from vltrain.ops.rowwise import add
from vltrain.parallel.mesh import Mesh
from vltrain.parallel.sequence import TensorParallel


@dataclass(frozen=True)
class BlockConfig:
    mixer: MixerConfig
    mlp: MLPConfig | MoEConfig
    norm: NormConfig
    rotary: Rotary | None = None  # the stack computes it once for all blocks that share it
    residual_scale: float = 1.0


class Block(nn.Module):
    def __init__(self, config: BlockConfig, width: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.width, self.group = config, width, mesh.tensor
        # Checkpoints name these two after the kind of mixer, as in `layers.0.attention.q.weight`.
        self.add_module(f"{config.mixer.name}_norm", Norm(config.norm, width))
        self.add_module(config.mixer.name, config.mixer.build(width, layer, mesh))
        self.mlp_norm = Norm(config.norm, width)
        self.mlp = MoE(config.mlp, width, mesh) if isinstance(config.mlp, MoEConfig) else MLP(config.mlp, width, mesh)

    @property
    def mixer(self) -> Mixer:
        return getattr(self, self.config.mixer.name)

    @property
    def mixer_norm(self) -> Norm:
        return getattr(self, f"{self.config.mixer.name}_norm")

    def forward(
        self,
        x: Tensor,
        parallelism: TensorParallel,
        rotation: Rotation | None,
        context: MixerContext,
        lora: LoraRows = (),
        recompute: bool = False,
    ) -> tuple[Tensor, Routing | None]:
        """With `recompute`, the activations are rebuilt during backward instead of kept.

        That must happen inside this module: ZeRO-3 holds a frozen weight that is gathered again until the backward
        pass of the enclosing module ends, and outside a block that is the whole decoder.
        """
        if not (recompute and torch.is_grad_enabled()):
            return self._run(x, parallelism, rotation, context, lora)
        kernels, passes = kernels_for(x), count()

        def run(x: Tensor) -> tuple[Tensor, Routing | None]:
            with using(kernels):
                # Backward needs nothing that follows the last matmul, so the second pass leaves that out.
                x, routing = self._run(x, parallelism, rotation, context, lora, is_used=next(passes) == 0)
            return _RecomputeFirst.apply(x), routing

        # The shapes of weights that ZeRO-3 has released can't be compared.
        return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False, determinism_check="none")

    def _run(
        self,
        x: Tensor,
        parallelism: TensorParallel,
        rotation: Rotation | None,
        context: MixerContext,
        lora: LoraRows,
        is_used: bool = True,
    ) -> tuple[Tensor, Routing | None]:
        scale = self.config.residual_scale
        x, normed = self.mixer_norm(x, parallelism.divided_over)
        update = self.mixer(parallelism.enter(normed), rotation, context, lora)
        x, normed = self.mlp_norm(x, parallelism.divided_over, parallelism.leave(update), scale)
        update = self.mlp(parallelism.enter(normed), lora, is_used)
        update, routing = update if isinstance(self.mlp, MoE) else (update, None)
        return add(x, parallelism.leave(update), scale), routing


class _RecomputeFirst(torch.autograd.Function):
    """Sets off the second forward pass before the block's backward begins.

    Otherwise the last layer's backward would, and ZeRO-3 would then release the weights just gathered for it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.new_empty(0))
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        _ = ctx.saved_tensors
        return grad
