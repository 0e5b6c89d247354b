"""Runs with DoRA and LoRA dropout give PEFT's update, on any layout and however they are interrupted."""

from functools import cache
from unittest.mock import patch

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import quantisers
from tests.support.models.oracle import Oracle
from tests.support.models.tiny import VISION_MODELS, conversations_for
from tests.support.ranks import run_ranks
from tests.support.runs import (
    LORA,
    assert_same_update,
    column,
    optimise,
    outcome,
    plain_loop,
    recipe_for,
    run,
    run_each,
    train_before,
    weights_of,
)
from tests.support.samples import chat, noise, pairs_of, write_records
from tests.training.distributed.test_out_of_memory import train_with_failures
from vltrain.layers.dropout import DropoutKeys, seed_of
from vltrain.layers.linear import Linear
from vltrain.ops import reference

RATE, DENSE = 0.3, ["attention", "mlp"]
TEXTS = [chat(["Short?"], "x"), chat(["Long?"], "q" * 99), chat(["Some?"], "some words"), chat(["More?"], "far more")]
# Whether two records share a pass of the tower for their image depends on the packing.
SEEN = [chat([noise(64, 40), question], "noise") for question in ("What is it?", "And now?")]


@pytest.fixture(scope="module")
def recipe_of(tiny, tmp_path_factory):
    """LoRA on every component that the model has."""

    def of(name, records, lora, model=None, tune=(), **sections):
        folder, own = tmp_path_factory.mktemp("run"), {"lora": LORA["lora"] | lora}
        tune = (LORA if name in VISION_MODELS else {}) | own | dict(tune)
        data = write_records(folder / "train.jsonl", records)
        return recipe_for(model or tiny(name), data, folder / "out", tune=tune, **sections)

    return of


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "targets", "ranks"),
    [
        ("qwen2_5_vl", "attention mlp", 1),
        ("idefics3", "q_proj v_proj up_proj", 2),
        ("llama-biased", "attention mlp", 2),  # its one KV head is copied, and its row-parallel layers have biases
        ("llama-biased", "v_proj down_proj", 4),
        ("qwen2_moe", "attention mlp", 2),
    ],
)
def test_dora_s_update_is_peft_s(tiny, recipe_of, name, targets, ranks):
    records, lora = conversations_for(name), {"dora": True, "targets": targets.split()}
    still = run(recipe_of(name, records, lora, train={"lr": 0}))
    expected = plain_loop(tiny(name), records, still.adapter, steps=3)
    assert column(still, "loss")[0] == pytest.approx(Oracle(tiny(name)).loss(records).item(), rel=1e-5)
    layouts = [{"zero": 3}, *[{"tensor": ranks, "zero": 1}, {"tensor": 2, "zero": 3}, {"zero": 2}] * (ranks > 1)]
    settings = [
        {"steps": 3, "micro_batch_tokens": 70, "activation_checkpointing": again} for again in (True, False) * 2
    ]
    recipes = [
        recipe_of(name, records, lora, train=own, parallel=each) for each, own in zip(layouts, settings, strict=False)
    ]
    for finished in run_each(recipes, ranks):
        assert_same_update(finished, tiny(name), expected)


@pytest.mark.full
def test_dora_on_quantised_weights(tiny, recipe_of, tmp_path):
    dequantised = quantisers.nf4_by_matrix(tiny("qwen2"), tmp_path / "nf4", r"model\.layers.*_proj\.weight")
    still = run(recipe_of("qwen2", TEXTS, {"dora": True}, dequantised, train={"lr": 0}))
    expected = plain_loop(dequantised, TEXTS, still.adapter)
    recipes = [
        recipe_of("qwen2", TEXTS, {"dora": True}, tune={"quantize": "nf4"}, parallel={"tensor": size})
        for size in (1, 2)
    ]
    for finished in run_each(recipes, 2):
        assert_same_update(finished, dequantised, expected)


class SameMask(torch.nn.Module):
    """In place of PEFT's dropout, for one of its projections."""

    def __init__(self, name, current):
        super().__init__()
        *_, layer, module, projection = name.split(".")
        part = projection.removesuffix("_proj")
        parent = f"decoder.layers.{layer}.{'mlp' if module == 'mlp' else 'attention'}"
        self.seed, self.current = seed_of(parent, "output" if part == "o" else part), current

    def forward(self, x):
        keys = DropoutKeys.of(f"5:{self.current['step']}", [self.current["record"]], [x.shape[1]], x.device).keys
        return x * reference.dropout(torch.ones(x.shape[1:]), keys, self.seed, 0, RATE, None)


