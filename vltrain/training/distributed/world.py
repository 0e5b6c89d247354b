"""The job's ranks: joining them, and agreeing among them."""

import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vltrain.errors import UserError, located
from vltrain.parallel.codec import decode, encode
from vltrain.parallel.mesh import SINGLE, Mesh
from vltrain.platform.device import Choice, choose_collectives, claim_device, device_count, use_expandable_segments
from vltrain.platform.host import interface_towards, own_cores, reuse_freed_memory, share_cores
from vltrain.training.distributed.placement import LOOPBACK, Placement, check_world_size, read_placement
from vltrain.training.distributed.rendezvous import rendezvous
from vltrain.training.distributed.watchdog import Watchdog
from vltrain.training.recipe.sections.train import Parallel

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Ranks wait for each other through downloads, data checks and their shares of an evaluation.
_PATIENCE = timedelta(hours=6)
_TIMEOUTS_TO_JOIN = 5  # hosts may be started by hand, or import from a cold file system


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    mesh: Mesh
    host_group: Any  # on the CPU, so that exchanging small Python values never waits for the device

    def gather(self, value: T) -> list[T]:
        """Every rank's value, which must be one that `parallel.codec` carries."""
        if self.size == 1:
            return [value]
        message = encode(value)
        lengths = torch.empty((self.size, 1), dtype=torch.int64)
        dist.all_gather(list(lengths), torch.tensor([len(message)]), self.host_group)
        own = torch.frombuffer(bytearray(message.ljust(int(lengths.max()))), dtype=torch.uint8)
        padded = own.new_empty(self.size, len(own))
        dist.all_gather(list(padded), own, self.host_group)
        return [decode(row[:length].data) for row, [length] in zip(padded.numpy(), lengths.tolist(), strict=True)]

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
    return read_placement().local_size


def launched_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else read_placement().size


@contextmanager
def join_world(layout: Parallel, output: Path) -> Iterator[World]:
    """Join the launcher's ranks, or stand alone when there is no launcher. A group that exists already is used.

    `output` is a folder that all hosts share, and that no other run uses.
    """
    placement = read_placement()
    with ExitStack() as stack:
        use_expandable_segments()
        # A launcher may show each rank only its own GPU.
        device = claim_device(placement.local_rank % (device_count() or 1))
        with located("parallel.collectives"):
            collectives = choose_collectives(layout.collectives, device, layout.expert > 1)
        reuse_freed_memory()
        # It outlasts the group, whose end can hang.
        watchdog = stack.enter_context(closing(Watchdog(layout.timeout)))
        if is_own_group := not dist.is_initialized():
            stack.enter_context(_own_group(placement, collectives, output, _TIMEOUTS_TO_JOIN * layout.timeout))
        elif layout.collectives not in ("auto", backend := dist.get_backend()):
            raise UserError(
                f"parallel.collectives is {layout.collectives}, but the caller's group uses {backend}. Use auto."
            )
        elif placement.is_on_one_host and placement.size == dist.get_world_size():
            stack.enter_context(_listening_towards(LOOPBACK, "GLOO", "NCCL"))
        host_group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        mesh = Mesh.over_world(layout.tensor, layout.expert)
        world = World(dist.get_rank(), dist.get_world_size(), device, mesh, host_group)
        if is_own_group and world.size > 1 and collectives.name == "nccl":
            _check_gpus(world)
        _share_cores(world)
        stack.enter_context(_variables({"LOCAL_RANK": str(placement.local_rank)}))
        watchdog.start(world.gather(secrets.token_hex(8))[0])
        # DeepSpeed takes the local rank for the GPU's index, and insists that Open MPI's is the same.
        index = str(placement.local_rank if device.index is None else device.index)
        names = os.environ.keys() & {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"}
        with _variables(dict.fromkeys(names, index)), watchdog.blaming():
            yield world
            world.gather(None)  # no rank falls silent while another still works


@contextmanager
def _own_group(placement: Placement, collectives: Choice, output: Path, patience: float) -> Iterator[None]:
    check_world_size(placement)
    if placement.warning:
        logger.warning(placement.warning)
    if placement.launcher in ("srun", "mpirun") and placement.local_size < device_count():
        logger.warning(
            "%s started %d rank(s) on this host, though each sees %d GPUs. Start a task for each GPU to use them all.",
            *(placement.launcher, placement.local_size, device_count()),
        )
    store, first_host = rendezvous(placement, output, patience)
    # Between hosts NCCL knows best, but gloo takes the address of this host's name, which is often loopback.
    towards = (LOOPBACK, "GLOO", "NCCL") if placement.keeps_to_loopback else (first_host, "GLOO")
    with _listening_towards(*towards):
        dist.init_process_group(collectives.name, store=store, rank=placement.rank, world_size=placement.size)
        try:
            if placement.size > 1:
                logger.info("Collectives: %s.", collectives)
            yield
        finally:
            dist.destroy_process_group()


def _listening_towards(host: str | None, *back_ends: str) -> AbstractContextManager[None]:
    """The back ends listen on the interface that leads to the host, unless the user has named another.

    On loopback NCCL's ranks only find each other. Their tensors still go by NVLink, PCIe or shared memory.
    """
    unset = [name for each in back_ends if not os.environ.get(name := f"{each}_SOCKET_IFNAME")]
    interface = host and interface_towards(host)
    return _variables(dict.fromkeys(unset, interface) if interface else {})


def _check_gpus(world: World) -> None:
    """NCCL would fail on a shared GPU only at its first collective, after the weights are loaded."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    card = visible if visible.startswith("MIG-") else str(torch.cuda.get_device_properties(world.device).uuid)
    cards = world.gather((os.environ.get("NCCL_HOSTID", socket.gethostname()), card))
    for rank, each in enumerate(cards):
        if (first := cards.index(each)) != rank:
            raise UserError(f"ranks {first} and {rank} have the same GPU. Start fewer ranks, or give them more GPUs.")


def _share_cores(world: World) -> None:
    """srun and mpirun may have bound each rank to cores of its own."""
    host, cores = socket.gethostname(), own_cores()
    share_cores(sum(name == host and bool(theirs & cores) for name, theirs in world.gather((host, cores))))


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
