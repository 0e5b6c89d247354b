"""Brings a job's ranks to one store, and keeps those of other jobs out.

torch's own rendezvous takes any process that calls at the port, and waits for missing ones without a word.
"""

import hashlib
import ipaddress
import json
import logging
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from vltrain.errors import UserError
from vltrain.platform.paths import write_whole
from vltrain.training.distributed.placement import LOOPBACK, Placement

logger = logging.getLogger(__name__)

_STORE_TIMEOUT = timedelta(minutes=30)  # torch's own
_SECONDS_TO_MENTION, _SECONDS_IF_MAYBE_ALONE, _SECONDS_TO_ANSWER = 20, 60, 10
_OTHER_PORT = "Choose another with MASTER_PORT, or with --master_port under deepspeed."

# Kept for the process's life: in a second run, a rank could otherwise reach the store that rank 0 is about to close.
_stores: dict[Placement, tuple[dist.Store, str]] = {}
_runs = count()


def rendezvous(placement: Placement, output: Path, patience: float) -> tuple[dist.Store, str | None]:
    """A store for one run, once every rank has come, and the address at which the others reach rank 0's host."""
    if placement.size == 1:
        return dist.HashStore(), None
    # torchrun has brought the hosts together. Unless its agent holds the store, rank 0 opens one everywhere.
    agent_holds_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if "TORCHELASTIC_RUN_ID" in os.environ and (agent_holds_store or not placement.keeps_to_loopback):
        return dist.PrefixStore(f"run {next(_runs)}", next(dist.rendezvous("env://"))[0]), placement.address
    if not placement.job and not (placement.address and placement.port):
        raise UserError(
            f"WORLD_SIZE is {placement.size}, but MASTER_ADDR and MASTER_PORT are not both set, so the ranks can't "
            "find each other. Set them to rank 0's host and a free port there."
        )
    if placement not in _stores:
        _stores[placement] = _Meeting(placement, output, patience).attend()
    store, address = _stores[placement]
    return dist.PrefixStore(f"run {next(_runs)}", store), address


