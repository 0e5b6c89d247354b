"""Signals to ranks. The clock is the count of our own functions called, so a slow machine stops at the same places."""

import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

import vltrain
from tests.support.ranks import run_ranks, try_ranks
from tests.support.runs import FULL, column, recipe_for
from tests.support.samples import chat, noise, write_records
from vltrain import Run
from vltrain.training.distributed.zero import Zero
from vltrain.training.evaluation.evaluator import Evaluator

RECORDS = [
    chat([noise(30, 20 + n, n), f"Number {n}?"] if n % 3 == 0 else [f"Say {n}."], "x" * n + "!") for n in range(7)
]
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@pytest.fixture
def recipe(tiny, tmp_path):
    model, data = tiny("idefics3"), write_records(tmp_path / "train.jsonl", RECORDS)
    held_out = write_records(tmp_path / "held_out.jsonl", RECORDS[:3])

    def make(output="run", layout=None, eval_every=100, **settings):
        return recipe_for(
            *(model, data, tmp_path / output),
            data={"validation": held_out},
            tune=FULL,
            train={"steps": 4, "batch_size": 3, "schedule": "cosine", **settings},
            eval={"every": eval_every, "metrics": []},
            parallel=layout or {},
            media={"feature_cache_mb": 0},
        )

    return make


