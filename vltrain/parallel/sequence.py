"""How a tensor-parallel group holds the residual stream, and the ways into and out of the work that it divides."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vltrain.parallel.collectives import paired, reduce_scatter, sum_gradients, sum_outputs
from vltrain.parallel.mesh import ALONE, Group
from vltrain.parallel.shards import Split


def parallelism_for(x: Tensor, group: Group) -> "TensorParallel":
    """Dividing saves what is kept for backward. Without one, it would only double the number of collectives."""
    return SequenceParallel(group, len(x)) if group.size > 1 and torch.is_grad_enabled() else TensorParallel(group)


@dataclass(frozen=True)
class TensorParallel:
    """Every rank holds all rows of [T, width]."""

    group: Group

    @property
    def divided_over(self) -> Group:
        return ALONE

    def divide(self, x: Tensor) -> Tensor:
        """From rows that every rank has, to the way that they are held."""
        return x

    def join(self, x: Tensor) -> Tensor:
        return x

    def enter(self, x: Tensor) -> Tensor:
        """All rows, for column-parallel layers."""
        return sum_gradients(x, self.group)

    def leave(self, partial: Tensor) -> Tensor:
        """The sum of what row-parallel layers gave."""
        return sum_outputs(partial, self.group)


@dataclass(frozen=True)
class SequenceParallel(TensorParallel):
    """Sequence parallelism: each rank holds a run of the rows, and so does its share of the norms and residuals."""

    count: int

    @property
    def divided_over(self) -> Group:
        return self.group

    def divide(self, x: Tensor) -> Tensor:
        return paired(x, self._take, self._gather)

    def join(self, x: Tensor) -> Tensor:
        return paired(x, self._gather, self._take)

    def enter(self, x: Tensor) -> Tensor:
        return paired(x, self._gather, self._sum_and_take)

    def leave(self, partial: Tensor) -> Tensor:
        return paired(partial, self._sum_and_take, self._gather)

    def _take(self, whole: Tensor) -> Tensor:
        return Split(self.count, self.group).take(whole, 0)

    def _gather(self, own: Tensor) -> Tensor:
        return Split(self.count, self.group).gather(own, 0)

    def _sum_and_take(self, whole: Tensor) -> Tensor:
        padding = -self.count % self.group.size
        return reduce_scatter(torch.nn.functional.pad(whole, (0, 0, 0, padding)) if padding else whole, self.group)
