"""LoRA on a base model trains the rows of the markers that the model has never learned, as PEFT would."""

import json
import logging
import math
import re
import shutil
from contextlib import closing
from functools import cache
from unittest.mock import patch

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.commands import call, write_recipe
from tests.support.models.oracle import Oracle, ScoreOracle
from tests.support.models.tiny import conversations_for, edited_copy
from tests.support.runs import (
    assert_same_update,
    column,
    optimise,
    outcome,
    plain_loop,
    recipe_for,
    refusal,
    run,
    run_each,
    train_before,
    weights_of,
)
from tests.support.samples import chat, conversations, pairs_of, sides_of, write_records
from vltrain import Engine
from vltrain.checkpoint.folder import ModelFolder
from vltrain.cli.check import check
from vltrain.inputs.template import find_template
from vltrain.training.starting.preparation import open_model, prepare
from vltrain.training.tuning.trainable_tokens import choose_trainable_tokens

END_OF_TEXT, START, END, BOX, PADDING = 261, 262, 263, 264, 300  # of the tiny text models
RECORDS = conversations(with_images=False)
TIED, UNTIED = "llama", "llama-biased"


def with_rows(source, target, change):
    """A copy whose embedding and head are changed in place."""
    file = shutil.copytree(source, target) / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    for name, value in tensors.items():
        if "embed_tokens" in name or "lm_head" in name:
            change(value)
    save_file(tensors, file, {"format": "pt"})
    return target


def copied(*tokens, noise=0.0):
    def change(weight):
        for token in tokens:
            weight[token] = weight[PADDING] * (1 + noise * torch.arange(weight.shape[1]).cos())

    return change


def stopping_at(source, target, token):
    for file in ("config.json", "generation_config.json"):
        edited_copy(source, target, file, eos_token_id=token)
    return target


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """The turn markers are copies of an unused row, and the first of them wins every tie."""

    @cache
    def of(name):
        folder = with_rows(tiny(name), tmp_path_factory.mktemp("base") / name, copied(START, END))
        return stopping_at(folder, folder, END_OF_TEXT)

    return of


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "train.jsonl", RECORDS)


@pytest.fixture(scope="module")
def start(base, data, tmp_path_factory):
    """A run that doesn't move gives PEFT our initial factors."""

    @cache
    def of(name):
        return run(recipe_for(base(name), data, tmp_path_factory.mktemp("still"), train={"lr": 0})).adapter

    return of


@pytest.fixture(scope="module")
def expected(base, start):
    return cache(lambda name: plain_loop(base(name), RECORDS, start(name)))


def indices_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text()).get("trainable_token_indices")


def chosen(model, data, asked="auto", language="lora", **sections):
    recipe = recipe_for(
        model, data, "unused", tune={"language": language, "lora": {"trainable_tokens": asked}}, **sections
    )
    with closing(prepare(recipe, open_model(recipe))) as inputs:
        return choose_trainable_tokens(recipe, inputs.train)


@pytest.mark.parametrize(
    ("change", "tokens"),
    [
        (lambda weight: None, []),
        (copied(END, noise=0.02), [START, END]),
        (lambda weight: weight[END].mul_(1e-3), [START, END]),
        (copied(END, noise=0.5), []),
        (copied(START, BOX), []),
    ],
    ids=["learned", "nearly a copy", "nearly zero", "moved away", "never written"],
)
def test_the_head_s_rows_decide(tiny, data, tmp_path, change, tokens):
    assert chosen(with_rows(tiny(UNTIED), tmp_path / "model", change), data) == tokens


def test_the_stop_tokens_decide_and_the_reason_is_logged(tiny, data, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "vltrain"):
        assert chosen(stopping_at(tiny(TIED), tmp_path / "model", END_OF_TEXT), data) == [START, END]
    assert "rows of <|im_start|>, <|im_end|>" in caplog.text and "none of the model's own stop tokens" in caplog.text


def test_other_tokens_count_where_answers_hold_them(tiny, base, tmp_path):
    boxes = write_records(tmp_path / "train.jsonl", [*RECORDS, chat(["Where?"], "<|box_start|>here")])
    assert chosen(with_rows(tiny(TIED), tmp_path / "model", copied(BOX)), boxes) == [BOX]
    assert chosen(base(TIED), boxes) == [START, END, BOX]


def test_the_recipe_overrules(tiny, base, data, tmp_path):
    assert chosen(tiny(TIED), data, True) == [START, END]
    assert chosen(tiny(TIED), data, ["<|box_start|>", "!"]) == [0, BOX]
    assert chosen(base(TIED), data, False) == chosen(base(TIED), data, language="full") == []
    texts = write_records(tmp_path / "texts.jsonl", [{"text": "No template frames it."}])
    assert chosen(base(TIED), texts, task="pretrain") == []
    unknown = recipe_for(tiny(TIED), data, tmp_path / "run", tune={"lora": {"trainable_tokens": ["<total>"]}})
    assert "'<total>' is not one token" in refusal(unknown)
    frozen = {"language": "frozen", "vision": "lora", "lora": {"trainable_tokens": True}}
    images = write_records(tmp_path / "images.jsonl", conversations_for("idefics3"))
    assert "Set tune.language to lora" in refusal(recipe_for(tiny("idefics3"), images, tmp_path / "run", tune=frozen))


