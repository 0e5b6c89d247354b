"""Which ranks work together."""

from dataclasses import dataclass
from typing import Any

import torch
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
    expert: Group = ALONE  # the data-parallel ranks that divide one set of experts among them
    expert_data: Group = ALONE  # the data-parallel ranks that hold the same experts
    pipeline: Group = ALONE  # in serving, the stages that each run some of the decoder's layers
    whole_experts: bool = False  # in serving, tensor-parallel ranks may divide the experts in place of their width

    @staticmethod
    def over_world(tensor: int, expert: int = 1) -> "Mesh":
        """Divide all ranks. Neighbours form the tensor-parallel groups, since those talk the most."""
        grid = torch.arange(dist.get_world_size()).view(-1, expert, tensor)

        def along(*dims: int) -> Group:
            groups = grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)).flatten(0, -2).tolist()
            own = next(ranks for ranks in groups if dist.get_rank() in ranks)
            return Group(own.index(dist.get_rank()), len(own), dist.new_subgroups_by_enumeration(groups)[0])

        across, data = along(2), along(0, 1)
        return Mesh(across, data, along(1), along(0)) if expert > 1 else Mesh(across, data, ALONE, data)

    @staticmethod
    def on_paper(ranks: int, tensor: int, expert: int) -> "Mesh":
        """Rank 0's place, for working out shapes. It can't communicate."""
        data = ranks // tensor
        return Mesh(Group(0, tensor), Group(0, data), Group(0, expert), Group(0, data // expert))


SINGLE = Mesh()
