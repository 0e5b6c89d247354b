"""Starts a rank for each GPU on this host, and ends them together.

DeepSpeed's launcher reads CUDA_VISIBLE_DEVICES only as numbers, and not at all when given a count.
"""

import logging
import math
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import IO

import torch

from vltrain.errors import UserError
from vltrain.training.distributed.launcher import PARENT
from vltrain.training.distributed.placement import JOB_ID, LOOPBACK, Placement
from vltrain.training.distributed.stopping import SIGNALS, handling, is_repeated

logger = logging.getLogger(__name__)

Rank = subprocess.Popen[bytes]

_SECONDS_TO_END = 30
_SECONDS_FOR_A_LAST_WORD = 0.5


def _named_gpus() -> list[str]:
    names = (name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return list(takewhile(lambda name: name[:1].isdecimal() or name.startswith(("GPU-", "MIG-")), names))


def _mig_instances() -> list[str]:
    """CUDA shows a process only one instance of a card, so they are counted by name, and each rank is shown its own."""
    names = _named_gpus()
    return names if any(name.startswith("MIG-") for name in names) else []


def visible_gpus() -> int:
    count = torch.cuda.device_count()
    return count and (len(_mig_instances()) or count)


def ranks_to_start(task: Placement, on_host: int | None) -> int:
    """This process's share of the ranks that the user wants on its host, by default one for each GPU."""
    gpus, named = visible_gpus(), _named_gpus()
    shown = f"CUDA_VISIBLE_DEVICES={','.join(named)}"
    if gpus < len(named):
        logger.warning("%s names %d GPU(s), but CUDA finds %d of them.", shown, len(named), gpus)
    if on_host is None:
        owns_them = task.local_size == 1 or (task.launcher == "srun" and "SLURM_GPUS_PER_TASK" in os.environ)
        return max(1, gpus) if owns_them and task.launcher != "RANK" else 1
    count, rest = divmod(on_host, task.local_size)
    if rest:
        raise UserError(
            f"--num-gpus is {on_host}, but the launcher has started {task.local_size} processes on this host. Leave "
            "the flag out, or give a multiple of that."
        )
    if 0 < (limit := gpus or len(named)) < count:
        cause = f"{shown} gives" if named else "this host has"
        raise UserError(f"--num-gpus is {on_host}, but {cause} {limit} GPU(s). Ask for fewer, or make more visible.")
    return count


def run_ranks(task: Placement, count: int, arguments: Sequence[str], output: IO[str] | None = None) -> int:
    """Run `python ARGUMENTS` as `count` ranks in this task's place. Gives the first failure's exit status, or 0."""
    with ExitStack() as stack:
        outdated: tuple[str, ...] = ()
        if task.size == 1:
            outdated = ("TORCHELASTIC_",)  # these would send the ranks to an outer torchrun's store
            port = task.port or _reserve_port(stack.enter_context(socket.socket()))
            task = replace(task, address=LOOPBACK, port=port, job=secrets.token_hex(8))
        processes: list[Rank] = []
        stack.callback(_kill, processes)
        caught = stack.enter_context(_passing_on_signals(processes))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(outdated)}
        for rank in task.divided(count):
            variables = {**inherited, **rank.variables(), JOB_ID: task.job or task.launcher, PARENT: str(os.getpid())}
            if instances := _mig_instances():
                variables["CUDA_VISIBLE_DEVICES"] = instances[rank.local_rank % len(instances)]
            command = [sys.executable, "-u", *arguments]
            processes.append(subprocess.Popen(command, env=variables, stdout=output, stderr=output))
            if caught:
                raise SystemExit(128 + caught[0])
        return _wait(processes, task.rank * count, caught)


def _reserve_port(holder: socket.socket) -> int:
    """While it is bound the system gives the port to nobody else, and as it doesn't listen, rank 0 can."""
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    return holder.getsockname()[1]


@contextmanager
def _passing_on_signals(processes: Sequence[Rank]) -> Iterator[list[int]]:
    """The first asks the ranks to stop, and they take the time that they need to save. The second ends them."""
    caught: list[int] = []
    first_at = 0.0

    def handle(number: int, _: object) -> None:
        nonlocal first_at
        if not caught:
            caught.append(number)
            first_at = time.monotonic()
            for process in processes:
                process.terminate()
        elif is_repeated(number, time.monotonic() - first_at):
            for process in processes:
                process.terminate()
            time.sleep(_SECONDS_FOR_A_LAST_WORD)
            raise SystemExit(128 + caught[0])

    with handling(handle):
        yield caught
    if caught:
        raise SystemExit(128 + caught[0])


def _wait(processes: Sequence[Rank], first_rank: int, caught: Sequence[int]) -> int:
    """A rank that was stopped has told the others, which may still be closing their logs."""
    deadline, stopped = math.inf, {128 + number for number in SIGNALS}
    while True:
        statuses = [process.poll() for process in processes]
        is_stopping = bool(caught) or deadline < math.inf
        for rank, status in enumerate(statuses, first_rank):
            if status and status < 0 and not (is_stopping and -status in SIGNALS):
                hint = " The host may have run out of memory." if -status == signal.SIGKILL else ""
                logger.error("error: rank %d was ended by a signal: %s.%s", rank, signal.strsignal(-status), hint)
                return 128 - status
            if status and status > 0 and status not in stopped:
                return status
        if any(statuses) and deadline == math.inf:
            deadline = time.monotonic() + _SECONDS_TO_END
            for process in processes:
                process.terminate()
        if None not in statuses or time.monotonic() > deadline:
            return max(status or 0 for status in statuses)
        time.sleep(0.1)


def _kill(processes: Sequence[Rank]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