@pytest.mark.full_except(UNTIED)
@pytest.mark.parametrize("name", [TIED, UNTIED])
def test_the_update_is_peft_s(base, data, expected, tmp_path, name):
    finished = run(recipe_for(base(name), data, tmp_path, train={"micro_batch_tokens": 70}))
    assert_same_update(finished, base(name), expected(name))
    assert column(finished, "loss")[0] == pytest.approx(Oracle(base(name)).loss(RECORDS).item(), rel=1e-5)
    layers = ["model.embed_tokens", "lm_head"][: 1 + (name == UNTIED)]
    assert indices_of(finished.adapter) == {layer: [START, END] for layer in layers}
    before, after = (load_file(folder / "model.safetensors") for folder in (base(name), finished.export))
    for layer in layers:
        assert (before[f"{layer}.weight"] != after[f"{layer}.weight"]).any(1).nonzero()[:, 0].tolist() == [START, END]
    oracle = Oracle(base(name))
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, finished.adapter)
    torch.testing.assert_close(oracle.logits(RECORDS[1]), Oracle(finished.export).logits(RECORDS[1]), atol=1e-4, rtol=0)
    for folder in (finished.adapter, finished.export):
        assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [END_OF_TEXT, END]


@pytest.mark.full
@pytest.mark.parametrize("name", [TIED, UNTIED])
def test_on_two_ranks(base, data, expected, tmp_path, name):
    layouts = [{"zero": 1}, {"zero": 2}, {"zero": 3}, {"zero": 3, "offload": True}, {"tensor": 2}]
    train = {"micro_batch_tokens": 70, "activation_checkpointing": True}
    recipes = [
        recipe_for(base(name), data, tmp_path / str(number), parallel=layout, train=train)
        for number, layout in enumerate(layouts)
    ]
    for finished in run_each(recipes, 2):
        assert_same_update(finished, base(name), expected(name))


@pytest.mark.full
def test_a_run_keeps_its_tokens_when_it_resumes_on_another_layout(tiny, data, tmp_path):
    """Each tensor-parallel rank has one of the tokens."""

    def recipe(output, **sections):
        return recipe_for(
            tiny(TIED), data, tmp_path / output, tune={"lora": {"trainable_tokens": ["e", "<|im_end|>"]}}, **sections
        )

    whole = outcome(run(recipe("whole")))
    train_before(2, recipe("run", parallel={"zero": 3}, train={"save_every": 1}))
    assert_same_update(run(recipe("run", parallel={"tensor": 2}), 2), tiny(TIED), whole)


@pytest.mark.full
def test_a_run_that_began_without_rows_goes_on_without(base, data, tmp_path):
    recipe = recipe_for(base(TIED), data, tmp_path, train={"save_every": 1})
    with patch("vltrain.training.job.choose_trainable_tokens", return_value=[]):
        train_before(2, recipe)
    assert indices_of(run(recipe).adapter) is None


@pytest.mark.full_except("1-2")
@pytest.mark.parametrize(("ranks", "zero"), [(1, 2), (2, 3)])
def test_dpo_s_reference_has_the_base_s_rows(base, start, tmp_path, ranks, zero):
    def logprobs(oracle):
        sums = []
        for messages in sides_of(pairs):
            tokens, first = (
                oracle.inputs(messages)["input_ids"],
                oracle.inputs(messages[:-1], True)["input_ids"].numel(),
            )
            sums.append(
                -F.cross_entropy(oracle.model(tokens).logits[0, first - 1 : -1], tokens[0, first:], reduction="sum")
            )
        return torch.stack(sums).view(-1, 2)

    pairs, model = pairs_of([RECORDS[0], RECORDS[2]]), base(UNTIED)
    data, settings = write_records(tmp_path / "train.jsonl", pairs), {"task": "dpo", "dpo": {"beta": 0.03}}
    finished = run(recipe_for(model, data, tmp_path / "run", parallel={"zero": zero}, **settings), ranks)
    reference = logprobs(oracle := Oracle(model)).detach()
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, start(UNTIED), is_trainable=True)
    losses, norms = optimise(oracle.model, lambda: -F.logsigmoid(-0.03 * (logprobs(oracle) - reference).diff()).mean())
    assert losses[0] == pytest.approx(math.log(2))
    assert_same_update(finished, model, (weights_of(oracle.model.merge_and_unload()), losses, norms))


