"""The job's ranks: joining them, and agreeing among them."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vltrain.errors import UserError, located
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.platform.device import choose_collectives, claim_device
from vltrain.platform.host import choose_interface, reuse_freed_memory, share_cores
from vltrain.training.recipe_sections import Parallel
from vltrain.training.watch import Watch

logger = logging.getLogger(__name__)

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

    def in_shares(self, items: Sequence[Any], action: Callable[[Any], T]) -> list[T]:
        """The action's result on every item, each worked out by a thread of one rank."""

        def own() -> list[T]:
            with ThreadPoolExecutor(8) as pool:
                return list(pool.map(action, items[self.rank :: self.size]))

        shares = self.gather(self.together(own))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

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


ONE_PROCESS = World(0, 1, torch.device("cpu"), SINGLE, None)


def ranks_on_host() -> int:
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def launched_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def join_world(layout: Parallel) -> Iterator[World]:
    """Join the launcher's ranks, or stand alone when there is no launcher. A group that exists already is used."""
    with ExitStack() as stack:
        if "LOCAL_RANK" not in os.environ:  # DeepSpeed reads it too
            os.environ["LOCAL_RANK"] = "0"
            stack.callback(os.environ.pop, "LOCAL_RANK")
        device = claim_device(int(os.environ["LOCAL_RANK"]))
        with located("parallel.collectives"):
            collectives = choose_collectives(layout.collectives, device, layout.expert > 1)
        share_cores(ranks_on_host())
        reuse_freed_memory()
        watch = stack.enter_context(closing(Watch(layout.timeout)))  # it outlasts the group, whose end can hang
        if not dist.is_initialized():
            choose_interface()
            alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if launched_ranks() == 1 else {}
            dist.init_process_group(collectives.name, **alone)  # type: ignore[arg-type]
            stack.callback(dist.destroy_process_group)
            if launched_ranks() > 1:
                logger.info("Collectives: %s.", collectives)
        elif layout.collectives not in ("auto", backend := dist.get_backend()):
            raise UserError(
                f"parallel.collectives is {layout.collectives}, but the caller's group uses {backend}. Use auto."
            )
        host_group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        mesh = Mesh.over_world(layout.tensor, layout.expert)
        world = World(dist.get_rank(), dist.get_world_size(), device, mesh, host_group)
        watch.start(world.gather(secrets.token_hex(8))[0])
        with watch.blaming():
            yield world
            world.gather(None)  # no rank falls silent while another still works
