"""A job on one host listens on loopback alone, and its ranks load no pickles."""

import json
import os

import pytest
import torch.distributed as dist

from tests.support.commands import ROOT, call, free_port, write_recipe
from tests.support.exposure import NO_PICKLES, beyond_loopback, listening
from tests.support.launchers import hydra, open_mpi, run_tasks, srun, torch_rank
from tests.support.runs import FULL, LORA, column, recipe_for, train_before
from tests.support.samples import conversations, pairs_of, write_records
from vltrain import train
from vltrain.training.distributed.world import join_world
from vltrain.training.recipe.sections.train import Parallel

pytestmark = pytest.mark.gpus(2)

INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
LAUNCHERS = {
    "srun": lambda rank, _: srun(rank, 2),
    "open-mpi": lambda rank, _: open_mpi(rank, 2),
    "hydra": lambda rank, port: {**hydra(rank, 2), "MASTER_PORT": str(port)},
    "deepspeed": lambda rank, _: {**torch_rank(rank, 2), "CROSS_SIZE": "1"},
    "by-hand": lambda rank, port: {**torch_rank(rank, 2, port=port), "LOCAL_WORLD_SIZE": ""},
    "torchrun-without-its-store": lambda rank, port: {**torch_rank(rank, 2, port=port), "TORCHELASTIC_RUN_ID": "1"},
}


def run_two(function, argument):
    port = free_port()
    return run_tasks(function, [(torch_rank(rank, 2, port=port), argument) for rank in range(2)])


def addresses_in_a_job(output):
    with join_world(Parallel(), output):
        return listening()


@pytest.mark.full_except("srun", "deepspeed", "by-hand")
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_on_one_host_listen_on_loopback(launcher, tmp_path):
    port = free_port()
    first, second = run_tasks(addresses_in_a_job, [(LAUNCHERS[launcher](rank, port), tmp_path) for rank in range(2)])
    assert len(first) > len(second) > 0, "rank 0 holds the store too"
    assert not beyond_loopback(first + second)


def interfaces_in_a_job_and_after(output):
    with join_world(Parallel(collectives="gloo"), output):
        inside = list(map(os.environ.get, INTERFACES))
    return inside, list(map(os.environ.get, INTERFACES))


def test_the_back_ends_are_kept_to_loopback_for_the_job_alone_unless_the_user_chose(tmp_path):
    tasks = [({}, tmp_path), ({"NCCL_SOCKET_IFNAME": "ib0"}, tmp_path)]
    tasks += [(hydra(rank, 2, hosts=2), tmp_path) for rank in range(2)]
    alone, chosen, *hosts = run_tasks(interfaces_in_a_job_and_after, tasks)
    assert alone == (["lo", "lo"], [None, None])
    assert chosen == (["lo", "ib0"], [None, "ib0"])
    assert [inside[1] for inside, _ in hosts] == [None, None]


def join_beside_a_store_of_the_caller_s(output):
    _store, rank, _ = next(dist.rendezvous("env://"))
    with join_world(Parallel(collectives="gloo"), output) as world:
        return world.gather(rank)


def test_a_store_that_the_caller_holds_on_the_port_is_shared(tmp_path):
    assert run_two(join_beside_a_store_of_the_caller_s, tmp_path) == [[0, 1]] * 2


def stop_and_resume_without_pickles(recipe):
    exec(NO_PICKLES, {})
    try:
        train_before(2, recipe)
        return column(train(recipe), "loss")
    except AssertionError as error:
        return str(error)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("sft", {"tune": LORA, "eval": {"metrics": ["exact_match"], "max_new_tokens": 2}}),
        pytest.param("dpo", {"tune": FULL, "parallel": {"zero": 3, "expert": 2}}, marks=pytest.mark.full),
        pytest.param("reward", {"tune": FULL, "parallel": {"zero": 1, "tensor": 2}}, marks=pytest.mark.full),
    ],
)
def test_two_ranks_train_evaluate_save_and_resume_without_pickles(task, settings, tiny, tmp_path):
    records = conversations(with_images=True)
    data = write_records(tmp_path / "train.jsonl", records if task == "sft" else pairs_of(records))
    settings = {**settings, "task": task, "data": {"validation": data}, "train": {"save_every": 1}}
    settings["eval"] = {**settings.get("eval", {}), "every": 1, "best": "loss"}
    recipe = recipe_for(tiny("qwen3_vl_moe"), data, tmp_path / "run", **settings)
    first, second = run_two(stop_and_resume_without_pickles, recipe)
    assert first == second and len(first) == 2, first


METRIC = """
import json, os, pathlib
from tests.support.exposure import listening

def addresses(answer, reference):
    pathlib.Path(__file__).with_name(f"{os.environ['RANK']}.json").write_text(json.dumps(listening()))
    return 0
"""


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(None, id="python"),
        pytest.param("vltrain train --num-gpus 2", marks=pytest.mark.full),
        pytest.param("deepspeed --num_gpus 2 launch/train.py", marks=pytest.mark.full),
        pytest.param("torchrun --standalone --nproc-per-node 2 launch/train.py", marks=pytest.mark.full),
    ],
)
def test_ranks_listen_on_loopback_while_they_train(command, tiny, tmp_path):
    (tmp_path / "own.py").write_text(METRIC)
    data = write_records(tmp_path / "train.jsonl", conversations(with_images=False))
    measured = {"metrics": [f"{tmp_path}/own.py:addresses"], "max_new_tokens": 1}
    recipe = recipe_for(tiny("llama"), data, tmp_path / "run", data={"validation": data}, eval=measured)
    if command:
        result = call(*command.split(), write_recipe(recipe, tmp_path / "recipe.yaml"), PYTHONPATH=str(ROOT))
        assert result.returncode == 0, result.stderr
    else:
        run_two(train, recipe)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert all(ranks) and not beyond_loopback(ranks[0] + ranks[1])
