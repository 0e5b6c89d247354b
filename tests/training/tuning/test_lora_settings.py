"""LoRA's settings: the layers that they choose, and adapters that PEFT opens with the export's result."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support.models.adapters import assert_same_logprobs, in_peft
from tests.support.models.oracle import Oracle, ScoreOracle
from tests.support.models.tiny import VISION_MODELS, conversations_for
from tests.support.runs import LORA, assert_same_update, column, plain_loop, recipe_for, run
from tests.support.samples import conversations, pairs_of, sides_of, write_records
from vltrain import UserError, evaluate
from vltrain.checkpoint.adapters.writing import PREFIX
from vltrain.cli.export import export
from vltrain.training.starting.preparation import open_model

PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 40}}
CASES = {
    "dora": ("llama-biased", {"targets": ["q_proj", "v_proj", "down_proj"], "dora": True, "rslora": True, **PATTERNS}),
    "experts": (
        "qwen2_moe",
        {"targets": ["gate_proj", "up_proj", "down_proj", "gate", "shared_expert_gate"], "rslora": True},
    ),
    "stacks": ("qwen3_moe", {"targets": ["gate_up_proj", "down_proj"], "rank_pattern": {"down_proj": 2}}),
    "granite": ("granitemoe", {"targets": ["input_linear", "router", "attention"]}),
    "whole": ("qwen3", {"targets": "all-linear", "modules_to_save": ["embed_tokens", "lm_head", "q_norm"]}),
}


@pytest.mark.full_except("dora")
@pytest.mark.parametrize("case", CASES)
def test_the_update_is_peft_s(tiny, tmp_path, case):
    (name, lora), records = CASES[case], conversations(with_images=False)
    model, data, tune = tiny(name), write_records(tmp_path / "a.jsonl", records), {"lora": {"rank": 4, **lora}}
    still = run(recipe_for(model, data, tmp_path / "still", tune=tune, train={"lr": 0, "steps": 1}))
    finished = run(recipe_for(model, data, tmp_path / "run", tune=tune))
    assert_same_logprobs(in_peft(model, still.adapter), Oracle(model), records)
    assert_same_logprobs(in_peft(model, finished.adapter), Oracle(finished.export), records)
    export(finished.adapter, tmp_path / "merged", model=str(model))
    assert_same_logprobs(Oracle(tmp_path / "merged"), Oracle(finished.export), records)
    if case != "stacks":  # the plain loop takes a rank_pattern on experts for two blocks
        assert_same_update(finished, model, plain_loop(model, records, still.adapter))
    if case == "dora":
        theirs = peft.LoraConfig(
            r=4, lora_alpha=32, target_modules=lora["targets"], use_dora=True, use_rslora=True, **PATTERNS
        )
        expected, ours = peft.get_peft_model(Oracle(model).model, theirs), in_peft(model, finished.adapter).model
        assert factors_of(ours) == factors_of(expected)


@pytest.mark.full_except("qwen2_5_vl")
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen2_moe"])
def test_in_16_bits_the_served_adapter_rounds_as_training_does(tiny, tmp_path, name):
    """A scale that is no power of two would round B otherwise, if it were put into that."""
    data = write_records(tmp_path / "a.jsonl", conversations_for(name)[:3])
    sections = {
        "tune": LORA if name in VISION_MODELS else {"lora": {"rank": 3, "rslora": True}},
        "train": {"dtype": "bfloat16"},
        "data": {"validation": data},
        "eval": {"at_start": False, "max_new_tokens": 1},
    }
    finished = run(recipe_for(tiny(name), data, tmp_path / "run", **sections, export={"check": False}))
    assert [evaluate(finished)["eval/loss"]] == pytest.approx(column(finished, "eval/loss"), rel=1e-6)


def factors_of(model):
    layers = {name: each for name, each in model.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)}
    return {name: (each.r, each.scaling, each.use_dora) for name, each in layers.items()}


@pytest.mark.full
def test_dropout_on_experts_still_opens_in_peft(tiny, tmp_path):
    model, records = tiny("qwen3_moe"), conversations(with_images=False)
    data = write_records(tmp_path / "a.jsonl", records)
    finished = run(recipe_for(model, data, tmp_path / "run", tune={"lora": {"dropout": 0.2}}, train={"steps": 1}))
    assert_same_logprobs(in_peft(model, finished.adapter), Oracle(finished.export), records)


@pytest.mark.parametrize(
    ("name", "tune", "message"),
    [
        ("llama", {"lora": {"targets": ["q_proj", "vproj"]}}, "'vproj' is no projection.*Did you mean 'v_proj'"),
        ("llama", {"lora": {"targets": ["proj"]}}, "'proj' is no projection"),
        ("llama", {"lora": {"targets": ["mlp", "lm_head"]}}, "under tune.lora.modules_to_save"),
        ("qwen2_vl", {"lora": {"targets": ["q_proj", "qkv"]}}, "set tune.vision to lora"),
        ("llama", {"lora": {"targets": "mlp", "rank_pattern": {"q_proj": 2}}}, "'q_proj' names none of the targets"),
        ("llama", {"lora": {"modules_to_save": "lmhead"}}, "Did you mean 'lm_head'"),
        ("qwen3_moe", {"lora": {"targets": "up_proj"}}, "Target both, or neither"),
        ("qwen3_moe", {"lora": {"dora": True}}, r"DoRA on experts.*\[attention, mlp\]"),
    ],
)
def test_what_names_nothing_is_refused_before_the_data_is_read(tiny, name, tune, message):
    with pytest.raises(UserError, match=message):
        open_model(recipe_for(tiny(name), "absent.jsonl", "run", tune=tune))


@pytest.mark.full_except("qwen2_vl")
@pytest.mark.parametrize("name", ["qwen2_vl", "smolvlm", "qwen3_vl_moe", "llama"])
def test_autopeftmodel_opens_an_adapter(tiny, tmp_path, name):
    model, records, oracle = tiny(name), conversations_for(name)[:3], Oracle(tiny(name))
    data, tune = write_records(tmp_path / "a.jsonl", records), {"lora": {"targets": ["v_proj", "up_proj", "gate_proj"]}}
    finished = run(recipe_for(model, data, tmp_path / "run", tune=tune, export={"base_model": str(model)}))
    loader = peft.AutoPeftModel if oracle.sees else peft.AutoPeftModelForCausalLM
    oracle.model = loader.from_pretrained(finished.adapter, experts_implementation="eager")
    assert_same_logprobs(oracle, Oracle(finished.export), records)
    assert oracle.greedy(records[2][:-1], 2) == Oracle(finished.export).greedy(records[2][:-1], 2)
    tuned = {
        key.removeprefix(PREFIX).split(".")[-3] for key in load_file(finished.adapter / "adapter_model.safetensors")
    }
    assert "v_proj" in tuned and not tuned & {"q_proj", "k_proj", "down_proj"}


@pytest.mark.full
def test_autopeftmodel_opens_a_reward_adapter(tiny, tmp_path):
    model, pairs = tiny("qwen2"), pairs_of(conversations(with_images=False))
    data = write_records(tmp_path / "a.jsonl", pairs)
    run(recipe_for(model, data, tmp_path / "run", task="reward"))  # its base is named afterwards
    finished = run(recipe_for(model, data, tmp_path / "run", task="reward", export={"base_model": str(model)}))
    oracle = ScoreOracle(finished.export)
    expected, padding = oracle.scores(sides_of(pairs)), json.loads((finished.export / "config.json").read_text())
    oracle.model = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        finished.adapter, num_labels=1, pad_token_id=padding["pad_token_id"]
    )
    torch.testing.assert_close(oracle.scores(sides_of(pairs)), expected, atol=1e-4, rtol=0)
