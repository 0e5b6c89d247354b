"""Signals to the real launchers."""

import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.commands import BIN, ROOT, write_recipe
from tests.support.runs import column, recipe_for
from tests.support.samples import chat, write_records
from vltrain import Run

pytestmark = pytest.mark.gpus(2)

DEEPSPEED, OURS, ALONE = "deepspeed --num_gpus 2 launch/train.py", "vltrain train --num-gpus 2", "vltrain train"
# Every rank runs this as it starts. A step waits for as long as the file `hold` is there.
HOLD = """
import os, sys, time
if "RANK" in os.environ:
    from vltrain.training.distributed.zero import Zero
    def step(*arguments, real=Zero.step):
        while os.path.exists("{folder}/hold"):
            open("{folder}/held", "w").close()
            time.sleep(0.05)
        return real(*arguments)
    Zero.step = step
"""


def wait_for(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def lives(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class Job:
    """In a session of its own, as a terminal's job is a group of its own."""

    def __init__(self, words, folder, variables):
        self.words, self.folder = words, folder
        environment = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", **variables}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["env", "--default-signal=INT", *words],
                **{"cwd": ROOT, "env": environment, "stdout": log, "stderr": log, "start_new_session": True},
            )

    def said(self):
        return (self.folder / "log").read_text()

    def steps(self):
        path = self.folder / "the run/metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    def members(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                found += [process] * (os.getsid(process.pid) == self.process.pid)
        return list(filter(lives, found))

    def ranks(self):
        ranks = []
        for process in self.members():
            with suppress(psutil.Error):
                ranks += [process] * ("RANK" in process.environ())
        return sorted(ranks, key=lambda process: process.environ()["RANK"])

    def train_a_little(self):
        wait_for(lambda: self.steps() >= 2 or not self.members())
        assert self.steps() >= 2, self.said()

    def hold(self):
        (self.folder / "hold").touch()
        wait_for((self.folder / "held").exists)

    def end(self):
        """Gives the steps that are saved. Ranks that train on are not waited for."""
        limit = self.steps() + 50
        wait_for(lambda: not self.members() or self.steps() > limit)
        assert not self.members(), "the ranks train on"
        return [int(path.name[5:]) for path in self.folder.glob("the run/checkpoints/step-*")]

    def assert_saved(self):
        assert self.end() == [self.steps()] == column(Run(self.folder / "the run"), "step")[-1:], self.said()
        assert self.process.wait() != 0 and self.said().count("To resume") == 1


@pytest.fixture
def start(tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", [chat([f"Say {n}."], "x" * n + "!") for n in range(7)])
    settings = {"steps": 10**5, "save_every": 10**5, "batch_size": 2}
    tune = {"vision": "frozen", "connector": "frozen", "language": "full"}
    recipe = recipe_for(tiny("idefics3"), data, tmp_path / "unused", tune=tune, train=settings)
    path, jobs = write_recipe(recipe, tmp_path / "recipe.yaml"), []

    def launch(command, holds=False, **variables):
        if holds:
            (tmp_path / "sitecustomize.py").write_text(HOLD.format(folder=tmp_path))
            variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(ROOT)])
        jobs.append(Job([*shlex.split(command), str(path), f"output={tmp_path}/the run"], tmp_path, variables))
        return jobs[-1]

    yield launch
    for job in jobs:
        with suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.wait()


@pytest.mark.full_except(f"{DEEPSPEED}-launcher-SIGTERM")
@pytest.mark.parametrize(
    ("command", "target", "name"),
    [
        (DEEPSPEED, "launcher", "SIGTERM"),
        (DEEPSPEED, "launcher", "SIGKILL"),
        (DEEPSPEED, "group", "SIGINT"),
        (DEEPSPEED, "group", "SIGTERM"),
        (OURS, "launcher", "SIGHUP"),
        (OURS, "launcher", "SIGKILL"),
        (OURS, "group", "SIGINT"),
        (OURS, "rank", "SIGTERM"),
        (ALONE, "group", "SIGINT"),
    ],
)
def test_a_signal_saves_the_last_step_and_prints_the_command(start, command, target, name):
    job = start(command)
    job.train_a_little()
    pid = job.ranks()[1].pid if target == "rank" else job.process.pid
    (os.killpg if target == "group" else os.kill)(pid, signal.Signals[name])
    job.assert_saved()
    assert job.said().partition("To resume, run: ")[2].splitlines()[0].endswith(shlex.join(job.words))
    # The `deepspeed` command prints one of its own at Ctrl-C.
    assert job.said().count("Traceback") == (command == DEEPSPEED and name == "SIGINT")


