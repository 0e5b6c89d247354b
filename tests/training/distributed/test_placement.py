"""Each launcher's variables, as Slurm 22.05, Open MPI 4.1 and MPICH 4.0 set them, and the GPUs that ranks take."""

import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.launchers import BATCH, hydra, mvapich, open_mpi, srun, torch_rank
from vltrain import UserError
from vltrain.engine.worker.ranks import Ranks
from vltrain.platform import device
from vltrain.training.distributed import world
from vltrain.training.distributed.placement import (
    Placement,
    check_world_size,
    first_host,
    read_placement,
    tasks_on_node,
)
from vltrain.training.distributed.processes import ranks_to_start, run_ranks
from vltrain.training.recipe.sections.train import Parallel

TWO_HOSTS = {"hosts": 2, "nodes": "gpu-[07-08]"}


def numbers(placement):
    return placement.rank, placement.size, placement.local_rank, placement.local_size


@pytest.mark.parametrize(
    "variables",
    [
        srun(11, 16, **TWO_HOSTS),
        {**srun(11, 16, **TWO_HOSTS), "PMI_RANK": "11", "PMI_SIZE": "16"},
        {**srun(11, 16, **TWO_HOSTS), "RANK": "0", "WORLD_SIZE": "16"},  # exported by the batch script
        {**srun(11, 16, **TWO_HOSTS), "SLURM_PTY_PORT": "4000"},
        open_mpi(11, 16, hosts=2),
        hydra(11, 16, hosts=2),
        mvapich(11, 16, hosts=2),
        {**srun(1, 2, **TWO_HOSTS), **open_mpi(11, 16, hosts=2)},  # srun started mpirun's daemons
        {**srun(1, 2, **TWO_HOSTS), **torch_rank(11, 16, hosts=2)},
        {**open_mpi(1, 2, hosts=2), **torch_rank(11, 16, hosts=2)},
    ],
)
def test_the_innermost_launcher_places_a_rank(variables):
    placement = read_placement(variables)
    assert numbers(placement) == (11, 16, 3, 8) and not placement.warning


def test_slurm_ranks_agree_on_a_host_and_a_port_of_their_own():
    ranks = [read_placement(srun(rank, 16, **TWO_HOSTS)) for rank in range(16)]
    assert {(each.address, each.port) for each in ranks} == {("gpu-07", ranks[0].port)}
    ports = {read_placement(srun(0, 2, job=job, step=step)).port for job in range(9000, 9100) for step in range(8)}
    assert len(ports) == 800
    chosen = read_placement({**srun(3, 16, **TWO_HOSTS), "MASTER_ADDR": "fast-07", "MASTER_PORT": "1234"})
    assert (chosen.address, chosen.port) == ("fast-07", 1234)


@pytest.mark.parametrize(
    "variables",
    [
        BATCH,
        {"SLURM_JOB_ID": "3", "SLURM_NTASKS": "16"},  # salloc's shell on the login host
        {**BATCH, "SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"},  # and on the first allocated one
        {**srun(0, 16), "SLURM_PTY_PORT": "4000"},  # srun --pty bash
        {**BATCH, **torch_rank(0, 1)},
    ],
)
def test_a_script_or_a_shell_is_one_task_and_says_so(variables):
    with patch("psutil.Process.terminal", return_value="/dev/pts/0"):
        placement = read_placement(variables)
    assert numbers(placement) == (0, 1, 0, 1) and "16 tasks" in placement.warning


def test_separate_jobs_under_one_srun_say_so():
    inner = {**torch_rank(0, 8), "TORCHELASTIC_RUN_ID": "none"}
    assert "separate job of 8" in read_placement({**srun(1, 2, **TWO_HOSTS), **inner}).warning


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "rank 2 of 2"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK is 'one'"),
        ({"MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        ({"WORLD_SIZE": "16"}, "the job has 1 rank"),
        (srun(0, 4, hosts=2, nodes="gpu-[1"), "Set MASTER_ADDR"),
    ],
)
def test_bad_variables_are_refused(variables, message):
    with pytest.raises(UserError, match=message):
        check_world_size(read_placement(variables), 1, variables)


NUMBER = st.builds(str.zfill, st.integers(0, 999).map(str), st.integers(1, 3))
RANGES = st.lists(st.lists(NUMBER, min_size=1, max_size=2), min_size=1, max_size=3)
NAME = st.lists(st.tuples(st.sampled_from(["gpu-", "r", "-ib.", "10.0."]), st.none() | RANGES), min_size=1, max_size=3)


@given(st.lists(NAME, min_size=1, max_size=3))
def test_the_first_host_of_any_node_list(names):
    def written(name):
        return "".join(text + (f"[{','.join(map('-'.join, ranges))}]" if ranges else "") for text, ranges in name)

    first = "".join(text + (ranges[0][0] if ranges else "") for text, ranges in names[0])
    assert first_host(",".join(map(written, names))) == first


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 12)), min_size=1, max_size=4))
def test_the_tasks_on_any_node(groups):
    written = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in groups)
    counts = [tasks for tasks, nodes in groups for _ in range(nodes)]
    assert [tasks_on_node(written, node) for node in range(len(counts))] == counts
    with pytest.raises(UserError):
        tasks_on_node(written, len(counts))


