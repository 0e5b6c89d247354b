"""`new_tokens`, against a model that transformers has given the same tokens."""

import json
import logging
import re
import shutil
from contextlib import closing
from functools import cache

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from tests.support.commands import call, call_forked, write_recipe
from tests.support.models.oracle import Oracle, ScoreOracle
from tests.support.models.tiny import conversations_for, edited_copy
from tests.support.models.tokenizers import CHATML
from tests.support.runs import assert_same_update, column, plain_loop, recipe_for, run, run_each, train_before
from tests.support.samples import chat, pairs_of, read_rows, write_records
from vltrain import Engine, UserError
from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.checkpoint.folder import ModelFolder
from vltrain.cli.check import check
from vltrain.training.export.merging import merge_adapter
from vltrain.training.starting.preparation import open_model, prepare
from vltrain.training.tuning.trainable_tokens import choose_trainable_tokens

TOKENS = ["<total>", "</total>", "[合计]"]
ANSWER = "<total>42</total>"
RECORDS = [chat(["How much?"], ANSWER), chat(["Is [合计] the <total>?"], "[合计] is the same")]
QUESTION = RECORDS[0][:1]
TIED, UNTIED = "llama", "llama-biased"
LEARNS = {"steps": 30, "adam_eps": 1e-8, "lr": 0.01}


def recipe_with(model, data, output, tokens=TOKENS, template=None, /, **sections):
    recipe = recipe_for(model, data, output, **sections)
    recipe.new_tokens, recipe.chat_template = tokens, template
    return recipe


def saved(oracle, folder):
    oracle.model.save_pretrained(folder)
    oracle.processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """The tiny models have spare rows, as Qwen has. Without them, one has a row for each token, as SmolLM2 has."""

    @cache
    def of(name, has_spare_rows=False):
        if has_spare_rows:
            return tiny(name)
        oracle = Oracle(tiny(name))
        oracle.model.resize_token_embeddings(len(oracle.tokenizer))
        return saved(oracle, tmp_path_factory.mktemp("base"))

    return of


@torch.no_grad()
def with_tokens(model):
    oracle = Oracle(model)
    pieces = [oracle.tokenizer.encode(token, add_special_tokens=False) for token in TOKENS]
    oracle.tokenizer.add_tokens(TOKENS)
    if len(oracle.tokenizer) > len(oracle.model.get_input_embeddings().weight):
        oracle.model.resize_token_embeddings(len(oracle.tokenizer), mean_resizing=False)
    for layer in (oracle.model.get_input_embeddings(), oracle.model.get_output_embeddings()):
        for token, own in zip(oracle.tokenizer.convert_tokens_to_ids(TOKENS), pieces, strict=True):
            layer.weight[token] = layer.weight[own].mean(0)
    return oracle


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "train.jsonl", RECORDS)


@pytest.fixture(scope="module")
def expected(data, tmp_path_factory):
    """The starting model, and what transformers and PEFT make of it."""

    @cache
    def of(model, mode):
        folder = tmp_path_factory.mktemp("expected")
        start = saved(with_tokens(model), folder / "start")
        factors = run(recipe_with(model, data, folder / "still", train={"lr": 0})).adapter if mode == "lora" else None
        return start, plain_loop(start, RECORDS, factors)

    return of


def logprobs(oracle, messages):
    inputs = oracle.inputs(messages, prompt=True)
    return -F.cross_entropy(oracle.model(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:], reduction="none")


def assert_serves_as(export, engine, name=None, messages=RECORDS[1][:1]):
    (answer,) = engine.chat([messages], name, max_tokens=1, prompt_logprobs=0)
    served = torch.tensor([each.logprob for each in answer.prompt_logprobs])
    torch.testing.assert_close(served, logprobs(Oracle(export), messages), atol=1e-4, rtol=0)