class _Meeting:
    def __init__(self, placement: Placement, output: Path, patience: float) -> None:
        self._place, self._patience, self._start = placement, patience, time.monotonic()
        # Where the launcher doesn't name the job, its output tells it from others.
        folder = output.absolute() if placement.is_on_one_host else output
        self._name = hashlib.sha256(os.fsencode(f"{placement.job} {folder}")).hexdigest()[:16]
        self._file = (Path(tempfile.gettempdir()) if placement.is_on_one_host else output) / f".vltrain-{self._name}"

    def attend(self) -> tuple[dist.Store, str]:
        with ExitStack() as stack:
            try:
                store, address = self._serve(stack) if self._place.rank == 0 else self._connect()
                return store, self._wait_for_all(store, address)
            except dist.DistError:
                raise UserError("rank 0 left before all ranks had joined. Its output says why.") from None

    def _serve(self, stack: ExitStack) -> tuple[dist.Store, str]:
        place = self._place
        may_move = not place.address and (place.is_on_one_host or not place.port)
        store = self._listen(place.port or 0) or (self._listen(0) if may_move else None)
        if store is None:
            raise UserError(f"port {place.port} is taken on rank 0's host, perhaps by another run. {_OTHER_PORT}")
        store.set("vltrain/job", json.dumps([self._name, place.size]))
        if not place.address:
            stack.callback(self._file.unlink, missing_ok=True)
            self._publish([LOOPBACK] if place.is_on_one_host else _own_addresses(), store.port)
        return store, LOOPBACK

    def _listen(self, port: int) -> dist.TCPStore | None:
        """Unless it is handed a socket, a store listens on every interface: the name is only for its own client."""
        options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True}  # shared with the caller's own
        with suppress(OSError, dist.DistNetworkError):
            if self._place.keeps_to_loopback and port not in _own_ports():
                listener = socket.create_server((LOOPBACK, port))
                port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
            return dist.TCPStore(LOOPBACK, port, is_master=True, timeout=_STORE_TIMEOUT, **options)
        return None

    def _publish(self, addresses: list[str], port: int) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._file, json.dumps([[address, port] for address in addresses]))
        except OSError as error:
            raise UserError(
                f"rank 0 can't leave its address in {self._file.parent} ({error.strerror}). Set MASTER_ADDR to it."
            ) from None

    def _endpoints(self) -> list[tuple[str, int]]:
        if self._place.address and self._place.port:
            return [(LOOPBACK if self._place.keeps_to_loopback else self._place.address, self._place.port)]
        with suppress(OSError, ValueError):
            if self._file in self._file.parent.iterdir():  # NFS remembers for a while that a name was missing
                return json.loads(self._file.read_text())
        return []

    def _connect(self) -> tuple[dist.Store, str]:
        place, cause = self._place, ""
        for is_time_to_mention in self._polls():
            cause = f"rank 0 has left no address in {self._file.parent.resolve()}"
            for host, port in self._endpoints():
                try:
                    with socket.create_connection((host, port), timeout=2) as probe:
                        address = probe.getpeername()[0]
                except OSError as error:
                    cause = f"rank 0 doesn't answer at {host}:{port} ({error.strerror or error})"
                    continue
                if store := self._enter(address, port):
                    return store, address
                cause = f"port {port} of {host} belongs to another run, or to one with another output"
                if place.address:
                    raise UserError(f"{cause}. {_OTHER_PORT}")
            if is_time_to_mention:
                logger.error("Rank %d of %d is waiting: %s.", place.rank, place.size, cause)
        raise UserError(
            f"rank {place.rank} could not join the job in {self._patience:g} s: {cause}. See that it has started, "
            "or set MASTER_ADDR to an address of its host that all hosts can reach."
        )

    def _enter(self, address: str, port: int) -> dist.Store | None:
        """The store there, if it is this job's."""
        try:
            store = dist.TCPStore(address, port, timeout=timedelta(seconds=_SECONDS_TO_ANSWER))
            name, size = json.loads(store.get("vltrain/job"))
        except dist.DistError:
            return None
        if name != self._name:
            return None
        store.set_timeout(_STORE_TIMEOUT)
        if size != self._place.size:
            fault = f"rank 0's host counts {size} ranks in the job, and another host {self._place.size}"
            store.set("vltrain/fault", f"{fault}. Give each host as many GPUs, or the same --num-gpus.")
        return store

    def _wait_for_all(self, store: dist.Store, address: str) -> str:
        place, keys = self._place, [f"vltrain/rank {rank}" for rank in range(self._place.size)]
        if store.add(f"vltrain/claims {place.rank}", 1) > 1:
            raise UserError(f"two processes claim to be rank {place.rank}. If they are of two runs: {_OTHER_PORT}")
        if not store.check(["vltrain/fault"]):
            store.set(keys[place.rank], address)

        def missing() -> list[int]:
            return [rank for rank, key in enumerate(keys) if not store.check([key])]

        for is_time_to_mention in self._polls():
            if store.check(["vltrain/fault"]):
                fault = store.get("vltrain/fault").decode()
                time.sleep(1 if place.rank == 0 else 0)  # for the others to read it
                raise UserError(fault)
            if store.check(keys):
                # On rank 0's host its own name often means loopback. Other hosts know better.
                seen = [each.decode() for each in store.multi_get(keys)]
                return next((each for each in [address, *seen] if not ipaddress.ip_address(each).is_loopback), address)
            if is_time_to_mention and place.rank == 0:
                logger.warning("Waiting for %s to join.", _ranks(missing(), place.size))
            if place.may_be_alone and self._waited > _SECONDS_IF_MAYBE_ALONE and len(missing()) == place.size - 1:
                break
        cure = "See that they have started, and can reach rank 0's host; MASTER_ADDR names it."
        if place.keeps_to_loopback:
            cure = "See that they have started on this host. For several hosts, "
            cure += "LOCAL_WORLD_SIZE must be the number of ranks on each."
        if place.launcher == "srun":
            cure += (
                " A batch script or a shell must put srun before the command, or unset SLURM_PROCID to use one host."
            )
        raise UserError(f"{_ranks(missing(), place.size)} did not join in {self._waited:.0f} s. {cure}")

    @property
    def _waited(self) -> float:
        return time.monotonic() - self._start

    def _polls(self) -> Iterator[bool]:
        """Until patience ends. One of them is true, when the wait has grown long."""
        has_mentioned = False
        while True:
            is_long = self._waited > _SECONDS_TO_MENTION
            yield is_long and not has_mentioned
            has_mentioned = is_long
            if self._waited > self._patience:
                return
            time.sleep(1 if is_long else 0.05)


def _ranks(ranks: list[int], size: int) -> str:
    return f"{len(ranks)} of {size} ranks ({', '.join(map(str, ranks[:8]))}{', ...' if ranks[8:] else ''})"


def _own_ports() -> set[int]:
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def _own_addresses() -> list[str]:
    """The host's name comes first, but not every cluster can resolve it."""
    addresses = (each for interface in psutil.net_if_addrs().values() for each in interface)
    numbers = [each.address for each in addresses if each.family == socket.AF_INET]
    return [socket.gethostname(), *(each for each in numbers if not ipaddress.ip_address(each).is_loopback)]
