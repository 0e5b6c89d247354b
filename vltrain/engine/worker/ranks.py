"""Rank 0 starts the other ranks on this host, and sends them each pass and each command."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.runs.stored import find_run
from vltrain.checkpoint.runs.trained import TrainedFolder, TrainedModel, weights_of
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.input_message import InputMessage
from vltrain.engine.worker.rank import Rank, RankConfig
from vltrain.engine.worker.runner import ModelInput, Pending
from vltrain.errors import UserError
from vltrain.inputs.processors.base import Arrangement
from vltrain.parallel.codec import decode, encode
from vltrain.platform.device import choose_collectives, claim_device, require_devices

T = TypeVar("T")


class Ranks:
    """Rank 0, and the processes that follow it. They end when their connection closes, however it closes."""

    def __init__(
        self, folder: ModelFolder, options: EngineOptions, adapters: Sequence[str], largest_image: Arrangement | None
    ) -> None:
        # Whatever can be refused is refused before a process starts.
        options.check_layout(folder.config)
        require_devices(options.ranks)
        device = claim_device(0)
        options.check_quantisation(folder, device)
        choose_collectives(options.collectives, device, options.pipeline_parallel_size > 1)
        self.count = options.ranks
        self._followers: list[tuple[subprocess.Popen[bytes], Connection]] = []
        self._scratch = tempfile.TemporaryDirectory(prefix="vltrain-")
        self._threads, self._peers = torch.get_num_threads(), options.tensor_parallel_size - 1
        config = RankConfig(folder.name, options, adapters, largest_image, str(Path(self._scratch.name, "rendezvous")))
        try:
            if options.ranks > 1:
                weights_of(folder)  # refuses damaged files once, and not on each rank
            for number in range(1, options.ranks):
                self._start_follower(config, number)
            self.first = self._start_first(folder, config) if self._followers else Rank(folder, config, 0)
        except BaseException:
            self.close()
            raise

    def _start_follower(self, config: RankConfig, number: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working directory, which may be a model's folder, off the import path.
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            # A session of its own keeps Ctrl-C from reaching it while rank 0 finishes a step.
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        connection = Connection(ours.detach())
        self._followers.append((process, connection))
        connection.send_bytes(encode((config, number)))

    def _start_first(self, folder: ModelFolder, config: RankConfig) -> Rank:
        """On a thread, since it would wait for half an hour for a rank that has died."""
        started: Future[Rank] = Future()

        def start() -> None:
            try:
                started.set_result(Rank(folder, config, 0))
            except BaseException as error:
                started.set_exception(error)

        threading.Thread(target=start, name="vltrain-start", daemon=True).start()
        while not wait([started], timeout=0.1).done and not self.first_dead():
            pass
        if not started.done() or started.exception():  # another rank's fault may be the cause
            for number, (_, connection) in enumerate(self._followers, 1):
                with suppress(EOFError, ConnectionError):
                    if connection.poll():
                        raise UserError(f"rank {number}: {_receive(connection)}")
        if not started.done():
            raise UserError(
                f"rank {self.first_dead()} died while starting. Its output is above; it may have run out of memory."
            )
        return started.result()

    def first_dead(self) -> int | None:
        dead = (number for number, (process, _) in enumerate(self._followers, 1) if process.poll() is not None)
        return next(dead, None)

    def start(self, model_input: ModelInput) -> Pending:
        if followers := self._followers[: self._peers] if model_input.media_alone else self._followers:
            message = encode(InputMessage.of(model_input))
            for _, connection in followers:
                connection.send_bytes(message)
        return self.first.runner.start(model_input)

    def command(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        """Each rank's result of a method of `Rank`. If one refuses, so does this, once all have answered."""
        for _, connection in self._followers:
            connection.send_bytes(encode((method.__name__, arguments)))
        results = [_outcome(self.first, method, arguments), *(_receive(each) for _, each in self._followers)]
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def kill(self) -> None:
        """They hold nothing worth saving, and may be waiting inside a collective."""
        for process, _ in self._followers:
            process.kill()

    def close(self) -> None:
        self.kill()
        for process, connection in self._followers:
            process.wait()
            connection.close()
        self._scratch.cleanup()
        torch.set_num_threads(self._threads)


def _receive(connection: Connection) -> Any:
    return decode(connection.recv_bytes())


def _outcome(rank: Rank, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return method(rank, *arguments)
    except UserError as error:
        return error


def _end_with(parent: int) -> None:
    """Inside a collective, a rank would not notice that its connection has closed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _folder_of(config: RankConfig) -> ModelFolder:
    """Rank 0 names a whole model, or a checkpoint of full tuning, whose files it has checked."""
    run, _ = find_run(Path(config.model), checks_files=False) or (None, None)
    base = config.options.base_model
    if run and run.step:
        return TrainedFolder(TrainedModel(run.step, run.base(ModelFolder(base) if base else None)))
    return ModelFolder(config.model)


def _follow(connection: Connection) -> None:
    # A service manager may signal every process at once, and rank 0 still needs the others while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    with suppress(EOFError, ConnectionError):  # rank 0 has gone
        config, number = _receive(connection)
        try:
            rank = Rank(_folder_of(config), config, number)
        except UserError as error:
            return connection.send_bytes(encode(str(error)))
        while True:
            if isinstance(message := _receive(connection), InputMessage):
                rank.runner.start(message.model_input())
            else:
                name, arguments = message
                connection.send_bytes(encode(_outcome(rank, vars(Rank)[name], arguments)))


if __name__ == "__main__":
    _follow(Connection(int(sys.argv[1])))