def newest_step(folder):
    return max((int(path.name[5:]) for path in folder.glob("checkpoints/step-*")), default=0)


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def as_a_program(function, log, *arguments):
    """Ends the rank as Python would end a script, with its terminal in `log`."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for its background jobs
    try:
        return function(*arguments)
    except SystemExit as ending:
        os._exit(ending.code)
    except KeyboardInterrupt:
        os._exit(130)


def ending_of(ranks, function, log, *arguments):
    return try_ranks(ranks, as_a_program, function, log, *arguments, awaited=range(ranks))


def train_until(recipe, updates, victim=None, first_update=0, calls_after=0):
    """A rank gets SIGTERM that many calls after that update. Gives its calls until each update, and the end."""
    rank, package, real, marks, calls = dist.get_rank(), str(Path(vltrain.__file__).parent), Zero.step, [0], 0

    def update(*arguments):
        result = real(*arguments)
        marks.append(calls)
        if rank == 0:
            with updates.open("a") as file:
                print("update", file=file)
        return result

    def tick(frame, event, _):
        nonlocal calls
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls += 1
            if rank == victim and len(marks) > first_update and calls >= marks[first_update] + calls_after:
                sys.setprofile(None)
                os.kill(os.getpid(), signal.SIGTERM)

    Zero.step, train = update, vltrain.train
    sys.setprofile(tick if victim in (rank, None) else None)
    train(recipe)
    return [*marks, calls]


@pytest.mark.parametrize(
    ("stops", "ranks", "layout"),
    [
        (1, 2, {}),
        pytest.param(20, 1, {}, marks=pytest.mark.full),
        pytest.param(20, 2, {"zero": 2}, marks=pytest.mark.full),
        pytest.param(20, 2, {"zero": 3}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_stopped_run_loses_no_step_and_ends_as_an_unbroken_one(recipe, tmp_path, stops, ranks, layout):
    """Only one rank gets the signal: in a step, a save or an evaluation, and then also at the start and the export."""
    steps, folder, updates = 3 * stops + 2, tmp_path / "stopped", tmp_path / "updates"
    unbroken, stopped = (recipe(name, layout, 7, steps=steps, save_every=5) for name in ("unbroken", "stopped"))
    marks, chance = run_ranks(ranks, train_until, unbroken, tmp_path / "unbroken.updates"), random.Random(ranks)

    def stop(name, victim, first_update, calls_after):
        log = tmp_path / f"{name}.log"
        ending = ending_of(ranks, train_until, log, stopped, updates, victim, first_update, int(calls_after))
        assert newest_step(folder) == len(lines(updates))
        assert ending.codes == [128 + signal.SIGTERM] * ranks, (ending, log.read_text())
        assert log.read_text().count("To resume") == 1 and "Traceback" not in log.read_text()

    for number in range(stops):
        victim, done = chance.randrange(ranks), len(lines(updates))
        own = marks[victim]
        if number % 5 == 4:
            stop(f"start{number}", victim, 0, chance.uniform(0.3, 0.9) * own[1])
        stop(number, victim, 1, chance.uniform(0, own[done + 3] - own[done + 1]))
        assert len(lines(updates)) > done
    if stops > 2:
        stop("end", 0, steps - len(lines(updates)), 0.9 * (marks[0][-1] - marks[0][-2]))
    run_ranks(ranks, train_until, stopped, updates, ranks)

    assert len(lines(updates)) == steps
    ours, theirs = Run(folder), Run(tmp_path / "unbroken")
    for key in ("step", "loss", "eval/loss"):
        assert column(ours, key) == column(theirs, key)
    assert (ours.export / "model.safetensors").read_bytes() == (theirs.export / "model.safetensors").read_bytes()


def before_update(number, action):
    real, updates = Zero.step, iter(range(1, 1000))

    def update(*arguments):
        if next(updates) == number:
            action()
        return real(*arguments)

    return patch.object(Zero, "step", update)


def interrupt_and_go_on(recipe, number):
    heard = []
    for each in SIGNALS:
        signal.signal(each, own := lambda caught, _: heard.append(caught))
    with (
        before_update(2, lambda: os.kill(os.getpid(), number)),
        pytest.raises((KeyboardInterrupt, SystemExit)) as caught,
    ):
        vltrain.train(recipe)
    step = newest_step(Path(recipe.output))
    with ThreadPoolExecutor() as pool:
        finished = pool.submit(vltrain.train, recipe).result()
    assert signal.getsignal(signal.SIGHUP) is own and signal.set_wakeup_fd(-1) == -1
    for each in SIGNALS:
        signal.raise_signal(each)
    assert heard == list(SIGNALS)
    return isinstance(caught.value, KeyboardInterrupt), step, len(column(finished, "loss"))


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.full)])
def test_python_raises_after_saving_and_can_resume_on_any_thread(recipe, number):
    assert run_ranks(1, interrupt_and_go_on, recipe(), number) == [(number == signal.SIGINT, 2, 4)]


def train_under_nohup(recipe):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with before_update(2, lambda: os.kill(os.getpid(), signal.SIGHUP)):
        return len(column(vltrain.train(recipe), "loss"))


@pytest.mark.full
def test_an_ignored_hang_up_stays_ignored(recipe):
    assert run_ranks(1, train_under_nohup, recipe()) == [4]


def signal_twice_in_an_endless_step(recipe):
    def send():
        for _ in range(2):
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGINT)

    def wait():
        """Of two ranks, the first waits in a collective, where Python runs no handler."""
        if dist.get_rank() == 0:
            threading.Thread(target=send).start()
            if dist.get_world_size() > 1:
                dist.barrier()
        time.sleep(3600)

    with before_update(2, wait):
        vltrain.train(recipe)


@pytest.mark.full_except("1")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_signal_ends_a_step_that_would_never_finish(recipe, tmp_path, ranks):
    ending = try_ranks(ranks, as_a_program, signal_twice_in_an_endless_step, tmp_path / "log", recipe())
    assert ending.codes[0] == 130 and newest_step(tmp_path / "run") == 0
    assert "Finishing the step" in (said := (tmp_path / "log").read_text()) and "Stopped by SIGINT" in said


def signal_in_an_endless_evaluation(recipe):
    def evaluate(*_):
        if dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(3600)

    with patch.object(Evaluator, "__call__", evaluate):
        vltrain.train(recipe)


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_evaluation_is_not_waited_for(recipe, tmp_path, ranks):
    ending = ending_of(ranks, signal_in_an_endless_evaluation, tmp_path / "log", recipe(eval_every=2))
    assert ending.codes == [143] * ranks and newest_step(tmp_path / "run") == 2
    assert f"The newest checkpoint is {tmp_path}/run/checkpoints/step-2." in (tmp_path / "log").read_text()
