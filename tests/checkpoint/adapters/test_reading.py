"""Adapters that PEFT wrote, against PEFT; and a run's own, against its export."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models.adapters import from_peft, tuned
from tests.support.models.tiny import conversations_for, edited_copy
from tests.support.runs import LORA, recipe_for, run
from tests.support.samples import conversations, write_records
from vltrain import Engine, UserError
from vltrain.checkpoint.adapters.reading import StoredAdapter
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.parallel.mesh import Group, Mesh

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 40}}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama-biased", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, **PATTERNS}),
        ("llama", {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama-biased", {"target_modules": ["o_proj"], "bias": "all"}),
        ("qwen2_moe", {"target_modules": ["k_proj", "shared_expert_gate"], "target_parameters": STACKS}),
        ("qwen3_vl_moe", {"target_modules": ["qkv"], "target_parameters": STACKS[1:]}),
        (
            "llama",
            {"target_modules": [], "target_parameters": ["q_proj.weight"], "alpha_pattern": {"q_proj.weight": 32}},
        ),
        ("qwen2_5_vl", {"target_modules": "all-linear"}),
        ("qwen2_vl", {"target_modules": ["v_proj", "down_proj", "qkv"], "use_dora": True}),
        ("qwen2", {"target_modules": ["k_proj", "embed_tokens", "lm_head"], "use_dora": True}),
        ("idefics3", {"target_modules": ["k_proj"], "modules_to_save": ["connector"]}),
    ],
)
def test_peft_s_own(tiny, tmp_path, name, config):
    oracle, question = from_peft(tiny(name), tmp_path, r=4, lora_alpha=12, **config), conversations_for(name)[2][:-1]
    with Engine(tiny(name), lora_modules={"own": tmp_path}) as engine:
        adapted, plain = (engine.chat([question], model, max_tokens=1, prompt_logprobs=0)[0] for model in ("own", None))
    inputs = oracle.inputs(question, prompt=True)
    expected = oracle.model(**inputs).logits[0, :-1].log_softmax(1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
    actual, base = (torch.tensor([entry.logprob for entry in each.prompt_logprobs]) for each in (adapted, plain))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (actual - base).abs().max() > 1e-3


def test_older_names_and_an_adapter_without_our_settings(tiny, tmp_path):
    made, question = tuned(tiny("qwen2_vl"), tmp_path, 0), conversations_for("qwen2_vl")[2][:-1]
    (made.adapter / "vltrain.json").unlink()
    file = made.adapter / "adapter_model.safetensors"
    renamed = {
        k.replace("model.language_model.", "model.").replace("model.visual.", "visual."): v
        for k, v in load_file(file).items()
    }
    save_file({name: tensor.clone() for name, tensor in renamed.items()}, file)
    with Engine(tiny("qwen2_vl"), lora_modules={"old": made.adapter}) as engine, Engine(made.merged) as merged:
        assert engine.embed([question], "old")[0] == pytest.approx(merged.embed([question])[0], abs=1e-5)


def test_a_run_s_adapter_brings_its_image_limit_and_its_head(tiny, tmp_path):
    questions = [messages[:-1] for messages in conversations(with_images=True)]
    data = write_records(
        tmp_path / "a.jsonl", [{"messages": each, "label": "ab"[n % 2]} for n, each in enumerate(questions)]
    )
    recipe = recipe_for(
        tiny("qwen2_vl"), data, tmp_path / "run", task="classify", tune=LORA, media={"max_image_tokens": 9}
    )
    finished = run(recipe)
    with Engine(tiny("qwen2_vl"), lora_modules={"own": finished.adapter}) as engine, Engine(finished.export) as export:
        for actual, expected in zip(engine.score(questions, "own"), export.score(questions), strict=True):
            assert actual == pytest.approx(expected, abs=1e-4) and actual.label == expected.label
        assert engine.chat(questions[:1], max_tokens=2)[0].token_ids
        with pytest.raises(UserError, match="writes no text"):
            engine.chat(questions[:1], "own")


def test_what_would_be_served_wrongly_is_refused(tiny, tmp_path):
    good = tuned(tiny("llama"), tmp_path, 0).adapter

    def refused(folder, message, model="llama"):
        with pytest.raises(UserError, match=message):
            Engine(tiny(model), lora_modules={"own": folder})

    refused(good, "fits no linear layer", model="qwen3")
    refused(edited_copy(good, tmp_path / "dora", "adapter_config.json", use_dora=True), "use_dora")
    refused(edited_copy(good, tmp_path / "pissa", "adapter_config.json", init_lora_weights="pissa"), "own weights")
    refused(edited_copy(good, tmp_path / "alpha", "adapter_config.json", lora_alpha="big"), "lora_alpha")
    refused(edited_copy(good, tmp_path / "newer", "vltrain.json", format=2), "Upgrade")
    (shutil.copytree(good, tmp_path / "cut") / "adapter_model.safetensors").write_bytes(b"\x10" * 40)
    refused(tmp_path / "cut", "damaged")
    oracle = from_peft(tiny("llama"), tmp_path / "embedding", target_modules=["embed_tokens"])
    oracle.model.save_pretrained(tmp_path / "embedding", save_embedding_layers=False)
    refused(tmp_path / "embedding", "lora_embedding_A")
    from_peft(tiny("llama"), tmp_path / "part", target_modules=["o_proj"], modules_to_save=["q_proj"])
    refused(tmp_path / "part", "lacks .*k_proj")
    assert json.loads((good / "vltrain.json").read_text())["format"] == 1


def test_replacing_weights_leaves_the_base_alone_where_kv_heads_are_copied(tiny, tmp_path):
    folder = ModelFolder(tiny("llama-biased"))
    base = Weights(folder, Mesh(Group(1, 2))).load(torch.float32, torch.device("cpu"))
    before = {name: value.clone() for name, value in base.named_parameters()}
    made = tuned(folder.path, tmp_path, 0, language="full")
    adapted = StoredAdapter(str(made.adapter), folder).over(base)
    expected = Weights(ModelFolder(made.merged), base.mesh).load(torch.float32, torch.device("cpu"))
    torch.testing.assert_close(dict(base.named_parameters()), before, atol=0, rtol=0)
    torch.testing.assert_close(dict(adapted.named_parameters()), dict(expected.named_parameters()), atol=0, rtol=0)