@pytest.mark.full
def test_deepspeed_does_not_kill_a_step_that_outlasts_its_thirty_seconds(start):
    job = start(DEEPSPEED, holds=True)
    job.train_a_little()
    job.hold()
    os.killpg(job.process.pid, signal.SIGINT)
    time.sleep(35)
    (job.folder / "hold").unlink()
    job.assert_saved()


@pytest.mark.full
@pytest.mark.parametrize(("command", "send"), [(DEEPSPEED, os.killpg), (OURS, os.kill)])
def test_a_second_signal_ends_the_job_in_its_step(start, command, send):
    job = start(command, holds=True)
    job.train_a_little()
    job.hold()
    send(job.process.pid, signal.SIGINT)
    time.sleep(1)
    assert len(job.ranks()) == 2
    send(job.process.pid, signal.SIGINT)
    assert job.end() == [] and job.process.wait() != 0


@pytest.mark.full
def test_a_lost_rank_ends_the_job_and_is_not_called_a_stop(start):
    job = start(DEEPSPEED, holds=True)
    job.train_a_little()
    job.hold()
    job.ranks()[1].kill()
    assert job.end() == [] and job.process.wait() != 0 and "Stopped by" not in job.said()


@pytest.mark.full
@pytest.mark.parametrize(("command", "send"), [(DEEPSPEED, os.kill), (OURS, os.killpg)])
def test_a_signal_before_training_ends_it_quietly(start, command, send):
    """`deepspeed` is gone before there is a rank to see it go."""
    job = start(command)
    if command == DEEPSPEED:
        wait_for(lambda: any("deepspeed.launcher.launch" in each.cmdline() for each in job.members()))
    else:
        wait_for(lambda: len(ranks := job.ranks()) == 2 and all(each.num_threads() > 1 for each in ranks))
    send(job.process.pid, signal.SIGTERM if command == DEEPSPEED else signal.SIGINT)
    assert job.end() == [] and job.steps() == 0 and job.process.wait() != 0
    assert "To resume" in job.said() and "Traceback" not in job.said()


@pytest.mark.full
def test_a_job_under_nohup_outlives_its_shell_and_a_hang_up(start):
    job = start(f"""bash -c 'nohup {DEEPSPEED} "$@" & sleep 600' shell""")
    job.train_a_little()
    os.killpg(job.process.pid, signal.SIGHUP)
    job.process.wait()
    time.sleep(2)
    steps = job.steps()
    wait_for(lambda: job.steps() > steps + 5 or not job.members())
    assert len(job.ranks()) == 2 and "Finishing" not in job.said()


@pytest.mark.full
def test_a_job_that_slurm_preempts_saves_and_is_requeued(start, tmp_path):
    """Slurm signals the task, and kills all that is left when the task ends."""
    assert "\n#SBATCH --signal=TERM@" in (ROOT / "launch/slurm.sbatch").read_text()
    scontrol = f"""case "$1 $2" in
        "show hostnames") echo 127.0.0.1;;
        "show job") echo JobState=RUNNING PreemptTime=2026-01-01T00:00:00;;
        requeue*) touch {tmp_path}/requeued;;
    esac"""
    stand_ins = {"scontrol": scontrol, "srun": f'shift; echo $$ > {tmp_path}/task; exec "$@"'}
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": str(os.getpid()), "JOB_NODELIST": "one", "GPUS_ON_NODE": "2", "NODEID": "0"}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    job = start("bash launch/slurm.sbatch", PATH=f"{tmp_path}:{BIN}:{os.environ['PATH']}", **variables)
    job.train_a_little()
    os.kill(int((tmp_path / "task").read_text()), signal.SIGTERM)
    assert job.process.wait() == 143 and not job.ranks() and (tmp_path / "requeued").exists()
    job.assert_saved()
    assert shlex.split(job.said().partition("To resume, run: ")[2].splitlines()[0]) == ["sbatch", *job.words[1:]]
