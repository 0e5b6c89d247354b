"""The part `serving`: `vltrain serve` with its defaults, over HTTP, beside transformers and the card's bandwidth."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

import vltrain.serve.server  # noqa: F401 (once, for all cases)
from benchmarks.gpu_report import clients, peers
from benchmarks.gpu_report.fallbacks import instances
from benchmarks.gpu_report.harness.cases import Case, Context, Figures, Stage
from benchmarks.gpu_report.harness.follower import allow_ranks
from benchmarks.gpu_report.harness.machine import MACHINE, first_stages
from benchmarks.gpu_report.harness.processes import free_port
from benchmarks.gpu_report.models import large_model
from benchmarks.gpu_report.workload import Workload, share_of_bandwidth
from benchmarks.support.random_models import DENSE, MOE
from vltrain.cli.serve import serve
from vltrain.engine.worker.graphs import DecodeGraphs


def stages(context: Context) -> list[Stage]:
    """The most wanted first, in case the time runs out."""
    crowds, ranks = Workload.of(context).clients, 1 << (context.cards or 2).bit_length() - 1

    def served(title: str, name: str, crowds: tuple[int, ...], seconds: int, **flags: Any) -> Case:
        return Case(title, partial(_served, name, crowds, flags), seconds, needs=(MACHINE,))

    def peer(name: str) -> Case:
        return Case(f"{name}, transformers", partial(peers.generation, name, name), 80, needs=(MACHINE,))

    cases = [
        served(DENSE, DENSE, crowds, 140),
        served(MOE, MOE, crowds, 160),
        *map(peer, (DENSE, MOE)),
        *(served(f"{DENSE} in {kind}", DENSE, (1,), 70, quantization=kind) for kind in ("int4", "nf4")),
        served(f"{MOE} in int4", MOE, (1,), 80, quantization="int4"),
        served(f"{MOE} on several tensor ranks", MOE, crowds[:2], 120, tensor_parallel_size=ranks)._replace(
            unsuited="ranks that share a card can't be timed" if context.cards == 1 else None
        ),
    ]
    return [*first_stages(context), *([case] for case in cases)]


def _served(name: str, crowds: tuple[int, ...], flags: dict[str, Any], context: Context) -> Figures:
    """This process is the server. A thread waits for the clients, and then stops it as a service manager would."""
    model, work, port, began = large_model(context, name), Workload.of(context), free_port(), time.perf_counter()
    ranks, measured = flags.get("tensor_parallel_size", 1), Future[Figures]()

    def measure() -> None:
        try:
            while not _listens(port):
                time.sleep(0.05)
            figures: Figures = {"ranks": ranks, "start_up_seconds": time.perf_counter() - began}
            arguments = map(str, (port, work.prompt_tokens, work.new_tokens, *crowds))
            figures |= json.loads(subprocess.check_output([sys.executable, "-m", clients.__name__, *arguments]))
            measured.set_result({**figures, "replays": sum(graphs.replays for graphs in instances(DecodeGraphs))})
        except Exception as error:
            measured.set_exception(error)
        os.kill(os.getpid(), signal.SIGTERM)

    allow_ranks(ranks)
    threading.Thread(target=measure, daemon=True).start()
    serve(str(model), port=port, **flags)
    figures = measured.result()
    assert figures["replays"] or (ranks > 1 and not context.cards), "no decoding step was replayed"
    share = share_of_bandwidth(context, model, figures["tokens_per_s_at_1"] / ranks, flags.get("quantization"))
    return {**figures, "share_of_bandwidth_at_1": share, "reserved_gb": torch.cuda.max_memory_reserved() / 1e9}


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
