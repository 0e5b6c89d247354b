"""Two hosts, as network namespaces joined by a virtual cable, through the Slurm example and DeepSpeed's launcher."""

import json
import os
import shutil
import subprocess

import pytest
import torch

from tests.support.commands import BIN, call, write_recipe
from tests.support.runs import FULL, assert_same_update, outcome, recipe_for, run
from tests.support.samples import conversations, write_records
from vltrain import Run

ADDRESSES = ["10.231.0.1", "10.231.0.2"]
# Stand-ins for Slurm's two commands. This srun leaves the other host running when one fails.
SCONTROL = f"#!/bin/sh\nprintf '%s\\n' {' '.join(ADDRESSES)}\n"
SRUN = """#!/bin/bash
shift
SLURM_NODEID=1 ip netns exec "$HOSTS"1 "$@" & second=$!
SLURM_NODEID=0 ip netns exec "$HOSTS"0 "$@"; first=$?
wait $second && exit $first
"""


@pytest.fixture
def sbatch(tmp_path):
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
        for name, script in (("scontrol", SCONTROL), ("srun", SRUN)):
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)
        job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_JOB_NODELIST": "both", "HOSTS": prefix}
        job |= {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
        yield lambda slots, *words: call("bash", "launch/slurm.sbatch", *words, SLURM_GPUS_ON_NODE=str(slots), **job)
    finally:
        for host in range(2):
            ip(f"netns delete {prefix}{host}")


@pytest.mark.skipif(torch.cuda.is_available(), reason="both hosts would take the same GPU")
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
