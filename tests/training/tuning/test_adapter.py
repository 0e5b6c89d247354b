"""Training on from an adapter, against PEFT and TRL doing the same."""

import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.commands import call_forked, write_recipe
from tests.support.models.adapters import assert_same_logprobs, from_peft, in_peft, tuned
from tests.support.models.oracle import Oracle, ScoreOracle
from tests.support.models.tiny import conversations_for
from tests.support.runs import LORA, column, optimise, recipe_for, refusal, run, train_before
from tests.support.samples import chat, conversations, pairs_of, sides_of, write_records
from tests.training.tasks.test_pairs import trl_loss
from vltrain import Engine, Recipe, UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.cli.export import export
from vltrain.training.tuning.adapter import StartingAdapter

TEXTS = conversations(with_images=False)
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 40}}
DORA = {"use_dora": True, "lora_dropout": 0.1}  # which is not taken over
CASES = {
    "dora": ("qwen2_5_vl", {"target_modules": ["q_proj", "v_proj", "down_proj", "qkv"], **DORA}),
    "patterns": ("llama-biased", {"target_modules": r".*\.(1\..*q|v|o)_proj", "use_rslora": True, **PATTERNS}),
    "stacks": ("qwen2_moe", {"target_modules": ["k_proj", "shared_expert_gate"], "target_parameters": STACKS}),
    "all of an MoE": ("qwen3_moe", {"target_modules": "all-linear"}),
    "all of a VLM": ("qwen3_vl", {"target_modules": "all-linear"}),
    "connector": ("idefics3", {"target_modules": ["k_proj"], "modules_to_save": ["connector"]}),
    "whole": (
        "qwen3",
        {
            "target_modules": ["up_proj"],
            "layers_to_transform": [1],
            "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"],
        },
    ),
    "tied": (
        "llama",
        {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "rows": ("llama", {"target_modules": ["o_proj"], "trainable_token_indices": [64, 77]}),
}


def from_(adapter, model, data, output, **sections):
    recipe = recipe_for(model, data, output, **sections)
    recipe.adapter = adapter
    return recipe


def open_adapter(recipe):
    return StartingAdapter(recipe, ModelFolder(recipe.model))


def config_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())


def shapes_of(adapter):
    return {name: value.shape for name, value in load_file(adapter / "adapter_model.safetensors").items()}


def assert_goes_on_as_peft(model, adapter, oracle, records, folder, ranks=1, **sections):
    finished = run(from_(adapter, model, write_records(folder / "a.jsonl", records), folder / "run", **sections), ranks)
    losses, norms = optimise(oracle.model, lambda: oracle.loss(records))
    assert column(finished, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(finished, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_same_logprobs(Oracle(finished.export), oracle, records)
    return finished


@pytest.mark.full_except("dora")
@pytest.mark.parametrize("case", CASES)
def test_peft_s_adapter_goes_on_as_in_peft(tiny, tmp_path, case):
    (name, config), start = CASES[case], tmp_path / "start"
    model, records = tiny(name), conversations_for(name)[:3]
    oracle, merged = from_peft(model, start, r=4, lora_alpha=12, **config), in_peft(model, start)
    merged.model = merged.model.merge_and_unload()
    finished = assert_goes_on_as_peft(model, start, oracle, records, tmp_path)
    assert column(finished, "loss")[0] == pytest.approx(merged.loss(records).item(), rel=1e-5)
    assert_same_logprobs(in_peft(model, finished.adapter), Oracle(finished.export), records)
    assert shapes_of(finished.adapter) == shapes_of(start)


def test_an_adapter_of_the_tower_too_goes_on_with_text_alone(tiny, tmp_path):
    model, data = tiny("idefics3"), write_records(tmp_path / "a.jsonl", TEXTS)
    from_peft(model, start := tmp_path / "start", target_modules=["q_proj"])
    finished = run(from_(start, model, data, tmp_path / "run", train={"weight_decay": 0, "steps": 1}))
    before, after = (load_file(each / "adapter_model.safetensors") for each in (start, finished.adapter))
    assert {("vision" in name, value.equal(after[name])) for name, value in before.items()} == {
        (True,) * 2,
        (False,) * 2,
    }


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("dora", {"tensor": 2}),
        ("patterns", {"tensor": 2}),
        ("all of an MoE", {"expert": 2, "zero": 3}),
        ("stacks", {"tensor": 2}),
        ("whole", {"tensor": 2}),
        ("whole", {"zero": 3}),
    ],
)
def test_on_two_ranks(tiny, tmp_path, case, layout):
    (name, config), start = CASES[case], tmp_path / "start"
    oracle = from_peft(tiny(name), start, r=4, lora_alpha=12, **config)
    assert_goes_on_as_peft(tiny(name), start, oracle, conversations_for(name)[:3], tmp_path, 2, parallel=layout)


