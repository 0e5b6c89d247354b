"""How a parameter is divided among ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vltrain.parallel.collectives import all_gather, all_reduce
from vltrain.parallel.mesh import ALONE, Group


@dataclass(frozen=True)
class Split:
    """One dimension, cut into equal slices. A size that doesn't divide is padded with zeros at its end."""

    size: int
    group: Group = ALONE
    copies: int = 1  # neighbouring ranks that hold the same slice, as when there are fewer KV heads than ranks

    @property
    def slices(self) -> int:
        return self.group.size // self.copies

    @property
    def local(self) -> int:
        """This rank's length, padding included."""
        return -(-self.size // self.slices)

    @property
    def start(self) -> int:
        return min(self.size, self.group.rank // self.copies * self.local)

    @property
    def held(self) -> int:
        """This rank's length without padding."""
        return min(self.local, self.size - self.start)

    def take(self, whole: Tensor, dim: int) -> Tensor:
        shape = list(whole.shape)
        shape[dim] = self.local
        local = whole.new_zeros(shape)
        local.narrow(dim, 0, self.held).copy_(whole.narrow(dim, self.start, self.held))
        return local

    def gather(self, local: Tensor, dim: int) -> Tensor:
        if self.group.size == 1:
            return local
        return torch.cat(all_gather(local, self.group)[:: self.copies], dim).narrow(dim, 0, self.size)


@dataclass(frozen=True)
class Shard:
    """A parameter's shard spec. Fused projections lie side by side along `dim`, and each is split by itself."""

    dim: int
    parts: Mapping[str, Split]  # an unfused parameter has one part, named ""

    @property
    def counted_here(self) -> bool:
        """Whether this rank holds a slice that no earlier rank holds, and so counts it in a global norm."""
        split = next(iter(self.parts.values()))
        return split.group.size > 1 and split.group.rank % split.copies == 0

    def gather(self, local: Tensor) -> dict[str, Tensor]:
        pieces = local.split([split.local for split in self.parts.values()], self.dim)
        return {
            name: split.gather(piece, self.dim) for (name, split), piece in zip(self.parts.items(), pieces, strict=True)
        }


class _SumCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, split: Split) -> Tensor:
        ctx.split = split
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        split = ctx.split
        own = split.group.rank // split.copies
        every_slice = grad.new_zeros(split.slices, *grad.shape)
        every_slice[own] = grad
        return all_reduce(every_slice, split.group)[own].clone(), None


def sum_copies(parameter: Tensor, split: Split) -> Tensor:
    """Give every copy of a slice the gradient of them all, so that they stay equal."""
    return _SumCopies.apply(parameter, split) if split.copies > 1 and parameter.requires_grad else parameter