@pytest.mark.full_except("full-llama-False", "lora-llama-biased-True")
@pytest.mark.parametrize("has_spare_rows", [False, True])
@pytest.mark.parametrize("name", [TIED, UNTIED])
@pytest.mark.parametrize("mode", ["lora", "full"])
def test_the_update_is_that_of_a_resized_model(base, data, expected, tmp_path, mode, name, has_spare_rows):
    model = base(name, has_spare_rows)
    finished = run(recipe_with(model, data, tmp_path, tune={"language": mode}))
    assert_same_update(finished, *expected(model, mode))
    if mode == "lora":  # in one batch with the base, where the rows allow it
        with Engine(model, lora_modules={"own": finished.adapter}) as engine:
            assert_serves_as(finished.export, engine, "own")
            assert_serves_as(model, engine)


@pytest.mark.full
@pytest.mark.parametrize(("mode", "name"), [("lora", TIED), ("lora", UNTIED), ("full", UNTIED)])
def test_any_layout_gives_that_update_and_resumes_another_s(base, data, expected, tmp_path, mode, name):
    def recipe(output, **layout):
        settings = {"tune": {"language": mode}, "train": {"save_every": 1}, "parallel": layout}
        return recipe_with(base(name), data, tmp_path / output, **settings)

    train_before(2, recipe("resumed", zero=3))
    layouts = [recipe("1", zero=1), recipe("3", zero=3), recipe("tensor", tensor=2), recipe("resumed", tensor=2)]
    for finished in run_each(layouts, 2):
        assert_same_update(finished, *expected(base(name), mode))


@pytest.fixture(scope="module")
def learned(base, data, tmp_path_factory):
    """By LoRA, on two tensor-parallel ranks."""
    sections = {"train": LEARNS, "data": {"validation": data}, "eval": {"at_start": False}, "parallel": {"tensor": 2}}
    return run(recipe_with(base(UNTIED), data, tmp_path_factory.mktemp("learned"), **sections), 2)


@pytest.fixture(scope="module")
def adapter(base, learned, tmp_path_factory):
    """It names its base, as that of a hub model does."""
    folder = tmp_path_factory.mktemp("named") / "adapter"
    return edited_copy(learned.adapter, folder, "adapter_config.json", base_model_name_or_path=str(base(UNTIED)))


def test_transformers_writes_them_from_the_export(learned):
    oracle = Oracle(learned.export)
    written = oracle.greedy(QUESTION, 8)
    assert oracle.tokenizer.convert_ids_to_tokens(written) == ["<total>", "4", "2", "</total>", "<|im_end|>"]
    assert oracle.tokenizer.decode(written, skip_special_tokens=True) == ANSWER


def test_the_evaluation_shows_them(learned):
    assert read_rows(learned.folder / "generations/step-30.jsonl")[0]["answer"] == ANSWER
    assert column(learned, "eval/exact_match") == [1]


def test_peft_opens_the_adapter(base, learned, adapter):
    export, resized = Oracle(learned.export), Oracle(base(UNTIED)).model
    resized.resize_token_embeddings(len(tokenizer := hf.AutoTokenizer.from_pretrained(adapter)))
    assert tokenizer.get_vocab() == export.tokenizer.get_vocab()
    inputs = export.inputs(RECORDS[1])
    for model in (
        peft.PeftModel.from_pretrained(resized, adapter),
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
    ):
        torch.testing.assert_close(model(**inputs).logits[0], export.logits(RECORDS[1]), atol=1e-4, rtol=0)


@pytest.mark.full_except("adapter")
@pytest.mark.parametrize("given", ["adapter", "export", "run", "tensor", "pipeline"])
def test_served_answers_show_them_and_grammars_take_them_as_text(learned, adapter, given):
    options = {f"{given}_parallel_size": 2} if given in ("tensor", "pipeline") else {}
    with Engine({"export": learned.export, "run": learned.folder}.get(given, adapter), **options) as engine:
        assert_serves_as(learned.export, engine)
        (free,) = engine.chat([QUESTION], temperature=0, max_tokens=8)
        assert free.text == ANSWER
        for form in ({"regex": r"<total>\d+</total>"}, {"regex": ".+"}, {"choice": [ANSWER, "<other>"]}):
            (held,) = engine.chat([QUESTION], temperature=0, max_tokens=8, structured_outputs=form)
            assert (held.text, held.token_ids) == (ANSWER, free.token_ids), form
        (digits,) = engine.chat([QUESTION], temperature=0, max_tokens=8, structured_outputs={"regex": r"\d{3}"})
        assert re.fullmatch(r"\d{3}", digits.text)


