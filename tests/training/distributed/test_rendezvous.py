"""Real processes on loopback, with a launcher's variables and no group made for them."""

import json
import os
import socket
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.support.commands import free_port
from tests.support.launchers import hydra, open_mpi, run_tasks, srun, torch_rank
from tests.support.runs import FULL, column, recipe_for, run
from tests.support.samples import conversations, write_records
from vltrain import Run, UserError, train
from vltrain.training.distributed import rendezvous as meeting
from vltrain.training.distributed.placement import read_placement
from vltrain.training.distributed.world import join_world
from vltrain.training.recipe.sections.train import Parallel

pytestmark = pytest.mark.gpus(2)


def members(output, runs=1):
    """The output of every rank that this one has joined."""
    for _ in range(runs):
        with join_world(Parallel(collectives="gloo"), output) as world:
            outputs = world.gather(output.name)
    return outputs


def meet(output, patience=60, delay=0):
    time.sleep(delay)
    meeting.rendezvous(read_placement(), output, patience)
    time.sleep(1)  # rank 0 holds the store
    return "met"


def deepspeed(rank, _):
    return {**torch_rank(rank, 2, port=29500), "CROSS_SIZE": "1"}


@pytest.mark.full_except("srun", "deepspeed")
@pytest.mark.parametrize(
    "launcher",
    [
        lambda rank, job: srun(rank, 2, job=os.getpid() + job),
        lambda rank, job: srun(rank, 2, hosts=2, nodes="127.0.0.[1-2]", step=job),
        lambda rank, job: open_mpi(rank, 2, job=job),
        lambda rank, _: hydra(rank, 2),
        lambda rank, _: hydra(rank, 2, hosts=2),
        deepspeed,
    ],
    ids=["srun", "srun-hosts", "open-mpi", "hydra", "hydra-hosts", "deepspeed"],
)
def test_two_jobs_at_once_each_find_their_own_ranks(launcher, tmp_path):
    tasks = [(launcher(rank, job), tmp_path / str(job), 2) for rank in (1, 0) for job in (1, 2)]
    assert run_tasks(members, tasks) == [["1", "1"], ["2", "2"]] * 2
    assert not list(tmp_path.rglob(".*"))


def test_ranks_started_by_hand_need_not_know_how_many_share_their_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    port = free_port()
    tasks = [({**torch_rank(rank, 2, port=port), "LOCAL_WORLD_SIZE": ""}, Path("run")) for rank in range(2)]
    assert run_tasks(members, tasks) == [["run", "run"]] * 2


def test_a_rank_never_joins_another_run_on_its_port(tmp_path):
    port = free_port()
    first, second = (torch_rank(rank, 2, hosts=2, port=port) for rank in range(2))
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    results = run_tasks(meet, [(first, ours), (second, theirs), (second, ours, 60, 2)])
    assert results[0] == results[2] == "met" and "belongs to another run" in results[1]


def test_hosts_that_count_different_sizes_both_say_so(tmp_path):
    port = free_port()
    tasks = [(torch_rank(0, 2, hosts=2, port=port), tmp_path), (torch_rank(1, 3, hosts=3, port=port), tmp_path)]
    assert all("counts 2 ranks in the job, and another host 3" in each for each in run_tasks(meet, tasks))


def test_a_chosen_port_is_used_and_a_taken_one_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for variables in (srun(0, 2), open_mpi(0, 2), {**torch_rank(0, 2), "CROSS_SIZE": "1"}):
            with pytest.raises(UserError, match=f"port {port} is taken"):
                meeting.rendezvous(read_placement({**variables, "MASTER_PORT": str(port)}), tmp_path, 0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (srun(0, 4), r"3 of 4 ranks \(1, 2, 3\) did not join"),
        (srun(1, 4), "rank 0 doesn't answer at 127.0.0.1"),
        (open_mpi(1, 4, hosts=2), "rank 0 has left no address"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR and MASTER_PORT are not both set"),
    ],
)
def test_a_job_that_cannot_form_is_refused(variables, message, tmp_path):
    with pytest.raises(UserError, match=message):
        meeting.rendezvous(read_placement({"MASTER_PORT": str(free_port()), **variables}), tmp_path, 0)


def test_a_task_that_may_be_a_batch_script_waits_only_briefly(tmp_path):
    placement = read_placement({"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "MASTER_PORT": str(free_port())})
    with patch.object(meeting, "_SECONDS_IF_MAYBE_ALONE", 0), pytest.raises(UserError, match="put srun before"):
        meeting.rendezvous(placement, tmp_path, 900)


def threads_on(cores, output):
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(8)
    with patch("os.sched_getaffinity", return_value=set(cores)), join_world(Parallel(collectives="gloo"), output):
        return torch.get_num_threads()


@pytest.mark.parametrize(("second", "threads"), [(range(8), 4), (range(8, 16), 8)])
def test_ranks_divide_only_the_cores_that_they_share(second, threads, tmp_path):
    tasks = [(hydra(0, 2), range(8), tmp_path), (hydra(1, 2), second, tmp_path)]
    assert run_tasks(threads_on, tasks) == [threads] * 2


@pytest.mark.parametrize("launcher", [srun, pytest.param(open_mpi, marks=pytest.mark.full)])
def test_train_from_python_is_one_job(launcher, tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", conversations(with_images=True))
    together, alone = (recipe_for(tiny("idefics3"), data, tmp_path / name, tune=FULL) for name in ("together", "alone"))
    results = run_tasks(train, [(launcher(rank, 2), together) for rank in range(2)])
    assert all(isinstance(each, Run) for each in results), results
    assert json.loads((tmp_path / "together/run.json").read_text())["ranks"] == 2
    assert column(results[0], "loss") == pytest.approx(column(run(alone), "loss"), rel=1e-5)
