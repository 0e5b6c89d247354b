"""The job's ranks: joining them, and agreeing among them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vltrain.errors import UserError
from vltrain.parallel.mesh import Mesh
from vltrain.platform.device import claim_device
from vltrain.platform.host import reuse_freed_memory, share_cores

T = TypeVar("T")

# Ranks wait for each other through downloads, data checks and their shares of an evaluation.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    mesh: Mesh
    host_group: Any  # on the CPU, so that exchanging small Python values never waits for the device

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def gather_shares(self, value: T) -> list[T]:
        """One value for each data-parallel rank; tensor-parallel peers hold the same."""
        return self.gather(value)[:: self.mesh.tensor.size]

    def together(self, action: Callable[[], T]) -> T:
        """Run the action here. If it fails with a user error on any rank, it fails on all."""
        fault = None
        try:
            result = action()
        except UserError as error:
            fault = str(error)
        if first_fault := next(filter(None, self.gather(fault)), None):
            raise UserError(first_fault)
        return result

    def on_first(self, action: Callable[[], T]) -> T:
        """Run the action on rank 0, and give every rank its result or its user error."""
        return self.gather(self.together(action if self.rank == 0 else lambda: None))[0]  # type: ignore[return-value]


def launched_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def join_world(tensor: int) -> Iterator[World]:
    """Join the launcher's ranks, or stand alone when there is no launcher. A group that exists already is used."""
    had_local_rank = "LOCAL_RANK" in os.environ
    device = claim_device(int(os.environ.setdefault("LOCAL_RANK", "0")))  # DeepSpeed reads it too
    share_cores(int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1))
    reuse_freed_memory()
    ours = not dist.is_initialized()
    if ours:
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if launched_ranks() == 1 else {}
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE, **alone)  # type: ignore[arg-type]
    try:
        host_group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        yield World(dist.get_rank(), dist.get_world_size(), device, Mesh.over_world(tensor), host_group)
    finally:
        if ours:
            dist.destroy_process_group()
        if not had_local_rank:
            del os.environ["LOCAL_RANK"]