def test_the_adapter_merges_into_the_same_export(learned, adapter, tmp_path):
    merge_adapter(OpenedModel(adapter), tmp_path / "merged")
    torch.testing.assert_close(*(Oracle(each).logits(RECORDS[1]) for each in (tmp_path / "merged", learned.export)))
    assert ModelFolder(tmp_path / "merged").settings["new_tokens"] == ModelFolder(learned.export).settings["new_tokens"]


@pytest.mark.full
def test_a_checkpoint_exports_and_an_export_takes_more(learned, data, tmp_path):
    status, output = call_forked("export", learned.folder, tmp_path / "export", "--quantize", "int8")
    assert status == 0 and len(hf.AutoTokenizer.from_pretrained(tmp_path / "export")) == 268, output
    finished = run(recipe_with(learned.export, data, tmp_path / "run", ["same", "<total>"], train={"lr": 0}))
    oracle = Oracle(finished.export)
    assert oracle.tokenizer.convert_tokens_to_ids([*TOKENS, "same"]) == [265, 266, 267, 268]
    torch.testing.assert_close(oracle.logits(RECORDS[0])[:, :268], Oracle(learned.export).logits(RECORDS[0]))
    with Engine(learned.export, lora_modules={"own": finished.adapter}) as engine:
        form = {"regex": r"<total>\d+</total>"}
        assert engine.chat([QUESTION], "own", temperature=0, structured_outputs=form)[0].text == ANSWER


@pytest.mark.full
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_a_run_from_the_adapter_takes_more(base, learned, tmp_path, task):
    """The further token is spelt with one of the adapter's."""
    records = [RECORDS[0], chat(["And none?"], "<total>none")]
    data = write_records(tmp_path / "train.jsonl", pairs_of(records) if task == "dpo" else records)
    recipe = recipe_with(base(UNTIED), data, tmp_path / "run", ["<total>none"], task=task, train={"lr": 1e-6})
    recipe.adapter = learned.folder
    oracle = Oracle((finished := run(recipe)).export)
    assert oracle.tokenizer.convert_tokens_to_ids([*TOKENS, "<total>none"]) == [265, 266, 267, 268]
    before = Oracle(learned.export).logits(RECORDS[0])
    torch.testing.assert_close(oracle.logits(RECORDS[0])[:, :268], before, atol=1e-2, rtol=0)
    with Engine(base(UNTIED), lora_modules={"own": finished.adapter}) as engine:
        assert_serves_as(finished.export, engine, "own", chat(["<total>none or <total>?"]))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "has_spare_rows", "sections"),
    [
        ("idefics3", False, {}),
        ("qwen2_vl", True, {"parallel": {"zero": 3}}),
        ("qwen2_5_vl", False, {"tune": {"vision": "lora", "language": "full"}}),
        ("granitemoe", False, {}),
        ("wide", False, {"tune": {"quantize": "nf4"}}),
        ("wide", False, {"train": {"dtype": "bfloat16"}}),
        ("wide", False, {"task": "dpo"}),
    ],
    ids=str,
)
def test_the_adapter_and_the_export_agree(base, tmp_path, name, has_spare_rows, sections):
    """The export has also passed its self-check against the trainer."""
    model, records = base(name, has_spare_rows), [*RECORDS, *conversations_for(name)[:3]]
    data = write_records(tmp_path / "train.jsonl", pairs_of(records) if "task" in sections else records)
    finished = run(recipe_with(model, data, tmp_path / "run", **sections, export={"dtype": "float32"}))
    export, start = Oracle(finished.export), with_tokens(model)
    ids = export.tokenizer.convert_tokens_to_ids(TOKENS)
    before, after = (each.model.get_output_embeddings().weight[ids] for each in (start, export))
    assert ((after - before).norm(dim=1) > 0).all() and ((after - before).norm(dim=1) < before.norm(dim=1)).all()
    if "task" in sections:
        assert column(finished, "margin")[0] == 0  # the reference has the tokens' first rows
    if "train" not in sections:  # or else its base is rounded
        with Engine(model, lora_modules={"own": finished.adapter}) as engine:
            assert_serves_as(finished.export, engine, "own")
    if not sections.keys() & {"train", "tune"}:
        start.model = peft.PeftModel.from_pretrained(start.model, finished.adapter)
        torch.testing.assert_close(start.logits(records[-1]), export.logits(records[-1]), atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["lora", "full"])
