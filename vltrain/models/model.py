"""A whole model: tower, connector and decoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from vltrain.errors import UserError
from vltrain.layers.linear import Linear
from vltrain.layers.moe import MoEConfig
from vltrain.layers.token_rows import TokenRows
from vltrain.models.connectors import Merger, MergerConfig, Resampler, ResamplerConfig
from vltrain.models.decoder import Decoder, DecoderConfig
from vltrain.models.heads import ScoreConfig
from vltrain.models.tower import Tower, TowerConfig
from vltrain.ops.linear import Weight
from vltrain.ops.quantised import Quantised
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.parallel.shards import Placement, Shard, Split


@dataclass(frozen=True)
class ModelConfig:
    decoder: DecoderConfig
    tower: TowerConfig | None = None
    connector: MergerConfig | ResamplerConfig = MergerConfig()  # noqa: RUF009 (frozen)

    def check_tensor_parallel(self, ranks: int) -> None:
        for mixer in self.decoder.mixers:
            if ranks not in mixer.tensor_parallel_sizes():
                possible = ", ".join(map(str, sorted(self.decoder.tensor_parallel_sizes())))
                raise UserError(
                    f"a tensor-parallel size of {ranks} can't divide {mixer.describe_heads()}. Use one of: {possible}."
                )

    def check_pipeline_parallel(self, stages: int) -> None:
        if stages > (layers := len(self.decoder.blocks)):
            raise UserError(f"{stages} pipeline stages can't share {layers} layers. Use at most {layers}.")

    @property
    def feature_width(self) -> int:
        return self.decoder.width * (1 + len(self.tower.taps if self.tower else ()))

    def with_score(self, head: ScoreConfig) -> "ModelConfig":
        return replace(self, decoder=replace(self.decoder, score=head, tied=False))

    @property
    def experts(self) -> int:
        return max((block.mlp.experts for block in self.decoder.blocks if isinstance(block.mlp, MoEConfig)), default=0)

    def check_expert_parallel(self, ranks: int) -> None:
        if ranks > 1 and not self.experts:
            raise UserError(f"the model has no experts to spread over {ranks} ranks. Set parallel.expert to 1.")
        if ranks > self.experts > 0:
            raise UserError(f"{ranks} ranks can't share {self.experts} experts. Use at most {self.experts}.")


class Model(nn.Module):
    """Built frozen and without storage; `checkpoint.loading` fills it."""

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
        self.requires_grad_(False)
        for path, linear in self.linears():
            linear.path = path

    def components(self) -> dict[str, nn.Module]:
        """The parts that a recipe tunes, under its names for them, in the order in which they run."""
        vision = {"vision": self.tower, "connector": self.connector} if self.config.tower else {}
        return {**vision, "language": self.decoder}

    def holds(self, parameter: str) -> bool:
        """Whether this pipeline stage needs it. The other parameters stay without storage."""
        component, part, *rest = parameter.split(".")
        is_first, is_last = self.mesh.pipeline.rank == 0, self.decoder.is_last_stage
        if component != "decoder":
            return is_first
        if part == "layers":
            return int(rest[0]) in self.decoder.stage
        return {"embedding": is_first or (is_last and self.config.decoder.tied), "norm": True}.get(part, is_last)

    def linears(self) -> Iterator[tuple[str, Linear]]:
        return ((path, module) for path, module in self.named_modules() if isinstance(module, Linear))

    def token_rows(self) -> Iterator[tuple[str, TokenRows]]:
        """By the path of the embedding or the head that has them."""
        modules = self.named_modules()
        return ((path.removesuffix(".rows"), module) for path, module in modules if isinstance(module, TokenRows))

    @contextmanager
    def without_lora(self) -> Iterator[None]:
        """The factors are still used, at no weight, so that ZeRO-3 sees the same parameters in the same order."""
        linears, replacing = [linear for _, linear in self.linears()], [rows for _, rows in self.token_rows()]

        def switch(is_active: bool) -> None:
            for linear in linears:
                linear.lora_is_active = is_active
            for rows in replacing:
                rows.is_active = is_active

        try:
            switch(False)
            yield
        finally:
            switch(True)

    def forget_gains(self) -> None:
        """DoRA's, after weights have changed in place. The tensor-parallel ranks must all do so, or none."""
        for _, linear in self.linears():
            linear.forget_gains()

    def shard_of(self, parameter: str) -> Shard:
        path, _, leaf = parameter.rpartition(".")
        shards = getattr(self.get_submodule(path), "shards", {})
        return shards.get(leaf) or Shard(-1, {"": Split(self.get_parameter(parameter).shape[-1])})

    def placements(self, parameter: str) -> list[Placement]:
        return self.shard_of(parameter).placements(self.get_parameter(parameter).shape)

    def quantisable(self) -> set[str]:
        """The weights of the decoder's projections and experts. The others are small, or suffer more."""
        own = ((path, linear) for path, linear in self.linears() if path.startswith("decoder."))
        return {f"{path}.weight" for path, linear in own if linear.lora_target}

    def value_of(self, name: str) -> Weight:
        path, _, leaf = name.rpartition(".")
        quantised = getattr(self.get_submodule(path), "quantised", None) if leaf == "weight" else None
        return quantised or self.get_parameter(name)

    @property
    def quantised_bytes(self) -> int:
        return sum(linear.quantised.nbytes for _, linear in self.linears() if linear.quantised)

    def set_parameter(self, name: str, value: Weight, trained: bool = False) -> nn.Parameter | None:
        """Adopt the value, without copying it. A quantised one is no parameter."""
        path, _, leaf = name.rpartition(".")
        if isinstance(value, Quantised):
            cast(Linear, self.get_submodule(path)).hold_quantised(value)
            return None
        setattr(self.get_submodule(path), leaf, parameter := nn.Parameter(value, trained))
        self.decoder.tie()
        return parameter

    def copy(self, mesh: Mesh | None = None) -> "Model":
        """Without storage or hooks, but with the same LoRA factors, token rows and parameters to train."""
        copy = Model(self.config, mesh or self.mesh)
        for (_, ours), (_, theirs) in zip(self.linears(), copy.linears(), strict=True):
            if ours.lora:
                theirs.add_lora(ours.lora)
        copy.decoder.add_token_rows(*self.decoder.trainable_tokens)
        for name, parameter in self.named_parameters():
            copy.get_parameter(name).requires_grad_(parameter.requires_grad)
        return copy

    def inference_view(self, read: Callable[[str], Tensor]) -> "Model":
        """A frozen copy without DeepSpeed's hooks. It needs only its tensor-parallel peers, with LoRA unmerged.

        `read` gives a parameter's value on this rank. Its storage is shared, unless it is one of the spread experts.
        """
        view = self.copy(Mesh(self.mesh.tensor))
        for name, _ in self.named_parameters():
            experts = self.shard_of(name).experts
            view.set_parameter(name, experts.gather(read(name), 0) if experts else read(name))
        for path, linear in self.linears():
            if weight := linear.quantised:
                if linear.experts:
                    weight = weight.of_experts(partial(linear.experts.gather, dim=0))
                view.set_parameter(f"{path}.weight", weight)
        return view