@pytest.mark.full_except("True")
@pytest.mark.parametrize("dora", [False, True])
def test_dropout_s_update_is_peft_s_with_the_same_masks(tiny, recipe_of, dora):
    lora, oracle, current = {"dropout": RATE, "dora": dora}, Oracle(tiny("qwen2")), {"step": 0}
    still = run(recipe_of("qwen2", TEXTS, lora, train={"lr": 0, "seed": 5}))
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, still.adapter, is_trainable=True).train()
    for name, module in list(oracle.model.named_modules()):
        if isinstance(module, peft.tuners.lora.Linear):
            module.lora_dropout["default"] = SameMask(name, current)

    def loss():
        current["step"] += 1
        counts, total = [oracle.trained(each).sum() for each in TEXTS], 0
        for current["record"], each in enumerate(TEXTS):
            total += oracle.loss([each]) * counts[current["record"]]
        return total / sum(counts)

    losses, norms = optimise(oracle.model, loss)
    finished = run(recipe_of("qwen2", TEXTS, lora, train={"seed": 5}))
    assert_same_update(finished, tiny("qwen2"), (weights_of(oracle.model.merge_and_unload()), losses, norms))


@pytest.fixture(scope="module")
def dropped(recipe_of):
    """The recipes of a model with dropout everywhere, DoRA too unless it has experts, and one process's outcome."""

    @cache
    def of(name):
        records, lora = SEEN * (name in VISION_MODELS) + TEXTS, {"dropout": RATE, "dora": "moe" not in name}

        def recipe(train=(), **parallel):
            settings = {"steps": 3, "batch_size": 5, "save_every": 1, **dict(train)}
            return recipe_of(name, records, lora, train=settings, parallel=parallel)

        with patch.object(Linear, "lora_factors", autospec=True, side_effect=Linear.lora_factors) as asked:
            alone = run(recipe())
        in_training = {layer for (layer, keys), _ in asked.call_args_list if layer.lora and layer.lora_a.requires_grad}
        assert in_training == {layer for (layer, keys), _ in asked.call_args_list if layer.lora and keys is not None}
        return recipe, alone

    return of


SHORT = {"micro_batch_tokens": 1, "activation_checkpointing": True}


@pytest.mark.full_except("qwen3_vl_moe-2-[{'expert': 2, 'zero': 3}, {'tensor': 2}]")
@pytest.mark.parametrize(
    ("name", "ranks", "layouts"),
    [
        ("qwen3_vl_moe", 2, [{"expert": 2, "zero": 3}, {"tensor": 2}]),
        ("qwen2_moe", 4, [{"tensor": 2, "expert": 2, "zero": 1}, {"expert": 4}]),
        ("qwen2_5_vl", 2, [{"zero": 3}, {"tensor": 2}]),
        ("qwen3", 4, [{"tensor": 2, "zero": 3}, {"tensor": 4}]),  # the KV heads are copied
    ],
    ids=str,
)
def test_dropout_is_the_same_on_any_layout_and_after_a_resume(tiny, dropped, name, ranks, layouts):
    """The first layout recomputes and has a record in each micro-batch. The second takes over from one process."""
    recipe, alone = dropped(name)
    train_before(3, cut := recipe())
    resumed = cut.model_copy(update={"parallel": recipe(**layouts[1]).parallel})
    for finished in run_each([recipe(SHORT, **layouts[0]), resumed], ranks):
        assert_same_update(finished, tiny(name), outcome(alone))


@pytest.mark.full
def test_a_resume_is_identical(dropped):
    recipe, alone = dropped("qwen3")
    train_before(3, cut := recipe())
    weights = (load_file(each.export / "model.safetensors") for each in (run(cut), alone))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "layout"), [(2, {"tensor": 2}), (4, {"tensor": 2, "zero": 3})], ids=str)
def test_a_step_that_ran_out_of_memory_is_repeated_alike(tiny, dropped, ranks, layout):
    recipe, alone = dropped("qwen2_5_vl")
    (finished, attempts), *_ = run_ranks(ranks, train_with_failures, recipe(**layout), 4)
    assert len(attempts) == 11
    assert_same_update(finished, tiny("qwen2_5_vl"), outcome(alone))


def test_neither_dpo_s_reference_nor_evaluation_has_dropout(recipe_of, tmp_path):
    """A first step has no update yet, so it shows a model's own log-probabilities."""
    pairs, lora = pairs_of(TEXTS), {"dropout": RATE, "dora": True}
    validation = {"validation": write_records(tmp_path / "validation.jsonl", pairs)}
    finished = run(recipe_of("qwen2", pairs, lora, task="dpo", data=validation, eval={"max_new_tokens": 1}))
    merged = run(recipe_of("qwen2", pairs, {}, finished.export, task="dpo", train={"steps": 1}))
    (base, policy), (_, reward) = column(finished, "logps/chosen"), column(finished, "rewards/chosen")
    assert reward > 1 and policy - reward / 0.1 == pytest.approx(base, rel=1e-5)
    assert column(finished, "eval/logps/chosen")[-1:] == pytest.approx(column(merged, "logps/chosen"), rel=1e-5)