@pytest.mark.full_except("auto")
@pytest.mark.parametrize("asked", ["auto", False])
def test_it_stops_only_with_its_rows(base, tmp_path, asked):
    """Without them, the marker ties with the unused tokens however long LoRA trains."""
    question, model = chat(["Say it."]), base(UNTIED)
    data = write_records(tmp_path / "train.jsonl", [chat(["Say it."], "ok")])
    sections = {
        "tune": {"lora": {"trainable_tokens": asked}},
        "train": {"steps": 20, "adam_eps": 1e-8, "lr": 0.01},
        "data": {"validation": data},
        "eval": {"max_new_tokens": 8, "at_start": False},
    }
    finished = run(recipe_for(model, data, tmp_path / "run", **sections))
    with Engine(model, lora_modules={"own": finished.adapter}) as engine:
        (answer,) = engine.chat([question], "own", max_tokens=8, temperature=0)
    oracle = Oracle(finished.export)
    assert oracle.greedy(question, 8)[:2] == oracle.tokenizer.encode("ok")
    stops = [
        answer.finish_reason == "stop" and answer.text == "ok",
        oracle.greedy(question, 8)[2:] == [END],
        not any(column(finished, "eval/cut_answers")),
    ]
    assert stops == [bool(asked)] * 3


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "sections"),
    [
        ("qwen2_vl", {}),
        ("qwen2_5_vl", {"parallel": {"zero": 3}}),
        ("idefics3", {}),
        ("granitemoe", {}),
        ("wide", {"tune": {"quantize": "nf4"}}),
        ("wide", {"train": {"dtype": "bfloat16"}}),
        ("wide", {"train": {"dtype": "float16"}}),
    ],
    ids=str,
)
def test_the_adapter_and_the_export_agree(tiny, tmp_path, name, sections):
    """The export has also passed its self-check against the trainer."""
    records, tune = conversations_for(name), {**sections.get("tune", {}), "lora": {"trainable_tokens": True}}
    data = write_records(tmp_path / "train.jsonl", records)
    finished = run(
        recipe_for(tiny(name), data, tmp_path / "run", **{**sections, "tune": tune}, export={"dtype": "float32"})
    )
    export, question = Oracle(finished.export), records[2][:-1]
    assert not torch.equal(*(each.model.get_output_embeddings().weight for each in (export, Oracle(tiny(name)))))
    if "train" in sections:  # its base is rounded
        return
    with Engine(tiny(name), lora_modules={"own": finished.adapter}) as engine:
        (answer,) = engine.chat([question], "own", max_tokens=1, prompt_logprobs=0)
    inputs = export.inputs(question, prompt=True)
    exported = -F.cross_entropy(export.model(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:], reduction="none")
    torch.testing.assert_close(
        torch.tensor([each.logprob for each in answer.prompt_logprobs]), exported, atol=1e-4, rtol=0
    )
    if "tune" not in sections:
        oracle = Oracle(tiny(name))
        oracle.model = peft.PeftModel.from_pretrained(oracle.model, finished.adapter)
        torch.testing.assert_close(oracle.logits(records[2]), export.logits(records[2]), atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.download
def test_smollm2_s_base_model_and_its_instruct_model(data, tmp_path):
    """The base model's row gives it away even under the instruct model's stop token."""
    instruct, plain = (ModelFolder(f"HuggingFaceTB/SmolLM2-135M{suffix}") for suffix in ("-Instruct", ""))
    assert chosen(instruct.name, data) == []
    shutil.copytree(plain.weight_files()[0].parent, model := tmp_path / "model", copy_function=shutil.copyfile)
    (model / "chat_template.jinja").write_text(find_template(instruct))
    assert chosen(model, data) == chosen(stopping_at(model, model, 2), data) == [1, 2]


def test_check_counts_the_rows(base, data, tmp_path, capsys):
    def counted(asked):
        check(write_recipe(recipe, tmp_path / "recipe.yaml"), [f"tune.lora.trainable_tokens={asked}"])
        return int(re.search(r"Trainable parameters: ([\d,]+)", capsys.readouterr().out)[1].replace(",", ""))

    recipe = recipe_for(base(UNTIED), data, tmp_path / "run")
    assert counted("auto") - counted("false") == 2 * 2 * 48  # two tokens' rows, in the embedding and in the head


@pytest.mark.full
def test_check_verifies_a_layout_with_rows(base, data, tmp_path):
    recipe = recipe_for(base(TIED), data, tmp_path / "run", parallel={"zero": 3})
    result = call("vltrain", "check", write_recipe(recipe, tmp_path / "recipe.yaml"), "--verify")
    assert result.returncode == 0 and "matches one process" in result.stdout, result.stderr


@pytest.mark.full
def test_a_score_head_s_model_has_rows_in_its_embedding_alone(base, tmp_path):
    data, tune = write_records(tmp_path / "train.jsonl", pairs_of(RECORDS)), {"lora": {"trainable_tokens": True}}
    finished = run(recipe_for(base(TIED), data, tmp_path / "run", task="reward", tune=tune))
    assert indices_of(finished.adapter) == {"model.embed_tokens": [START, END]}
    with Engine(base(TIED), lora_modules={"own": finished.adapter}) as engine:
        scores = torch.tensor(engine.score(RECORDS, "own")).flatten()
    torch.testing.assert_close(scores, ScoreOracle(finished.export).scores(RECORDS).flatten(), atol=1e-4, rtol=0)