@pytest.mark.full_except("1-2")
@pytest.mark.parametrize(("ranks", "zero"), [(1, 2), (2, 1), (2, 3)])
def test_a_16_bit_run_keeps_the_adapter_s_float32_values(tiny, tmp_path, ranks, zero):
    from_peft(
        tiny("llama"), tmp_path / "start", target_modules=["v_proj"], use_dora=True, modules_to_save=["model.norm"]
    )
    data, still = write_records(tmp_path / "a.jsonl", TEXTS), {"lr": 0, "steps": 1, "dtype": "bfloat16"}
    recipe = from_(tmp_path / "start", tiny("llama"), data, tmp_path / "run", train=still, parallel={"zero": zero})
    folders = (run(recipe, ranks).adapter, tmp_path / "start")
    torch.testing.assert_close(*(load_file(each / "adapter_model.safetensors") for each in folders), atol=0, rtol=0)


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    """With all that an adapter of ours can bring."""
    folder, records = tmp_path_factory.mktemp("first"), [*conversations(True)[:3], chat(["Sum?"], "<total>4")]
    tune = {**LORA, "connector": "full", "lora": {"rank": 4, "rslora": True}}
    recipe = recipe_for(
        tiny("qwen2_vl"),
        write_records(folder / "a.jsonl", records),
        folder / "run",
        tune=tune,
        media={"max_image_tokens": 9},
        train={"steps": 3, "save_every": 2},
    )
    recipe.new_tokens = ["<total>"]
    return run(recipe), folder / "a.jsonl", records


@pytest.mark.full_except("checkpoints/step-2")
@pytest.mark.parametrize("place", ["checkpoints/step-2", "adapter", "."])
def test_our_own_brings_its_tokens_and_its_image_limit(tiny, first, tmp_path, place):
    earlier, data, records = first
    copy = shutil.copytree(earlier.folder, tmp_path / "earlier")
    finished = run(from_(copy / place, tiny("qwen2_vl"), data, tmp_path / "run", train={"steps": 1}))
    expected = column(earlier, "loss")[2] if "step" in place else Oracle(earlier.export).loss(records).item()
    assert column(finished, "loss") == pytest.approx([expected], rel=1e-5)
    assert config_of(finished.adapter) == config_of(earlier.adapter)
    assert shapes_of(finished.adapter) == shapes_of(earlier.adapter)
    shutil.rmtree(copy)
    export(finished.folder, tmp_path / "again")
    for file in ("model.safetensors", "tokenizer.json", "processor_config.json"):
        assert (tmp_path / "again" / file).read_bytes() == (finished.export / file).read_bytes()
    assert (
        Oracle(finished.export).inputs(records[2]).input_ids.equal(Oracle(earlier.export).inputs(records[2]).input_ids)
    )


@pytest.mark.parametrize("name", ["qwen2_moe", "qwen3_vl_moe", "granitemoe"])
def test_our_experts_keep_their_settings(tiny, tmp_path, name):
    recipe = from_(tuned(tiny(name), tmp_path, 0, vision="frozen", connector="frozen").adapter, tiny(name), "d", "o")
    assert open_adapter(recipe).recipe.tune.lora.model_dump(exclude_defaults=True) == {"rank": 3, "alpha": 6}


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen2_moe", "qwen2_vl"])
def test_names_from_before_transformers_5(tiny, tmp_path, name):
    """Each expert has modules of its own, and a vision model's parts have other prefixes."""
    made, records = tuned(tiny(name), tmp_path, 0), conversations_for(name)[:3]
    (made.adapter / "vltrain.json").unlink()
    tensors = load_file(file := made.adapter / "adapter_model.safetensors")
    for key in [key for key in tensors if "experts." in key and "lora_A" in key]:
        a, b = tensors.pop(key).unflatten(0, (5, -1)), tensors.pop(key.replace("_A", "_B")).unflatten(1, (-1, 5))
        parts = ["gate", "up"] if "base_layer" in key else ["down"]
        for expert, (index, part) in ((expert, each) for expert in range(5) for each in enumerate(parts)):
            module, own = f"{key.partition('experts.')[0]}experts.{expert}.{part}_proj", slice(3 * index, 3 * index + 3)
            tensors[f"{module}.lora_A.weight"] = a[expert, own]
            tensors[f"{module}.lora_B.weight"] = b.chunk(len(parts))[index][:, own, expert]
    old = {
        key.replace("model.language_model.", "model.").replace("model.visual.", "visual."): value
        for key, value in tensors.items()
    }
    save_file({key: value.clone().contiguous() for key, value in old.items()}, file)
    finished = run(from_(made.adapter, tiny(name), write_records(tmp_path / "a.jsonl", records), tmp_path / "run"))
    assert column(finished, "loss")[0] == pytest.approx(Oracle(made.merged).loss(records).item(), rel=1e-5)
    assert_same_logprobs(in_peft(tiny(name), finished.adapter), Oracle(finished.export), records)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["whole", "rows"])
