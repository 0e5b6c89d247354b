"""Tensor-parallel serving: rank 0 starts the other ranks on this host and sends them each step."""

import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.engine.media_encoder import FeatureCache
from vltrain.engine.options import EngineOptions
from vltrain.engine.runner import Runner, Work
from vltrain.errors import UserError
from vltrain.parallel.mesh import ALONE, Group, Mesh
from vltrain.platform.device import DTYPES, choose_dtype, claim_device
from vltrain.platform.host import reuse_freed_memory, share_cores


class Ranks:
    """Rank 0's runner, and the processes that follow it. They end when their connection closes, however it closes."""

    def __init__(self, folder: ModelFolder, options: EngineOptions) -> None:
        size = options.tensor_parallel_size
        # Whatever can be refused is refused before a process starts.
        folder.config.check_tensor_parallel(size)
        claim_device(size - 1)
        self._followers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        self._scratch = tempfile.TemporaryDirectory(prefix="vltrain-")
        self._threads = torch.get_num_threads()
        store = str(Path(self._scratch.name, "rendezvous"))
        try:
            if size > 1:
                Weights(folder)
            for rank in range(1, size):
                self._start_follower((folder.name, options, rank, store))
            for _, connection in self._followers:
                connection.recv()  # fails at once if the process died, where the rendezvous would wait
            self.runner = _start_rank(folder, options, 0, store)
        except BaseException:
            self.close()
            raise

    def _start_follower(self, task: tuple[str, EngineOptions, int, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            # A session of its own keeps Ctrl-C from reaching it while rank 0 finishes a step.
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        connection = Connection(ours.detach())
        self._followers.append((process, connection))
        connection.send(task)

    @property
    def alive(self) -> bool:
        return all(process.poll() is None for process, _ in self._followers)

    def announce(self, work: Work) -> None:
        for _, connection in self._followers:
            for item in chain(work.media_alone, *(segment.media for segment in work.segments)):
                item.load()
            connection.send(work)

    def close(self) -> None:
        for process, connection in self._followers:
            connection.close()
            process.kill()  # it holds nothing worth saving, and may be waiting inside a collective
            process.wait()
        self._scratch.cleanup()
        torch.set_num_threads(self._threads)


def _start_rank(folder: ModelFolder, options: EngineOptions, rank: int, store: str) -> Runner:
    device, size = claim_device(rank), options.tensor_parallel_size
    share_cores(size)
    reuse_freed_memory()
    dtype = choose_dtype(options.dtype, DTYPES.get(folder.stored_dtype, torch.float32), device)
    group = _private_group(rank, size, store, device) if size > 1 else ALONE
    return Runner(Weights(folder, Mesh(tensor=group)).load(dtype, device), FeatureCache(), options)


def _private_group(rank: int, size: int, path: str, device: torch.device) -> Group:
    """Leaves torch's default group alone, which the caller's program or another engine may be using."""
    store = dist.FileStore(path, size)
    if device.type == "cuda":
        return Group(rank, size, dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options()))
    gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    gloo._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return Group(rank, size, dist.ProcessGroupGloo(store, rank, size, gloo))


def _follow(connection: Connection) -> None:
    with suppress(EOFError, ConnectionError, UserError):  # rank 0 has gone, or reports the same fault
        model, options, rank, store = connection.recv()
        folder = ModelFolder(model)
        connection.send(None)
        runner = _start_rank(folder, options, rank, store)
        while True:
            runner.run(connection.recv())


if __name__ == "__main__":
    _follow(Connection(int(sys.argv[1])))
