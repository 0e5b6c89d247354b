"""Which ranks work together."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist


@dataclass(frozen=True)
class Group:
    """This process's place in one set of ranks. A group of one needs no process group."""

    rank: int = 0
    size: int = 1
    handle: Any = None


ALONE = Group()


@dataclass(frozen=True)
class Mesh:
    tensor: Group = ALONE
    data: Group = ALONE

    @staticmethod
    def over_world(tensor: int) -> "Mesh":
        """Divide all ranks. Neighbours form the tensor-parallel groups, since those talk the most."""
        rank, world = dist.get_rank(), dist.get_world_size()
        rows = [list(range(start, start + tensor)) for start in range(0, world, tensor)]
        columns = [list(range(start, world, tensor)) for start in range(tensor)]
        return Mesh(
            tensor=Group(rank % tensor, tensor, dist.new_subgroups_by_enumeration(rows)[0]),
            data=Group(rank // tensor, world // tensor, dist.new_subgroups_by_enumeration(columns)[0]),
        )


SINGLE = Mesh()
