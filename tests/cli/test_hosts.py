"""Two hosts, as network namespaces joined by a virtual cable."""

import ctypes
import json
import os
import shutil
import socket
import subprocess

import pytest
import torch

from tests.support.commands import BIN, call, write_recipe
from tests.support.exposure import beyond_loopback, listening
from tests.support.launchers import open_mpi, run_tasks, srun
from tests.support.runs import FULL, assert_same_update, outcome, recipe_for, run
from tests.support.samples import conversations, write_records
from vltrain import Run
from vltrain.training.distributed.world import join_world
from vltrain.training.recipe.sections.train import Parallel

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="both hosts would take the same GPU")

ADDRESSES = ["10.231.0.1", "10.231.0.2"]
CLONE_NEWUTS = 0x04000000
# Stand-ins for Slurm's two commands. This srun leaves the other host running when one fails.
SCONTROL = f"#!/bin/sh\nprintf '%s\\n' {' '.join(ADDRESSES)}\n"
SRUN = """#!/bin/bash
shift
SLURM_NODEID=1 ip netns exec "$HOSTS"1 "$@" & second=$!
SLURM_NODEID=0 ip netns exec "$HOSTS"0 "$@"; first=$?
wait $second && exit $first
"""


@pytest.fixture
def hosts():
    """The namespaces' names, but for their last digit."""
    prefix = f"vltrain{os.getpid()}-"

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True).returncode == 0

    if not (shutil.which("ip") and ip(f"netns add {prefix}0")):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        assert ip(f"netns add {prefix}1")
        assert ip(f"link add cable netns {prefix}0 type veth peer name cable netns {prefix}1")
        for host, address in enumerate(ADDRESSES):
            for words in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                assert ip(f"-n {prefix}{host} {words}")
        yield prefix
    finally:
        for host in range(2):
            ip(f"netns delete {prefix}{host}")


@pytest.fixture
def sbatch(hosts, tmp_path):
    for name, script in (("scontrol", SCONTROL), ("srun", SRUN)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_JOB_NODELIST": "both", "HOSTS": hosts}
    job |= {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    return lambda slots, *words: call("bash", "launch/slurm.sbatch", *words, SLURM_GPUS_ON_NODE=str(slots), **job)


def enter(host):
    assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{host}", os.O_RDONLY), 0) == 0


def ranks_seen_from(host, output):
    enter(host)
    with join_world(Parallel(), output) as world:
        return world.gather(world.rank)


@pytest.mark.full_except("srun")
@pytest.mark.parametrize(
    "launcher",
    [
        lambda rank: srun(rank, 4, hosts=2, nodes="10.231.0.[1-2]"),
        # The first host takes its own name for loopback, as Debian does.
        lambda rank: srun(rank, 4, hosts=2, nodes="localhost" if rank < 2 else ADDRESSES[0]),
        lambda rank: open_mpi(rank, 4, hosts=2),
    ],
    ids=["srun", "loopback-name", "mpirun"],
)
def test_tasks_find_the_first_host(hosts, launcher, tmp_path):
    tasks = [(launcher(rank), f"{hosts}{rank // 2}", tmp_path) for rank in range(4)]
    assert run_tasks(ranks_seen_from, tasks) == [[0, 1, 2, 3]] * 4


def addresses_on(host, output):
    """On a host whose name leads to its cable, as on a cluster."""
    enter(host)
    assert ctypes.CDLL(None).unshare(CLONE_NEWUTS) == 0
    socket.sethostname(ADDRESSES[0])
    with join_world(Parallel(), output):
        return listening()


@pytest.mark.parametrize(
    "ranks",
    [[{}], [{**srun(rank, 2), "MASTER_ADDR": ADDRESSES[0]} for rank in range(2)]],
    ids=["one-process", "named-by-its-address"],
)
def test_a_job_on_one_host_keeps_off_its_network(hosts, ranks, tmp_path):
    for addresses in run_tasks(addresses_on, [(variables, f"{hosts}0", tmp_path) for variables in ranks]):
        assert addresses and not beyond_loopback(addresses)


@pytest.mark.full
@pytest.mark.parametrize("slots", [1, 2])
def test_two_hosts_match_one_process(tiny, tmp_path, sbatch, slots):
    model, data = tiny("qwen3_vl_moe"), write_records(tmp_path / "train.jsonl", conversations(with_images=True))
    recipe = recipe_for(model, data, tmp_path / "alone", tune=FULL)
    layout = [f"parallel.tensor={slots}", "parallel.expert=2", "parallel.zero=3", f"output={tmp_path / 'hosts'}"]
    result = sbatch(slots, write_recipe(recipe, tmp_path / "recipe.yaml"), *layout)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "hosts/run.json").read_text())["ranks"] == 2 * slots
    assert_same_update(Run(tmp_path / "hosts"), model, outcome(run(recipe)))