def test_another_tool_s_tokens_and_template_reach_the_export_and_the_adapter(tiny, tmp_path, kind):
    model, start, records = tiny("qwen3"), tmp_path / "start", [*TEXTS, chat(["Sum?"], "<t69>4")]
    oracle = Oracle(model)
    oracle.tokenizer.add_tokens([f"<t{number}>" for number in range(70)])
    oracle.tokenizer.chat_template = "Own. " + oracle.tokenizer.chat_template
    oracle.model.resize_token_embeddings(size := len(oracle.tokenizer), mean_resizing=False)
    new = list(range(size - 70, size))
    config = {"modules_to_save": ["embed_tokens", "lm_head"]}
    if kind == "rows":
        config = {"trainable_token_indices": {"embed_tokens": new, "lm_head": new}}
    oracle.model = peft.get_peft_model(
        oracle.model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **config)
    )
    oracle.model.save_pretrained(start)
    oracle.tokenizer.save_pretrained(start)
    finished = assert_goes_on_as_peft(model, start, oracle, records, tmp_path)
    with Engine(model, lora_modules={"own": finished.adapter}) as engine, Engine(finished.export) as merged:
        assert engine.embed(records[-1:], "own")[0] == pytest.approx(merged.embed(records[-1:])[0], abs=1e-5)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return tuned(tiny("llama"), folder, 0), write_records(folder / "pairs.jsonl", pairs_of(TEXTS))


def test_dpo_s_reference_is_the_adapter_also_after_a_resume(tiny, plain, tmp_path):
    (made, data), model = plain, tiny("llama")
    start = shutil.copytree(made.adapter, tmp_path / "start")
    recipe = from_(
        start, model, data, tmp_path / "run", task="dpo", dpo={"beta": 0.03}, train={"steps": 3, "save_every": 1}
    )
    train_before(3, recipe)
    (tmp_path / "run/references.jsonl").unlink()
    stored = Recipe.from_file(tmp_path / "run/recipe.yaml", [f"adapter={start.rename(tmp_path / 'moved')}"])
    other = tuned(model, tmp_path / "other", 1).adapter
    assert "adapter file adapter_model.safetensors changed" in refusal(
        stored.model_copy(update={"adapter": str(other)})
    )
    finished, oracle = run(stored), Oracle(model)
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, made.adapter, is_trainable=True)
    reference = Oracle(made.merged).model
    loss = trl_loss("DPO", oracle.model, oracle.tokenizer, pairs_of(TEXTS), tmp_path, beta=0.03, ref_model=reference)
    losses, _ = optimise(oracle.model, loss, steps=3)
    assert column(finished, "loss") == pytest.approx(losses, rel=1e-5)
    assert column(finished, "loss")[0] == pytest.approx(math.log(2)) and losses[2] < 0.99 * losses[0]
    assert_same_logprobs(Oracle(finished.export), oracle, TEXTS)


@pytest.mark.full
def test_stored_references_are_of_one_adapter(tiny, plain, tmp_path):
    (made, data), model = plain, tiny("llama")
    train_before(1, from_(made.adapter, model, data, tmp_path / "run", task="dpo"))
    finished = run(from_(tuned(model, tmp_path, 1).adapter, model, data, tmp_path / "run", task="dpo"))
    assert column(finished, "loss")[0] == pytest.approx(math.log(2))


def test_a_reward_model_starts_from_an_sft_adapter_and_goes_on_with_its_head(tiny, plain, tmp_path):
    (made, data), model, sides = plain, tiny("llama"), sides_of(pairs_of(TEXTS))
    reward = run(
        from_(made.adapter, model, data, tmp_path / "a", task="reward", train={"lr": {"head": 0.1, "language": 0}})
    )
    oracle = ScoreOracle(reward.export)
    torch.testing.assert_close(oracle.model.model.state_dict(), Oracle(made.merged).model.model.state_dict())
    further = run(from_(reward.folder, model, data, tmp_path / "b", task="reward", train={"steps": 1}))
    expected = -torch.nn.functional.logsigmoid(-oracle.scores(sides).view(-1, 2).diff()).mean()
    assert column(further, "loss") == pytest.approx([expected.item()], abs=1e-5)
    assert "has a score head, and dpo needs" in refusal(from_(reward.adapter, model, data, tmp_path / "c", task="dpo"))


