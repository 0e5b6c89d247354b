"""The processes that started this rank: whether they still live, and the command that the user gave them."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

PARENT = "VLTRAIN_PARENT"  # from `vltrain train` to the ranks that it starts: its process id
COMMAND = "VLTRAIN_COMMAND"  # from a script that wraps the launcher: how it was itself started

_DEEPSPEED = {"deepspeed", "deepspeed.pt", "ds", "deepspeed.launcher.runner"}
_DEEPSPEED_HOST = "deepspeed.launcher.launch"  # what `deepspeed` starts on each host, and what starts the ranks
_TORCH = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"}
_MPI = {"mpirun", "mpiexec", "mpiexec.hydra", "mpirun.openmpi", "orterun", "prterun"}


class Launcher:
    """Only known launchers count. A shell may well end before the job that it has started."""

    def __init__(self) -> None:
        parent, chain = os.environ.get(PARENT), {}
        with suppress(psutil.Error):
            for process in psutil.Process().parents():
                words = process.cmdline()
                if str(process.pid) == parent or _program(words) in {*_DEEPSPEED, _DEEPSPEED_HOST, *_TORCH, *_MPI}:
                    chain[process] = words
        self._chain: dict[psutil.Process, list[str]] = chain  # from the innermost
        self._cards = ""
        with suppress(psutil.Error):  # as the user set it, before a launcher did
            self._cards = [psutil.Process(), *chain][-1].environ().get("CUDA_VISIBLE_DEVICES", "")
        self._ranks: set[psutil.Process] = set()
        programs = {_program(words) for words in chain.values()}
        # `deepspeed` passes this option on to the launcher that is its own child, and not to those behind ssh.
        has_runner = any(word.startswith("--log_level=") for each in self._deepspeed() for word in chain[each])
        is_orphan = bool(parent) and all(str(process.pid) != parent for process in chain)
        self._was_gone = is_orphan or (has_runner and not programs & _DEEPSPEED)

    def __bool__(self) -> bool:
        return bool(self._chain)

    def is_gone(self) -> bool:
        return self._was_gone or not all(map(_lives, self._chain))

    def note_ranks(self) -> None:
        """Once all have been started."""
        for process in list(self._chain)[:1]:
            with suppress(psutil.Error):
                self._ranks = {child for child in process.children() if child.cmdline()[:1] == sys.orig_argv[:1]}

    def has_lost_a_rank(self) -> bool:
        return not all(map(_lives, self._ranks))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend DeepSpeed's launcher, so that it can't kill this rank. It goes on even if this rank dies inside."""
        script = 'kill -STOP "$0"; read -r _; kill -CONT "$0"'
        with ExitStack() as stack:
            for process in filter(_lives, self._deepspeed()):
                command = ["sh", "-c", script, str(process.pid)]
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
            yield

    def how_to_resume(self, ranks: int) -> str:
        words = [sys.orig_argv, *self._chain.values()][-1]
        if command := os.environ.get(COMMAND):
            return f"To resume, run: {command}"
        if _program(words) in {"", "-c", "ipython", "ipykernel_launcher"}:
            return "To resume, call vltrain.train with the same recipe."
        is_task = "SLURM_STEP_ID" in os.environ and "SLURM_PTY_PORT" not in os.environ
        if self._was_gone or _program(words) == _DEEPSPEED_HOST or (ranks > 1 and not self._chain and not is_task):
            return "To resume, run the same command again."  # it can't be seen from here
        if is_task:
            return f"To resume, run with the same options: srun {_as_typed(words)}"
        cards = f"CUDA_VISIBLE_DEVICES={shlex.quote(self._cards)} " if self._cards else ""
        return f"To resume, run: {cards}{_as_typed(words)}"

    def _deepspeed(self) -> list[psutil.Process]:
        return [process for process, words in self._chain.items() if _program(words) == _DEEPSPEED_HOST]


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _program(words: list[str]) -> str:
    """For Python, its script or module."""
    if words and Path(words[0]).name.lower().startswith("python"):
        words = [word for word in words[1:] if word == "-c" or not word.startswith("-")]
    return Path(words[0]).name if words else ""


def _as_typed(words: list[str]) -> str:
    """The system shows an installed command as its interpreter and its whole path."""
    for start in (1, 0):
        if words[start:] and shutil.which(name := Path(words[start]).name) == words[start]:
            return shlex.join([name, *words[start + 1 :]])
    return shlex.join(words)
