"""SIGKILL at seeded moments. The clock is the count of our own lines run, so a slow machine dies at the same places."""

import json
import os
import random
import signal
import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch.distributed as dist

import vltrain
from tests.support.ranks import run_ranks, try_ranks
from tests.support.runs import FULL, assert_same_update, column, outcome, recipe_for
from tests.support.samples import chat, noise, write_records
from vltrain import Run
from vltrain.checkpoint.runs import state
from vltrain.training.assembly import Assembly
from vltrain.training.job import Job
from vltrain.training.trainer import Trainer

PHASES = {"_start_folder": Assembly, "_step": Trainer, "_save": Trainer, "export": Job}
SAVE_EVERY = 2
RECORDS = [
    chat([noise(30, 20 + n, n), f"Number {n}?"] if n % 3 == 0 else [f"Say {n}."], "x" * n + "!") for n in range(7)
]


def write_half_and_die(write, path, *arguments):
    """Most lines of a save come before its first file, so kills at random lines may tear none."""
    write(path, *arguments)
    os.truncate(path, path.stat().st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)


def train_until(recipe, log, moment=None):
    """`moment` is a rank, a phase, which call of it, and a line. Gives the lines that each phase took."""
    rank, lengths, package = dist.get_rank(), {}, str(Path(vltrain.__file__).parent)

    def watched(phase, method, calls):
        def call(self, *arguments):
            lines, here = count(), (rank, phase, next(calls))

            def trace(frame, event, _):
                if not frame.f_code.co_filename.startswith(package):
                    return None
                if (*here, next(lines)) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace

            if phase == "_step" and rank == 0:
                with log.open("a") as file:
                    print(json.dumps([arguments[0].number, arguments[0].indices]), file=file)
            sys.settrace(trace if here == moment[:3] else None) if moment else sys.settrace(None if here[2] else trace)
            try:
                return method(self, *arguments)
            finally:
                sys.settrace(None)
                lengths.setdefault(phase, next(lines))
                if moment and here == moment[:3]:  # this call was shorter than the one that was measured
                    os.kill(os.getpid(), signal.SIGKILL)

        return call

    for phase, owner in PHASES.items():
        setattr(owner, phase, watched(phase, getattr(owner, phase), count()))
    if moment and moment[:2] == (rank, "tear"):
        state.write_tensors = partial(write_half_and_die, state.write_tensors)
    vltrain.train(recipe)
    return lengths


def steps_in(log):
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


@pytest.mark.parametrize(
    ("kills", "layouts"),
    [
        (6, [(1, {"zero": 2})]),
        pytest.param(6, [(2, {"zero": 2})], marks=pytest.mark.full),
        pytest.param(20, [(2, {"expert": 2, "zero": 3})], marks=pytest.mark.full),
        pytest.param(20, [(2, {}), (3, {})], marks=pytest.mark.full),
        pytest.param(20, [(2, {"tensor": 2}), (2, {"zero": 3})], marks=pytest.mark.full),
        pytest.param(20, [(2, {"expert": 2}), (2, {"expert": 1})], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_killed_run_ends_as_an_unbroken_one(tiny, tmp_path, kills, layouts):
    """Each restart takes the next of the layouts."""
    model, data = tiny("qwen3_vl_moe"), write_records(tmp_path / "train.jsonl", RECORDS)
    settings = {"steps": kills + 2, "batch_size": 3, "schedule": "cosine", "save_every": SAVE_EVERY, "keep_last": 2}

    def recipe(output, layout):
        media = {"feature_cache_mb": 0}
        return recipe_for(model, data, tmp_path / output, tune=FULL, train=settings, parallel=layout, media=media)

    lengths = [
        run_ranks(ranks, train_until, recipe(f"unbroken{n}", layout), tmp_path / f"unbroken{n}.log")
        for n, (ranks, layout) in enumerate(layouts)
    ]
    unbroken, order = Run(tmp_path / "unbroken0"), dict(steps_in(tmp_path / "unbroken0.log"))
    chance, last_step, torn_saves = random.Random(0), 0, 0
    phases = [*(["_save", "_step", "tear", "_step", "_start_folder"] * kills)[: kills - 1], "export", None]
    for number, phase in enumerate(phases):
        ranks, layout = layouts[number % len(layouts)]
        victim, log = chance.randrange(ranks) * (phase in ("_save", "_step", "tear")), tmp_path / f"{number}.log"
        call = {"_step": chance.randrange(4), "_save": chance.randrange(2)}.get(phase, 0)
        line = phase and int(chance.uniform(0, 0.9) * lengths[number % len(layouts)][victim].get(phase, 0))
        ending = try_ranks(ranks, train_until, recipe("killed", layout), log, (victim, phase, call, line))
        assert ending.codes[victim] == (-signal.SIGKILL if phase else 0), ending
        torn_saves += any(tmp_path.glob("killed/checkpoints/.step-*"))
        if steps := steps_in(log):
            assert all(order[step] == records for step, records in steps)
            assert last_step - SAVE_EVERY < steps[0][0] <= last_step + 1
            last_step = steps[-1][0]
    assert torn_saves

    killed = Run(tmp_path / "killed")
    assert column(killed, "step") == list(order)
    assert sorted(path.name for path in killed.folder.glob("checkpoints/*")) == sorted(
        f"step-{n}" for n in (kills, kills + 2)
    )
    assert_same_update(killed, model, outcome(unbroken))
    if len(layouts) == 1:
        assert column(killed, "loss") == column(unbroken, "loss")
        assert (killed.export / "model.safetensors").read_bytes() == (
            unbroken.export / "model.safetensors"
        ).read_bytes()