@pytest.mark.full
def test_a_classifier_keeps_its_classes_and_its_quantisation(tiny, tmp_path):
    records = [{"messages": each[:-1], "label": label} for each, label in zip(TEXTS, "cab", strict=True)]
    data, fewer = write_records(tmp_path / "a.jsonl", records), write_records(tmp_path / "b.jsonl", records[:2])
    settings = {"task": "classify", "tune": {"quantize": "nf4"}, "data": {"validation": fewer}}
    earlier = run(recipe_for(tiny("wide"), data, tmp_path / "a", **settings))
    finished = run(from_(earlier.adapter, tiny("wide"), fewer, tmp_path / "b", task="classify"))
    assert column(finished, "loss")[0] == pytest.approx(column(earlier, "eval/loss")[-1], rel=1e-5)
    with Engine(finished.adapter) as engine, Engine(finished.export) as merged:
        assert engine.score([TEXTS[0][:-1]])[0] == pytest.approx(merged.score([TEXTS[0][:-1]])[0], abs=1e-4)


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"lora": {"rank": 16}}, "tune.lora.rank is 16, but the adapter .* has 3"),
        ({"lora": {"alpha": 32}}, "tune.lora.alpha is 32"),
        ({"lora": {"dora": True}}, "tune.lora.dora is true"),
        ({"lora": {"targets": "attention"}}, r"tune.lora.targets is \[attention\]"),
        ({"language": "full"}, "tune.language is full"),
        ({"quantize": "nf4"}, "tune.quantize is nf4, but the adapter .* has none"),
    ],
)
def test_other_settings_are_refused(tiny, plain, tune, message):
    with pytest.raises(UserError, match=message):
        open_adapter(from_(plain[0].adapter, tiny("llama"), "d", "o", tune=tune))


def test_the_same_settings_and_the_recipe_s_dropout_are_taken(tiny, tmp_path):
    from_peft(tiny("llama"), tmp_path, r=4, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], lora_dropout=0.1)
    for given, dropout in (({"dropout": 0.2}, 0.2), ({"rank": 4, "targets": "q_proj,k_proj, v_proj,o_proj"}, 0)):
        lora = open_adapter(from_(tmp_path, tiny("llama"), "d", "o", tune={"lora": given})).recipe.tune.lora
        assert (lora.rank, lora.alpha, lora.dropout) == (4, 8, dropout)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"lora_alpha": 0}, "alpha is not positive"),
        ({"modules_to_save": ["lm_head"]}, "parted the head from the embedding"),
        ({"modules_to_save": ["down_proj"]}, "down_proj.weight.* in full"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "changes the embedding or the head"),
    ],
)
def test_what_can_t_go_on_exactly_is_refused(tiny, plain, tmp_path, config, message):
    from_peft(tiny("llama"), tmp_path / "start", **{"target_modules": ["q_proj"], **config})
    with pytest.raises(UserError, match=f"{message}.*Merge it with vltrain export"):
        run(from_(tmp_path / "start", tiny("llama"), plain[1], tmp_path / "run", task="dpo"))


@pytest.mark.parametrize("place", [".", "adapter", "checkpoints/step-2"])
def test_an_adapter_named_as_model_is_answered_with_the_key(first, tmp_path, place):
    assert "name it as adapter" in refusal(recipe_for(first[0].folder / place, first[1], tmp_path))


def test_the_wrong_base_is_refused(plain, tmp_path):
    made, data = plain
    assert "another base model" in refusal(from_(made.adapter, made.merged, data, tmp_path / "run", task="dpo"))


@pytest.mark.full
def test_check_and_verify(tiny, tmp_path):
    model, data = tiny("llama-biased"), write_records(tmp_path / "a.jsonl", TEXTS * 2)
    from_peft(model, tmp_path / "start", r=4, **CASES["patterns"][1])
    parent = run(from_(tmp_path / "start", model, data, tmp_path / "parent", train={"steps": 1}))
    branch = from_(tmp_path / "start", model, data, tmp_path / "run", train={"resume_from": parent.folder})
    (tmp_path / "own.py").write_text("import vltrain\nclass Fails(vltrain.Callback):\n    on_step = None\n")
    branch.callbacks = [f"{tmp_path}/own.py:Fails"]
    recipe = write_recipe(branch, tmp_path / "recipe.yaml")
    status, output = call_forked("check", recipe, "--verify")
    assert status == 0 and "The layout matches one process" in output, output
    assert "tune.lora.rank is 9" in call_forked("check", recipe, "tune.lora.rank=9")[1]