@pytest.mark.parametrize(
    ("variables", "gpus", "asked", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, 2, None, 2),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c"}, 3, 2, 2),
        ({"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}, 1, None, 2),
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, 2, 3, "CUDA_VISIBLE_DEVICES=4,5 gives 2"),
        ({}, 2, 3, "this host has 2"),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, 0, 3, 3),
        (BATCH, 8, None, 8),
        (srun(1, 2, **TWO_HOSTS), 8, None, 8),
        (srun(1, 16, **TWO_HOSTS), 8, None, 1),
        (srun(1, 16, **TWO_HOSTS), 8, 8, 1),
        (srun(1, 16, **TWO_HOSTS), 8, 4, "has started 8 processes"),
        ({**srun(1, 4), "SLURM_GPUS_PER_TASK": "2"}, 2, None, 2),
        (open_mpi(1, 2, hosts=2), 8, None, 8),
        (torch_rank(1, 2, hosts=2), 8, None, 1),
    ],
)
def test_how_many_ranks_a_task_starts(variables, gpus, asked, expected):
    with patch.dict(os.environ, variables, clear=True), patch("torch.cuda.device_count", return_value=gpus):
        if isinstance(expected, str):
            with pytest.raises(UserError, match=expected):
                ranks_to_start(read_placement(), asked)
        else:
            assert ranks_to_start(read_placement(), asked) == expected


@pytest.mark.parametrize("cards", ["4,5", "7,2,3", "GPU-a,GPU-b", "MIG-a,MIG-b"])
def test_ranks_take_the_first_visible_cards(cards, monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
    program = (
        "from os import environ as e, write; cards = e['CUDA_VISIBLE_DEVICES'].split(',');"
        "write(1, f\"{e['RANK']}:{cards[int(e['LOCAL_RANK']) % len(cards)]} \".encode())"
    )
    assert run_ranks(Placement(), 2, ["-S", "-c", program]) == 0
    assert sorted(capfd.readouterr().out.split()) == [f"{rank}:{cards.split(',')[rank]}" for rank in range(2)]


@pytest.mark.parametrize(("ending", "status"), [("os._exit(2)", 2), ("os.kill(os.getpid(), 9)", 137)])
def test_one_rank_failing_ends_the_others(ending, status):
    program = f"import os, time; {ending} if os.environ['RANK'] == '1' else time.sleep(900)"
    assert run_ranks(Placement(), 2, ["-S", "-c", program]) == status


@pytest.fixture
def cards(monkeypatch):
    """Shows the process that many GPUs, and gives the list of those made current."""

    def show(count):
        monkeypatch.setattr(device, "device_type", lambda: "cuda")
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.accelerator, "set_device_index", (claimed := []).append)
        return claimed

    return show


@pytest.mark.parametrize(("visible", "index"), [(8, 3), (1, 0)])
def test_a_rank_takes_its_own_gpu_and_tells_deepspeed(cards, visible, index):
    claimed, variables, form = cards(visible), open_mpi(3, 8), world._own_group
    alone = patch.object(world, "_own_group", lambda *_: form(Placement(), device.Choice("gloo", ""), None, 0))
    with patch.dict(os.environ, variables), alone:
        with world.join_world(Parallel(collectives="gloo"), Path()) as joined:
            assert claimed == [index] and joined.device == torch.device("cuda", index)
            assert os.environ["LOCAL_RANK"] == os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] == str(index)
            assert world.ranks_on_host() == 8
        assert "LOCAL_RANK" not in os.environ and os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] == "3"


def test_two_ranks_on_one_gpu_are_refused(cards):
    cards(1)
    ranks = SimpleNamespace(device=None, gather=lambda own: [own, (own[0], "another"), own])
    with (
        patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(uuid="one")),
        pytest.raises(UserError, match="ranks 0 and 2 have the same GPU"),
    ):
        world._check_gpus(ranks)


def test_an_engine_counts_cards_without_touching_them(cards):
    claimed, options = cards(4), SimpleNamespace(ranks=4, check_layout=lambda _: None)
    options.check_quantisation = lambda *_: next(iter(()))  # ends the start before any process is made
    with suppress(StopIteration):
        Ranks(SimpleNamespace(config=None), options, [], None)
    assert claimed == [0]
    options.ranks = 5
    with pytest.raises(UserError, match="this host has 4"):
        Ranks(SimpleNamespace(config=None), options, [], None)


@pytest.mark.parametrize("own", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "call"])
def test_training_expands_segments_unless_the_user_chose(own):
    if not hasattr(torch._C, "_accelerator_getAllocatorSettings") or torch.version.hip:
        pytest.skip("this torch can't report its allocator's settings")
    read, write = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings
    others = {name: value for name, value in os.environ.items() if not name.endswith(("ALLOC_CONF", "GRAPH_REGISTER"))}
    before, setting = read(), "expandable_segments:False"
    write(setting if own == "call" else "")
    try:
        with (
            patch.dict(os.environ, others | ({own: setting} if own else {}), clear=True),
            world.join_world(Parallel(), Path()),
        ):
            assert ("expandable_segments:True" in read()) == (own is None)
            assert os.environ["NCCL_GRAPH_REGISTER"] == "0"
    finally:
        write(before)
