"""`train.resume_from`: a new run that begins at another's checkpoint."""

import shutil
from unittest.mock import patch

import pytest
import torch

from tests.support.models.oracle import Oracle
from tests.support.runs import (
    ADAM,
    FULL,
    assert_same_update,
    column,
    recipe_for,
    refusal,
    run,
    snapshot,
    train_before,
    weights_of,
)
from tests.support.samples import chat, pairs_of, write_records
from vltrain import train
from vltrain.data.plan import Plan
from vltrain.training import guards
from vltrain.training.run.checkpoints import Checkpoint
from vltrain.training.trainer import Trainer

RECORDS = [chat([f"Which is {number}?"], "x" * number + "!") for number in range(10)]
OTHERS = [chat([f"And {number}?"], "y" * number + "?") for number in range(5)]
TUNE = {"language": FULL["language"]}


@pytest.fixture(scope="module")
def parent(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    data = write_records(folder / "train.jsonl", RECORDS)
    settings = {"steps": 4, "batch_size": 3, "save_every": 2}
    return run(recipe_for(tiny("qwen2"), data, folder / "run", train=settings, tune=TUNE))


@pytest.fixture
def branch(parent, tiny, tmp_path):
    def branch(data=None, model=None, tune=TUNE, output=tmp_path / "branch", parallel=(), **train):
        settings = {"steps": 4, "batch_size": 3, "resume_from": parent.folder / "checkpoints/step-2", **train}
        data = data or parent.folder.parent / "train.jsonl"
        return recipe_for(model or tiny("qwen2"), data, output, train=settings, tune=tune, parallel=dict(parallel))

    return branch


def drawn(recipe):
    """The run, and each of its steps' records."""
    steps, real = [], Trainer._step
    with patch.object(Trainer, "_step", lambda self, step: steps.append(step.indices) or real(self, step)):
        return run(recipe), steps


def test_an_unchanged_branch_is_the_run_itself_and_leaves_it_alone(parent, branch):
    before = snapshot(parent.folder)
    finished = run(branch())
    assert column(finished, "step") == [3, 4] and column(finished, "loss") == column(parent, "loss")[2:]
    assert (finished.export / "model.safetensors").read_bytes() == (parent.export / "model.safetensors").read_bytes()
    assert snapshot(parent.folder) == before
    old, new = (Checkpoint.open(each.folder / "checkpoints/step-4").manifest for each in (parent, finished))
    assert (new.origin.started, new.progress.updates) == (old.origin.started, 4), "a template's date, and Adam's count"


@pytest.mark.full_except("1")
@pytest.mark.parametrize("ranks", [1, 2])
def test_another_learning_rate_and_other_data_keep_adams_state(branch, tiny, tmp_path, ranks):
    data = write_records(tmp_path / "other.jsonl", OTHERS)
    finished = run(branch(data, lr=0.005, batch_size=5, steps=None, epochs=2, parallel={"zero": 1 + ranks}), ranks)

    oracle, plan = Oracle(tiny("qwen2")), Plan(10, 3, 0)
    trained = list(oracle.model.parameters())
    groups = [
        {"params": [each for each in trained if (each.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, losses, norms = torch.optim.AdamW(groups, eps=ADAM["adam_eps"]), [], []
    first = [([RECORDS[index] for index in plan.records_of(step)], ADAM["lr"]) for step in (1, 2)]
    for records, lr in [*first, (OTHERS, 0.005), (OTHERS, 0.005)]:
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.zero_grad()
        (loss := oracle.loss(records)).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, ADAM["max_grad_norm"]).item())
        optimizer.step()
    assert_same_update(finished, tiny("qwen2"), (weights_of(oracle.model), losses[2:], norms[2:]))
    assert column(finished, "epoch") == [1, 2]


def test_another_batch_size_finishes_the_epoch_and_resumes_without_its_parent(parent, branch, tmp_path):
    copy = shutil.copytree(parent.folder / "checkpoints/step-2", tmp_path / "copy")
    recipe = branch(batch_size=2, steps=None, epochs=1, save_every=1, resume_from=copy)
    train_before(4, recipe)
    shutil.rmtree(copy)
    finished, steps = drawn(recipe)
    order = Plan(10, 10, 0).records_of(1)
    assert steps == [order[8:]] and column(finished, "step") == [3, 4] and column(finished, "epoch") == [0.8, 1]
    before = snapshot(finished.folder)
    assert run(recipe) == finished and snapshot(finished.folder) == before


@pytest.mark.full
@pytest.mark.parametrize("kind", ["float16", "dpo", "mixture", "split"])
def test_a_branch_of_a_branch_is_still_the_run_itself(tiny, tmp_path, kind):
    data, others = (write_records(tmp_path / f"{len(each)}.jsonl", each) for each in (RECORDS, OTHERS))
    settings = {
        "float16": {"train.dtype": "float16", "tune.lora.dropout": 0.3},
        "dpo": {"task": "dpo", "tune": TUNE, "data.train": write_records(tmp_path / "p.jsonl", pairs_of(RECORDS))},
        "mixture": {"data.train": [{"path": data, "weight": 1}, {"path": others, "weight": 2}]},
        "split": {"data.validation_split": 3, "eval.metrics": []},
    }[kind]
    recipe = recipe_for(tiny("qwen2"), data, tmp_path / "0", train={"steps": 3, "batch_size": 4, "save_every": 1})
    with patch.object(guards, "_STEPS_BEFORE_DOUBLING", 2):
        first = last = train(recipe, settings)
        for step in (1, 2):
            parent = last.folder / f"checkpoints/step-{step}"
            last = train(recipe, settings | {"output": tmp_path / str(step), "train.resume_from": parent})
    assert column(last, "loss") == column(first, "loss")[2:]
    for key in ("loss_scale", "epoch", "eval/loss"):
        assert column(last, key) == column(first, key)[-1:]


def test_what_cannot_branch_is_refused(parent, branch, tiny, tmp_path):
    assert "tune.language was full, and is now lora" in refusal(branch(tune={"language": "lora"}))
    assert "model file" in refusal(branch(model=tiny("llama")))
    assert "step 4, so nothing is left to train. Raise train.steps" in refusal(branch(resume_from=parent.folder))
    assert "holds no checkpoint" in refusal(branch(resume_from=tmp_path / "nowhere"))
    assert "no optimizer's state" in refusal(branch(resume_from=parent.export))
    assert "branches into a new output" in refusal(branch(output=parent.folder))
    assert "train.resume_from" in refusal(branch(output=parent.folder, resume_from=None, lr=0.001))
    assert not (tmp_path / "branch").exists()
