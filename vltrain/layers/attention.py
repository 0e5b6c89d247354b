"""Self-attention for text and vision, divided by head."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vltrain.layers.contexts import AttentionContext
from vltrain.layers.linear import Adapters, Linear
from vltrain.layers.norm import Norm, NormConfig
from vltrain.layers.rotary import Rotation
from vltrain.ops.rowwise import rotate
from vltrain.parallel.mesh import Mesh
from vltrain.parallel.shards import Split


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: NormConfig | None = None
    scale: float | None = None
    window: int | None = None

    def splits_over(self, ranks: int) -> bool:
        """Each rank needs whole query heads, and either whole KV heads or a copy of a single one."""
        return self.heads % ranks == 0 and (self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0)

    def local_kv_heads(self, ranks: int) -> int:
        return max(1, self.kv_heads // ranks)


class Attention(nn.Module):
    def __init__(self, config: AttentionConfig, width: int, layer: int, mesh: Mesh) -> None:
        super().__init__()
        group = mesh.tensor
        self.config, self.layer, self.group = config, layer, group
        self.heads, self.kv_heads = config.heads // group.size, config.local_kv_heads(group.size)
        q = Split(config.heads * config.head_size, group)
        kv = Split(config.kv_heads * config.head_size, group, copies=max(1, group.size // config.kv_heads))
        # Copied KV heads get a parameter of their own, so that the gradient norm can count them once.
        if kv.copies == 1:
            self.qkv = Linear(Split(width), {"q": q, "k": kv, "v": kv}, config.qkv_bias, "attention")
        else:
            self.q = Linear(Split(width), q, config.qkv_bias, "attention")
            self.kv = Linear(Split(width), {"k": kv, "v": kv}, config.qkv_bias, "attention")
        self.fused = kv.copies == 1
        self.output = Linear(q, Split(width), config.output_bias, "attention")
        if config.qk_norm:
            self.q_norm = Norm(config.qk_norm, config.head_size)
            self.k_norm = Norm(config.qk_norm, config.head_size)

    def forward(self, x: Tensor, rotation: Rotation | None, context: AttentionContext, adapters: Adapters) -> Tensor:
        config = self.config
        qkv = self.qkv(x, adapters) if self.fused else torch.cat([self.q(x, adapters), self.kv(x, adapters)], 1)
        q, k, v = qkv.unflatten(1, (-1, config.head_size)).split([self.heads, self.kv_heads, self.kv_heads], 1)
        if config.qk_norm:
            q, k = self.q_norm.of(q, self.group), self.k_norm.of(k, self.group)
        if rotation is not None:
            q, k = rotate(q, k, *rotation)
        scale = config.head_size**-0.5 if config.scale is None else config.scale
        attended = context.attend(q, k, v, layer=self.layer, scale=scale, window=config.window)
        return self.output(attended.flatten(1), adapters)
