"""A token mixer is the part of a block through which tokens see one another, such as attention.

Its config answers all that the rest of vltrain asks about a layer, so that no other code assumes what kind it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from vltrain.layers.contexts import MixerContext
from vltrain.layers.kv_cache import KVSpec
from vltrain.layers.linear import Linear, LoraRows
from vltrain.layers.rotary import Rotation
from vltrain.parallel.mesh import Mesh


class Activations(NamedTuple):
    """In elements for each token, on one rank."""

    kept: int  # from forward to backward, apart from the mixer's input
    moved_forward: int  # read and written by the kernels between its matmuls
    moved_backward: int


class Mixer(nn.Module, ABC):
    @abstractmethod
    def forward(self, x: Tensor, rotation: Rotation | None, context: MixerContext, lora: LoraRows) -> Tensor:
        """x: [T, width]. Returns this tensor-parallel rank's part of the sum [T, width]."""

    @property
    @abstractmethod
    def input_projection(self) -> Linear:
        """If it trains, the mixer's input is kept for the backward pass."""


class MixerConfig(ABC):
    """Subclasses are frozen dataclasses, so that layers which are alike compare equal. `ranks` is the tensor size."""

    name: ClassVar[str]  # of the module in its block, and so part of the parameters' names in a run's checkpoints

    @abstractmethod
    def build(self, width: int, layer: int, mesh: Mesh) -> Mixer: ...

    @abstractmethod
    def tensor_parallel_sizes(self) -> set[int]: ...

    @abstractmethod
    def describe_heads(self) -> str:
        """For the message that refuses any other size."""

    @abstractmethod
    def cache(self, ranks: int) -> KVSpec:
        """What one rank stores of each token during generation."""

    @abstractmethod
    def activations(self, ranks: int) -> Activations: ...

    @abstractmethod
    def projection_weights(self, width: int) -> int:
        """The weights that each token is multiplied by, on all ranks together."""

    @abstractmethod
    def token_flops(self, context: float) -> float:
        """The forward FLOPs, beyond the projections, for a token that has so many others to look at."""

    @abstractmethod
    def sequence_flops(self, lengths: Sequence[int]) -> float:
        """The same for all tokens of these causal sequences."""

    @abstractmethod
    def with_head_size(self, head_size: int) -> "MixerConfig":
        """For the tiny model on which `vltrain check --verify` tries a layout."""
