"""A whole model: tower, connector and decoder."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from vltrain.errors import UserError
from vltrain.layers.linear import Linear
from vltrain.models.connectors import Merger, MergerConfig, Resampler, ResamplerConfig
from vltrain.models.decoder import Decoder, DecoderConfig
from vltrain.models.tower import Tower, TowerConfig
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.parallel.shards import Shard, Split


@dataclass(frozen=True)
class ModelConfig:
    decoder: DecoderConfig
    tower: TowerConfig | None = None
    connector: MergerConfig | ResamplerConfig = MergerConfig()  # noqa: RUF009 (frozen)

    def check_tensor_parallel(self, ranks: int) -> None:
        attention = self.decoder.blocks[0].attention
        if not attention.splits_over(ranks):
            possible = ", ".join(str(size) for size in range(1, attention.heads + 1) if attention.splits_over(size))
            raise UserError(
                f"a tensor-parallel size of {ranks} can't divide {attention.heads} attention heads with "
                f"{attention.kv_heads} KV heads. Use one of: {possible}."
            )


class Model(nn.Module):
    """Built without storage; `checkpoint.loading` fills it."""

    def __init__(self, config: ModelConfig, mesh: Mesh = SINGLE) -> None:
        super().__init__()
        config.check_tensor_parallel(mesh.tensor.size)
        self.config, self.mesh = config, mesh
        with torch.device("meta"):
            if config.tower:
                self.tower = Tower(config.tower, mesh)
                self.connector: nn.Module
                if isinstance(config.connector, MergerConfig):
                    self.connector = Merger(config.connector, config.tower, config.decoder.width, mesh)
                else:
                    self.connector = Resampler(config.connector, config.tower, config.decoder.width, mesh)
            self.decoder = Decoder(config.decoder, mesh)

    def components(self) -> dict[str, nn.Module]:
        """The parts that a recipe tunes, under its names for them, in the order in which they run."""
        vision = {"vision": self.tower, "connector": self.connector} if self.config.tower else {}
        return {**vision, "language": self.decoder}

    def linears(self) -> Iterator[tuple[str, Linear]]:
        return ((path, module) for path, module in self.named_modules() if isinstance(module, Linear))

    def shard_of(self, parameter: str) -> Shard:
        path, _, leaf = parameter.rpartition(".")
        module = self.get_submodule(path)
        return getattr(module, "shards", {}).get(leaf) or Shard(0, {"": Split(len(getattr(module, leaf)))})

    def set_parameters(self, values: dict[str, torch.Tensor]) -> None:
        """Adopt the tensors, without copying them, as frozen parameters."""
        for name, value in values.items():
            path, _, leaf = name.rpartition(".")
            setattr(self.get_submodule(path), leaf, nn.Parameter(value, requires_grad=False))
        if self.config.decoder.tied:
            self.decoder.head.weight = self.decoder.embedding.weight

    def twin(self) -> "Model":
        """A model over the same storage, LoRA unmerged, without the hooks that a trainer has put on this one."""
        twin = Model(self.config, self.mesh)
        twin.set_parameters({name: parameter.data for name, parameter in self.named_parameters()})
        for (_, ours), (_, theirs) in zip(self.linears(), twin.linears(), strict=True):
            theirs.lora_widths, theirs.lora_scale = ours.lora_widths, ours.lora_scale
        return twin