def test_under_a_score_head(base, tmp_path, mode):
    data = write_records(tmp_path / "train.jsonl", pairs_of(RECORDS))
    finished = run(recipe_with(base(TIED), data, tmp_path / "run", task="reward", tune={"language": mode}))
    oracle = ScoreOracle(finished.export)
    before, after = (each.model.get_input_embeddings().weight for each in (with_tokens(base(TIED)), oracle))
    assert (before != after).any(1)[265:].tolist() == [True] * 3
    served, options = (base(TIED), {"own": finished.adapter}) if mode == "lora" else (finished.folder, {})
    with Engine(served, lora_modules=options) as engine:
        scores = torch.tensor(engine.score(RECORDS, *options)).flatten()
    torch.testing.assert_close(scores, oracle.scores(RECORDS).flatten(), atol=1e-4, rtol=0)


def prepared(*arguments, **sections):
    recipe = recipe_with(*arguments, **sections)
    with closing(prepare(recipe, open_model(recipe))) as inputs:
        return inputs.pipeline, choose_trainable_tokens(recipe, inputs.train)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (["<total>", "<total>"], "lists '<total>' twice"),
        ([""], "is empty"),
        ([" \n"], "is only white space"),
        (["\ud800"], "half of a surrogate pair"),
        (["<|im_end|>"], "one of the model's special tokens"),
        (["<|box_start|>"], "one of the model's special tokens"),
        (["assistant"], "the model's chat template writes 'assistant'"),
        (["\n<|im"], "the model's chat template writes"),
        (["done<|im_end|>"], r"overlaps the template's marker <\|im_end\|>"),
        (["<image>"], "stands for media"),
        (["<café>"], "would not give the same text back"),
        (["é"], "would not give the same text back"),
    ],
    ids=ascii,
)
def test_a_token_that_can_t_work_is_refused(tiny, data, tokens, message):
    with pytest.raises(UserError, match=message):
        prepared(tiny(TIED), data, "unused", tokens)


def test_a_frozen_language_model_and_a_tokenizer_that_is_too_long_are_refused(tiny, data, tmp_path):
    pairs = write_records(tmp_path / "pairs.jsonl", pairs_of(RECORDS))
    with pytest.raises(UserError, match=r"Set tune\.language to lora or full"):
        prepared(tiny(TIED), pairs, "unused", task="reward", tune={"language": "frozen"})
    with pytest.raises(UserError, match="has 265 tokens, but the model has rows for only 264"):
        prepared(edited_copy(tiny(TIED), tmp_path / "model", vocab_size=264), data, "unused")


def test_a_tokenizer_that_would_add_a_space_after_them_is_refused(tiny, data, tmp_path):
    """As that of Llama 2 does in its legacy mode."""
    prefixing = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    model = edited_copy(tiny(TIED), tmp_path / "model", "tokenizer.json", pre_tokenizer=prefixing)
    with pytest.raises(UserError, match="would put a space after each '<total>'"):
        prepared(model, data, "unused")


def test_a_token_that_the_model_has_keeps_its_id_and_an_unused_one_is_named(tiny, data, caplog):
    with caplog.at_level(logging.INFO, "vltrain"):
        settings = {"tune": {"lora": {"trainable_tokens": False}}}
        pipeline, trained = prepared(tiny(TIED), data, "unused", ["the", "<total>", "<Total>"], **settings)
    assert trained == [257, 265, 266] and list(pipeline.folder.new_rows) == [265, 266]
    assert "The model has 'the' already" in caplog.text and "none of 2 training records holds '<Total>'." in caplog.text


