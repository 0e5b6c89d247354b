"""One case's processes: starting them, what each does, and ending them all."""

import faulthandler
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.gpu_report.fallbacks import refuse_fallbacks
from benchmarks.gpu_report.harness.cases import Case, Context, Figures, subprocess_variables

_SECONDS_TO_TOUCH_A_CARD = 30


class Outcome(NamedTuple):
    status: str
    figures: Figures
    traceback: str
    output: str


def start_method(context: Context) -> str:
    """A fork spares each case its imports, unless one of those has started CUDA."""
    if not context.cards:
        return "fork"
    probe = multiprocessing.get_context("fork").Process(target=lambda: torch.ones(1, device="cuda").item())
    probe.start()
    probe.join(_SECONDS_TO_TOUCH_A_CARD)
    probe.kill()
    if probe.exitcode != 0:
        print("A forked process can't use the GPU, so each case starts afresh, which takes longer.", flush=True)
    return "fork" if probe.exitcode == 0 else "spawn"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def sharing_variables(rank: int, ranks: int, cards: int) -> dict[str, str]:
    """NCCL lets ranks share a card only if it takes them for different hosts."""
    if not 0 < cards < ranks:
        return {}
    return {"NCCL_HOSTID": f"host-{rank // cards}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class Running:
    def __init__(self, case: Case, context: Context, method: str, seconds: float, is_alone: bool) -> None:
        self.case, self.began, self._seconds = case, time.monotonic(), seconds
        self._folder, port = Path(tempfile.mkdtemp(dir=context.scratch)), free_port()
        starter: Any = multiprocessing.get_context(method)
        self._ranks = [
            starter.Process(target=_be_rank, args=(case, context, rank, port, self._folder, is_alone))
            for rank in range(case.ranks)
        ]
        for process in self._ranks:
            process.start()

    def is_over(self) -> bool:
        codes = [process.exitcode for process in self._ranks]
        return None not in codes or any(codes) or time.monotonic() - self.began > self._seconds

    def end(self) -> Outcome:
        codes = [process.exitcode for process in self._ranks]
        if is_late := None in codes and not any(codes):
            self._ask_for_stacks()
        for process in self._ranks:
            _kill_with_descendants(process.pid)
            process.join(5)
        output, stacks, errors = (
            "\n".join(path.read_text("utf-8", "replace") for path in sorted(self._folder.glob(pattern)))
            for pattern in ("*.log", "*.stacks", "*.error")
        )
        if is_late:
            return Outcome("timed out", {}, f"{stacks}\nIt had {self._seconds:.0f} seconds.", output)
        if any(codes) or not (result := self._folder / "0.json").exists():
            return Outcome("failed", {}, errors or f"{stacks}\nIt gave no result; the exit codes are {codes}.", output)
        return Outcome("passed", json.loads(result.read_text()), "", output)

    def _ask_for_stacks(self) -> None:
        """Each rank writes down where its threads are."""
        for process in self._ranks:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
        for _ in range(10):
            time.sleep(0.1)
            if any(path.stat().st_size for path in self._folder.glob("*.stacks")):
                break


def _kill_with_descendants(pid: int) -> None:
    """Its process group, and the children that have left that, as an engine's ranks do."""
    members = []
    with suppress(psutil.Error):
        members = [process := psutil.Process(pid), *process.children(recursive=True)]
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    for member in members:
        with suppress(psutil.Error):
            member.kill()


def _be_rank(case: Case, context: Context, rank: int, port: int, folder: Path, is_alone: bool) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    log, stacks = ((folder / f"{rank}.{kind}").open("w", buffering=1) for kind in ("log", "stacks"))
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = log
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    logging.getLogger("vltrain").setLevel(logging.INFO if rank == 0 else logging.WARNING)
    logging.getLogger("vltrain").addHandler(logging.StreamHandler())
    os.environ.update(subprocess_variables(), VLTRAIN_REPORT_CASE=folder.name)
    if case.ranks > 1:  # as a launcher would
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": case.ranks}
        place |= {"LOCAL_SIZE": case.ranks, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
        os.environ.update(sharing_variables(rank, case.ranks, context.cards))
    if not is_alone:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    code = 1
    try:
        figures = case.run(context)
        refuse_fallbacks()
        (folder / f"{rank}.json").write_text(json.dumps(_rounded(figures)))
        code = 0
    except BaseException:  # an exit or a skip too
        (folder / f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
    finally:
        log.flush()
        os._exit(code)  # tearing a failed rank down could hang


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.5g}") if isinstance(value, float) else value
