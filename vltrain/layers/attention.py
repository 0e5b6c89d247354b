"""Self-attention for text and vision, divided by head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from vltrain.layers.contexts import MixerContext
from vltrain.layers.kv_cache import KVSpec
from vltrain.layers.linear import Linear, LoraRows
from vltrain.layers.mixer import Activations, Mixer, MixerConfig
from vltrain.layers.norm import NormConfig
from vltrain.layers.rotary import Rotation
from vltrain.ops.rowwise import rotate_qkv
from vltrain.parallel.collectives import sum_gradients
from vltrain.parallel.mesh import Group, Mesh
from vltrain.parallel.shards import Shard, Split


@dataclass(frozen=True)
class AttentionConfig(MixerConfig):
    name = "attention"

    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: NormConfig | None = None
    scale: float | None = None
    window: int | None = None

    def build(self, width: int, layer: int, mesh: Mesh) -> "Attention":
        return Attention(self, width, layer, mesh)

    def tensor_parallel_sizes(self) -> set[int]:
        """Each rank needs whole query heads, and either whole KV heads or a copy of a single one."""
        divisors = [ranks for ranks in range(1, self.heads + 1) if self.heads % ranks == 0]
        return {ranks for ranks in divisors if self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0}

    def describe_heads(self) -> str:
        return f"{self.heads} attention heads with {self.kv_heads} KV heads"

    def local_kv_heads(self, ranks: int) -> int:
        return max(1, self.kv_heads // ranks)

    def cache(self, ranks: int) -> KVSpec:
        return KVSpec(self.local_kv_heads(ranks), self.head_size)

    def activations(self, ranks: int) -> Activations:
        q = self.heads // ranks * self.head_size
        kv = self.local_kv_heads(ranks) * self.head_size
        projected, rotated, attended = q + 2 * kv, q + kv, q
        return Activations(
            kept=projected + rotated + attended,
            moved_forward=2 * rotated,
            moved_backward=(3 if self.qk_norm else 2) * projected,
        )

    def projection_weights(self, width: int) -> int:
        return 2 * width * (self.heads + self.kv_heads) * self.head_size

    def token_flops(self, context: float) -> float:
        return self._flops_per_key * min(context, self.window or context)

    def sequence_flops(self, lengths: Sequence[int]) -> float:
        pairs = sum(length**2 for length in lengths) / 2  # of a query and a key
        if self.window:
            pairs -= sum(max(0, length - self.window) ** 2 for length in lengths) / 2
        return self._flops_per_key * pairs

    @property
    def _flops_per_key(self) -> int:
        """A multiplication and an addition for each channel, in the score and again in the sum of values."""
        return 4 * self.heads * self.head_size

    def with_head_size(self, head_size: int) -> "AttentionConfig":
        return replace(self, head_size=head_size)


class QKNorm(nn.Module):
    """The RMSNorms of each query and key head, and the rotation after them.

    One kernel needs both gains, and ZeRO-3 gathers a module's own parameters, so they are fused like projections.
    """

    def __init__(self, config: NormConfig, head_size: int, group: Group) -> None:
        super().__init__()
        assert config.kind == "rms"
        self.eps, self.group = config.eps, group
        self.weight = nn.Parameter(torch.empty(2 * head_size))
        self.shards = {"weight": Shard(-1, dict.fromkeys(["q_norm", "k_norm"], Split(head_size)))}

    def forward(self, qkv: Tensor, heads: int, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        if rotation is None:  # the norms are part of the rotary kernel, so it turns by no angle
            cos = qkv.new_ones(qkv.shape[0], qkv.shape[2] // 2, dtype=torch.float32)
            rotation = Rotation(cos, torch.zeros_like(cos))
        return rotate_qkv(qkv, heads, *rotation, sum_gradients(self.weight, self.group), self.eps)


class Attention(Mixer):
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
            self.qk_norm = QKNorm(config.qk_norm, config.head_size, group)

    @property
    def input_projection(self) -> Linear:
        return self.qkv if self.fused else self.q

    def forward(self, x: Tensor, rotation: Rotation | None, context: MixerContext, lora: LoraRows) -> Tensor:
        config = self.config
        qkv = self.qkv(x, lora) if self.fused else torch.cat([self.q(x, lora), self.kv(x, lora)], 1)
        qkv = qkv.view(qkv.shape[0], self.heads + 2 * self.kv_heads, config.head_size)
        if config.qk_norm:
            q, k, v = self.qk_norm(qkv, self.heads, rotation)
        elif rotation is not None:
            q, k, v = rotate_qkv(qkv, self.heads, *rotation)
        else:
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        scale = config.head_size**-0.5 if config.scale is None else config.scale
        attended = context.attend(q, k, v, layer=self.layer, scale=scale, window=config.window)
        return self.output(attended.flatten(1), lora)
