"""A rank that runs out of memory anywhere in a pass, DeepSpeed's hooks included, changes no update."""

import logging
import random
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.ranks import run_ranks
from tests.support.runs import FULL, LORA, assert_same_update, column, outcome, recipe_for, refusal, run
from tests.support.samples import chat, noise, write_records
from vltrain import train
from vltrain.layers.block import Block
from vltrain.training.batching.accumulation import Accumulator
from vltrain.training.distributed.out_of_memory import is_out_of_memory
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan

RECORDS = [
    chat([noise(64, 40), "What is it?"], "noise"),
    chat([noise(30, 50, 1), "And this?"], "more noise"),
    *(chat([f"Question {length}?"], "q" * length) for length in (1, 9, 30, 50)),
]
TUNES = {"full": FULL, "lora": LORA, "frozen tower": {"lora": LORA["lora"]}}


@pytest.fixture(scope="module")
def case(tiny, tmp_path_factory):
    data = write_records(tmp_path_factory.mktemp("data") / "train.jsonl", RECORDS)

    def recipe(mode, train=(), **parallel):
        settings = {"steps": 3, "micro_batch_tokens": 130, "router_aux_loss": 0.5, **dict(train)}
        output, export = tmp_path_factory.mktemp("run"), {"check": False}
        return recipe_for(
            tiny("qwen3_vl_moe"), data, output, tune=TUNES[mode], train=settings, parallel=parallel, export=export
        )

    recipe.expected = cache(lambda mode: outcome(run(recipe(mode))))
    return recipe


class FailingOperator(TorchDispatchMode):
    def __init__(self, number):
        super().__init__()
        self.number, self.count = number, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        if self.count == self.number:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return func(*args, **(kwargs or {}))


def train_with_failures(recipe, failures):
    """Steps 2 and 3 each fail so often: at a random operator, on a random rank or on two at once."""
    real, safer, chance = Accumulator._passes, ExecutionPlan.safer, random.Random(0)
    operators, attempts = [], []

    def passes(self, step, *rest):
        attempts.append(step.number)
        shares = {chance.randrange(dist.get_world_size()): chance.random() for _ in range(2)}
        fails = step.number > 1 and attempts.count(step.number) <= failures and dist.get_rank() in shares
        with FailingOperator(1 + int(shares[dist.get_rank()] * operators[0]) if fails else 0) as mode:
            accumulated = real(self, step, *rest)
        operators.append(mode.count)
        if fails:  # this step has fewer operators than the first
            raise torch.OutOfMemoryError
        return accumulated

    with (
        patch.object(Accumulator, "_passes", passes),
        patch.object(ExecutionPlan, "safer", lambda old: safer(old) or old),
    ):
        return train(recipe), attempts


def layout(mode, ranks, failures=5, marks=(pytest.mark.full,), **parallel):
    return pytest.param(mode, ranks, failures, parallel, marks=marks, id=f"{mode} {ranks} {parallel}")


@pytest.mark.full_except("lora 2 {'zero': 2, 'expert': 2}")
@pytest.mark.parametrize(
    ("mode", "ranks", "failures", "parallel"),
    [
        layout("lora", 2, 2, (), zero=2, expert=2),
        layout("full", 2, 2, (), zero=3),
        layout("frozen tower", 2, 2, (), zero=1, tensor=2),
        *(layout("full", 1, zero=zero) for zero in (1, 2, 3)),
        *(layout("full", 2, zero=zero, offload=True) for zero in (1, 2, 3)),
        layout("lora", 2, zero=3),
        layout("frozen tower", 4, zero=3, tensor=2),
        layout("full", 4, zero=2, tensor=2, expert=2),
        layout("lora", 4, zero=3, expert=2),
    ],
)
def test_a_repeated_step_gives_the_same_update(tiny, case, mode, ranks, failures, parallel):
    results = run_ranks(ranks, train_with_failures, case(mode, **parallel), failures)
    for _, attempts in results:
        assert attempts == [1, *[2] * (1 + failures), *[3] * (1 + failures)]
    assert_same_update(results[0][0], tiny("qwen3_vl_moe"), case.expected(mode))


@contextmanager
def room_for(tokens):
    """A device on which a layer that keeps its activations has room for no token, and a recomputed one for so many."""
    real = Block.forward

    def forward(self, x, rows, rotation, context, adapters, recompute):
        if torch.is_grad_enabled() and len(x) > tokens * recompute:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(self, x, rows, rotation, context, adapters, recompute)

    with patch.object(Block, "forward", forward):
        yield


def test_the_settings_get_safer_until_the_step_fits_and_then_stay(tiny, case, caplog):
    expected = case.expected("frozen tower")
    with room_for(100), caplog.at_level(logging.WARNING, "vltrain"):
        finished = run(case("frozen tower", train={"micro_batch_tokens": "auto"}))
    said = [message for message in caplog.messages if "out of memory" in message]
    assert said and all("step 1 ran out of memory on rank 0, and is repeated" in message for message in said)
    assert_same_update(finished, tiny("qwen3_vl_moe"), expected)


def test_a_record_that_can_never_fit_stops_the_run(case):
    with room_for(10):
        assert "step 1 ran out of memory on rank 0, with every layer recomputed" in refusal(case("frozen tower"))


@pytest.mark.full
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_sixteen_bit_runs_drop_their_float32_sums_too(case, zero):
    settings = {"dtype": "bfloat16", "micro_batch_tokens": 1, "activation_checkpointing": True}
    unbroken = run(case("lora", train=settings, zero=zero))
    ((repeated, attempts),) = run_ranks(1, train_with_failures, case("lora", train=settings, zero=zero), 2)
    assert len(attempts) == 7 and column(repeated, "grad_norm") == column(unbroken, "grad_norm")


def test_only_a_lack_of_memory_is_taken_for_one():
    with pytest.raises(RuntimeError) as on_the_host:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(on_the_host.value) and is_out_of_memory(RuntimeError("Triton Error [CUDA]: out of memory"))
    assert not any(map(is_out_of_memory, [RuntimeError("a bug"), dist.DistBackendError("NCCL: out of memory")]))