def test_every_file_that_lists_added_tokens_gets_them(tiny, data, tmp_path):
    """As in Qwen2-VL, the config has a token that tokenizer.json lacks."""
    added = json.loads((tiny(TIED) / "tokenizer.json").read_text())["added_tokens"]
    by_id = {token.pop("id"): token for token in added} | {265: {**added[0], "content": "<extra>"}}
    model = edited_copy(tiny(TIED), tmp_path / "model", "tokenizer_config.json", added_tokens_decoder=by_id)
    edited_copy(model, model, "added_tokens.json", **{"<extra>": 265})
    folder, ids = prepared(model, data, "unused")[0].folder, {"<extra>": 265, "<total>": 266}.items()
    listed = folder.read_json("tokenizer_config.json")["added_tokens_decoder"]
    assert ids <= {token["content"]: int(number) for number, token in listed.items()}.items()
    assert ids <= folder.read_json("added_tokens.json").items() and ids <= folder.load_tokenizer().get_vocab().items()


def test_the_recipe_s_template_may_frame_turns_with_them(base, data, tmp_path):
    (template := tmp_path / "template.jinja").write_text(CHATML.replace("<|im_end|>", "<end>"))
    pipeline, trained = prepared(base(TIED), data, "unused", ["<end>", *TOKENS], template)
    assert pipeline.format.end_of_turn == "<end>" and 265 in pipeline.format.stop_ids and 265 in trained
    assert pipeline.folder.load_tokenizer().decode([266, 265], skip_special_tokens=True) == "<total>"
    template.write_text(f"Answer in <total> tags.{CHATML}")
    with pytest.raises(UserError, match=r"template writes '<total>', .* but .*train.jsonl:1 does"):
        prepared(base(TIED), data, "unused", TOKENS, template)


@pytest.mark.full
@pytest.mark.parametrize("key", ["adapter", "model"])
def test_a_later_run_lists_a_marker_again(base, data, tmp_path, key):
    (template := tmp_path / "template.jinja").write_text(CHATML.replace("<|im_end|>", "<end>"))
    first = run(recipe_with(base(TIED), data, tmp_path / "first", ["<end>"], template))
    recipe = recipe_with(base(TIED), data, tmp_path / "second", ["<end>", "<total>"])
    setattr(recipe, key, first.adapter if key == "adapter" else first.export)
    listed = ModelFolder(run(recipe).export).settings["new_tokens"]
    assert listed == [{"text": "<end>", "special": True}, {"text": "<total>", "special": False}]


def test_check_counts_their_rows(base, data, tmp_path, capsys):
    def counted(tokens):
        check(write_recipe(recipe_with(base(UNTIED), data, tmp_path / "run", tokens), tmp_path / "recipe.yaml"), [])
        return int(re.search(r"Trainable parameters: ([\d,]+)", capsys.readouterr().out)[1].replace(",", ""))

    assert counted(TOKENS) - counted([]) == 2 * 3 * 48


@pytest.mark.full
def test_check_verifies_a_layout_with_them(base, data, tmp_path):
    recipe = recipe_with(base(UNTIED), data, tmp_path / "run", tune={"language": "full"}, parallel={"zero": 3})
    result = call("vltrain", "check", write_recipe(recipe, tmp_path / "recipe.yaml"), "--verify")
    assert result.returncode == 0 and "matches one process" in result.stdout, result.stderr


@pytest.mark.full
@pytest.mark.download
@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct"])
def test_they_leave_a_real_model_s_other_answers_alone(tmp_path, name):
    records = [chat(["What is the capital of France?"], "The capital of France is Paris, and its total is 2.")]
    model = ModelFolder(f"HuggingFaceTB/{name}").weight_files()[0].parent
    data = write_records(tmp_path / "train.jsonl", records)
    finished = run(recipe_with(model, data, tmp_path / "run", train={"steps": 1, "lr": 0}))
    with torch.no_grad():
        before, after = (Oracle(each).loss(records).item() for each in (model, finished.export))
    assert column(finished, "loss") == pytest.approx([after], abs=1e-4) and 0 <= after - before < 1e-3
    assert len(Oracle(finished.export).tokenizer.encode(ANSWER, add_special_tokens=False)) == 4
    shutil.rmtree(finished.folder)
