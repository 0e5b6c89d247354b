"""Training runs on real DeepSpeed, and the plain torch loop that they must equal."""

from dataclasses import replace
from unittest.mock import patch

import peft
import pytest
import torch

from tests.support.models.oracle import Oracle
from tests.support.ranks import run_ranks
from vltrain import Recipe, UserError, train
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.run.saver import Saver
from vltrain.training.trainer import Trainer

# A large epsilon keeps Adam from hiding a gradient's scale.
ADAM = {"lr": 0.02, "adam_eps": 0.1, "weight_decay": 0.1, "max_grad_norm": 1.0}
FULL = {"vision": "full", "connector": "full", "language": "full"}
LORA = {"vision": "lora", "connector": "lora", "language": "lora", "lora": {"rank": 4, "alpha": 12}}


def recipe_for(model, data, output, /, **sections):
    """Two steps in float32, each over the whole of a small dataset."""
    plain = {"task": sections.pop("task")} if "task" in sections else {}
    defaults = {
        "data": {"train": data},
        "log": {"report": False},  # drawing one takes longer than these runs
        "train": {
            **ADAM,
            **{"steps": 2, "batch_size": 64, "schedule": "constant", "warmup_steps": 0},
            **{"dtype": "float32", "router_aux_loss": 0},
        },
    }
    merged = {key: {**defaults.get(key, {}), **sections.get(key, {})} for key in {*defaults, *sections}}
    return Recipe(model=model, output=output, **plain, **merged)


def run(recipe, ranks=1):
    return train(recipe) if ranks == 1 else run_ranks(ranks, train, recipe)[0]


def refusal(recipe):
    with pytest.raises(UserError) as caught:
        train(recipe)
    return str(caught.value)


class CrashError(Exception):
    pass


def train_before(step, recipe):
    """Stops where that step would begin."""
    real = Trainer._step

    def step_or_crash(self, current):
        if current.number == step:
            raise CrashError
        return real(self, current)

    with patch.object(Trainer, "_step", step_or_crash), pytest.raises(CrashError):
        train(recipe)


def scoring(*losses):
    """The evaluations to come give these losses."""
    real, left = Evaluator.__call__, iter(losses)

    def evaluate(self, *arguments):
        evaluation = real(self, *arguments)
        return replace(evaluation, metrics=evaluation.metrics | {"loss": next(left)})

    return patch.object(Evaluator, "__call__", evaluate)


def without_probes():
    """For counting the steps' own work: saving and exporting also run a few records."""
    return patch.object(Saver, "_probes", lambda _: [])


def _train_each(recipes):
    return [train(recipe) for recipe in recipes]


def run_each(recipes, ranks):
    """In the same processes, which saves starting them."""
    return _train_each(recipes) if ranks == 1 else run_ranks(ranks, _train_each, recipes)[0]


def column(finished, key):
    return [row[key] for row in finished.metrics if key in row]


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def weights_of(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def plain_loop(model, conversations, adapter=None, steps=2):
    """transformers and torch alone, on all weights or from an adapter's. Gives the weights, losses and norms."""
    oracle = Oracle(model)
    if adapter:
        oracle.model = peft.PeftModel.from_pretrained(oracle.model, adapter, is_trainable=True)
        for name, parameter in oracle.model.named_parameters():
            # Where PEFT joins the experts' gate and up factors, only B's two diagonal blocks are factors.
            if "experts.base_layer.lora_B" in name and oracle.model.active_peft_config.rank_pattern:
                block = torch.ones(parameter.shape[0] // 2, parameter.shape[1] // 2)
                parameter.register_hook(lambda grad, block=block: grad * torch.block_diag(block, block))
    losses, norms = optimise(oracle.model, lambda: oracle.loss(conversations), steps)
    return weights_of(oracle.model.merge_and_unload() if adapter else oracle.model), losses, norms


def optimise(model, loss_of, steps=2):
    """Gives the losses and the gradient norms."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": ADAM["weight_decay"]},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=ADAM["lr"], eps=ADAM["adam_eps"])
    losses, norms = [], []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, ADAM["max_grad_norm"]).item())
        optimizer.step()
    return losses, norms


def outcome(finished, oracle=Oracle):
    """In the form that `plain_loop` gives."""
    return weights_of(oracle(finished.export).model), column(finished, "loss"), column(finished, "grad_norm")


def assert_same_update(finished, model, expected, oracle=Oracle):
    """Each tensor's error is measured against the size of its own update, down to float32's rounding."""
    weights, losses, norms = expected
    torch.testing.assert_close(column(finished, "loss"), losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(column(finished, "grad_norm"), norms, rtol=1e-4, atol=0)
    before, after = weights_of(oracle(model).model), weights_of(oracle(finished.export).model)
    assert any(not torch.equal(before[name], weights[name]) for name in before)
    for name, start in before.items():
        error, update = (after[name] - weights[name]).norm(), (weights[name] - start).norm()
        assert error <= 1e-4 * update + 2e-7 * start.norm(), f"{name}: off by {error:.3g} in an update of {update:.3g}"
