"""Other tools' adapters that bring their own template, tokens and processor, against PEFT with those files."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support.commands import call_forked
from tests.support.models.adapters import from_peft
from tests.support.models.oracle import Oracle, ScoreOracle
from tests.support.models.tiny import edited_copy
from tests.support.runs import LORA, recipe_for, run
from tests.support.samples import chat, noise, read_rows, turn, write_records
from tests.support.server import refusal, running
from vltrain import Engine, UserError
from vltrain.checkpoint.adapters.opening import OpenedModel

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
QUESTION = chat(["Give the <total> here."])
WHOLE = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
# The model, the rows of its resized embedding (from 331), and PEFT's config.
CASES = {
    "same": ("llama", None, {"target_modules": ["q_proj"]}),
    "grown": ("llama", 400, WHOLE),
    "shrunk": ("llama", 271, {"target_modules": ["up_proj"]}),
    "factors": ("llama", 400, {"target_modules": ["embed_tokens", "lm_head"]}),
    "embedding's factors": ("llama", 400, {"target_modules": ["embed_tokens"]}),
    "images": ("qwen2_5_vl", 400, WHOLE),
    "experts": ("qwen2_moe", 400, {**WHOLE, "target_parameters": ["mlp.experts.gate_up_proj"]}),
    "scores": ("llama", 400, {"target_modules": ["q_proj"], "task_type": "SEQ_CLS"}),
}
ON_LLAMA = [case for case, (name, *_) in CASES.items() if name == "llama" and case != "scores"]


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """As TRL saves one: with the tokenizer or the processor. Gives the folder, and the oracle that runs it."""

    @cache
    def of(case):
        (name, rows, config), folder = CASES[case], tmp_path_factory.mktemp("adapter")
        oracle = Oracle(tiny(name))
        torch.manual_seed(0)
        if case == "scores":
            oracle.model = hf.AutoModelForSequenceClassification.from_pretrained(tiny(name), num_labels=1)
        oracle.tokenizer.add_special_tokens({"extra_special_tokens": ["<|user|>", "<|assistant|>", "<|end|>"]})
        oracle.tokenizer.add_tokens(["<total>"])
        oracle.processor.chat_template = TEMPLATE
        if oracle.sees:
            oracle.processor.image_processor.size = {"shortest_edge": 256, "longest_edge": 600}
        if rows:
            oracle.model.resize_token_embeddings(rows, mean_resizing=False)
        oracle.model = peft.get_peft_model(oracle.model, peft.LoraConfig(**config))
        with torch.no_grad():
            for parameter in oracle.model.parameters():
                parameter += 0.03 * torch.randn_like(parameter) * parameter.requires_grad
        oracle.model.eval().save_pretrained(folder)
        oracle.processor.save_pretrained(folder)
        return folder, oracle

    return of


@torch.no_grad()
def greedy(oracle, messages, count=6):
    """The prompt's length, and each new token with its log-probability."""
    inputs = oracle.inputs(messages, prompt=True)
    settings = {"max_new_tokens": count, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = oracle.model.generate(**inputs, **settings)
    length = inputs["input_ids"].shape[1]
    return length, output.sequences[0, length:].tolist(), torch.cat(output.logits).log_softmax(1).amax(1).tolist()


def assert_answers_alike(engine, oracle, messages, model=None):
    answer, (_, tokens, logprobs) = (
        engine.chat([messages], model, max_tokens=6, logprobs=True, temperature=0)[0],
        greedy(oracle, messages),
    )
    assert list(answer.token_ids) == tokens
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(logprobs, abs=1e-4)


def command(*arguments):
    status, output = call_forked(*arguments)
    assert status == 0, output
    return output


@pytest.mark.full_except("one rank")
@pytest.mark.parametrize(
    "layout", [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=["one rank", "tensor", "pipeline"]
)
def test_each_request_gets_its_model_s_own_files(made, tiny, layout):
    oracles = {"tiny": Oracle(tiny("llama")), **{case: made(case)[1] for case in ON_LLAMA}}
    with running(tiny("llama"), lora_modules={case: made(case)[0] for case in ON_LLAMA}, **layout) as client:
        with ThreadPoolExecutor(len(oracles)) as pool:
            replies = list(pool.map(lambda name: client.chat(QUESTION, model=name).json(), oracles))
        for reply, oracle in zip(replies, oracles.values(), strict=True):
            length, _, logprobs = greedy(oracle, QUESTION)
            assert reply["usage"]["prompt_tokens"] == length
            found = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
            assert found == pytest.approx(logprobs, abs=1e-4)
        end = oracles["grown"].tokenizer.convert_tokens_to_ids("<|end|>")
        stopped = client.chat(QUESTION, model="grown", logit_bias={end: 100}).json()
        assert (stopped["choices"][0]["finish_reason"], stopped["usage"]["completion_tokens"]) == ("stop", 1)
        assert client.chat(QUESTION, model="grown", logit_bias={399: 1}).is_success
        assert "from 0 to 270" in refusal(client.chat(QUESTION, model="shrunk", logit_bias={271: 1}))


@pytest.mark.full_except("images")
@pytest.mark.parametrize("case", [case for case in CASES if case != "scores"])
def test_it_answers_alike_as_the_model_and_once_merged(made, tmp_path, case):
    folder, oracle = made(case)
    question = chat([noise(64, 48, 1), "The <total>?"]) if oracle.sees else QUESTION
    with Engine(folder) as engine:
        assert_answers_alike(engine, oracle, question)
    command("export", folder, tmp_path / "merged")
    merged = Oracle(tmp_path / "merged")
    torch.testing.assert_close(merged.logits(question), oracle.logits(question), atol=1e-4, rtol=0)
    assert merged.tokenizer.convert_tokens_to_ids("<|end|>") in merged.model.generation_config.eos_token_id
    assert merged.model.config.tie_word_embeddings == (case in ("same", "shrunk"))


def test_generate_and_eval_take_it(made, tmp_path):
    (folder, oracle), messages = made("grown"), [*QUESTION, turn("assistant", "<total> 9")]
    records = write_records(tmp_path / "records.jsonl", [messages])
    command("generate", folder, "--input", records, "--output", tmp_path / "answers.jsonl", "--max-tokens", 6)
    expected = oracle.tokenizer.decode(greedy(oracle, QUESTION)[1], skip_special_tokens=True)
    assert read_rows(tmp_path / "answers.jsonl")[0]["answer"] == expected
    output = command("eval", folder, "--input", records, "--max-new-tokens", 2)
    results = json.loads(output[output.index("{\n") :])
    assert results["eval/loss"] == pytest.approx(oracle.loss([messages]).item(), abs=1e-4)


@pytest.mark.full
def test_a_reward_model_s_adapter_is_scored_and_merged(made, tmp_path):
    (folder, oracle), messages = made("scores"), [*QUESTION, turn("assistant", "<total> 9")]
    expected = oracle.model(**oracle.inputs(messages)).logits.item()
    command("score", folder, "--input", write_records(tmp_path / "a.jsonl", [messages]), "--output", tmp_path / "b")
    assert read_rows(tmp_path / "b")[0]["score"] == pytest.approx(expected, abs=1e-4)
    command("export", folder, tmp_path / "merged")
    assert ScoreOracle(tmp_path / "merged").scores([messages]).item() == pytest.approx(expected, abs=1e-4)


def test_its_files_come_before_the_base_s_wherever_each_keeps_them(made, tiny, tmp_path):
    """The adapter has the template in its tokenizer's config, as before transformers 4.52, and sampling settings."""
    (saved, oracle), folder = made("same"), tmp_path / "adapter"
    edited_copy(saved, folder, "tokenizer_config.json", chat_template=TEMPLATE)
    (folder / "chat_template.jinja").unlink()
    (tmp_path / "other.jinja").write_text((tiny("llama") / "chat_template.jinja").read_text().replace("\n", "!\n"))
    banned = greedy(oracle, QUESTION)[1][0]
    hf.GenerationConfig(suppress_tokens=[banned]).save_pretrained(folder)
    with Engine(tiny("llama"), lora_modules={"own": folder}, chat_template=tmp_path / "other.jinja") as engine:
        answer = engine.chat([QUESTION], "own", max_tokens=6, temperature=0)[0]
    assert list(answer.token_ids) == oracle.greedy(QUESTION, 6, suppress_tokens=[banned])


@pytest.mark.full
def test_a_copy_of_the_base_s_template_for_text_alone_is_not_taken_for_its_own(tiny, tmp_path):
    text_only = (tiny("llama") / "chat_template.jinja").read_text()
    base = edited_copy(tiny("qwen2_vl"), tmp_path / "base", "tokenizer_config.json", chat_template=text_only)
    oracle = from_peft(base, tmp_path / "adapter", target_modules=["q_proj"])
    oracle.tokenizer.chat_template = text_only
    oracle.tokenizer.save_pretrained(tmp_path / "adapter")
    with Engine(tmp_path / "adapter") as engine:
        assert_answers_alike(engine, oracle, chat([noise(30, 30, 1), "What?"]))


@pytest.mark.full
def test_it_brings_a_template_to_a_base_that_has_none_while_that_is_served(made, tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    folder, oracle = made("grown")
    with running(base, allows_updates=True) as client:
        assert client.post("/v1/load_lora_adapter", lora_name="own", lora_path=str(folder)).is_success
        assert client.logprobs(QUESTION, model="own") == pytest.approx(greedy(oracle, QUESTION)[2], abs=1e-4)
        assert "has no chat template" in refusal(client.chat(QUESTION))


@pytest.mark.full
def test_a_vocabulary_without_tokenizer_json_hides_the_base_s(tiny, tmp_path):
    """As a slow tokenizer was saved before transformers 5."""
    oracle = from_peft(tiny("qwen2"), tmp_path, target_modules=["q_proj"])
    oracle.tokenizer.add_tokens(["<total>"])
    oracle.tokenizer.backend_tokenizer.model.save(str(tmp_path))
    added = {str(index): token.__getstate__() for index, token in oracle.tokenizer.added_tokens_decoder.items()}
    config = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "merges.txt").write_text("#version: 0.2\ni n\n")  # so "the" is no longer one token
    oracle.processor = hf.Qwen2Tokenizer.from_pretrained(tmp_path, chat_template=oracle.tokenizer.chat_template)
    with Engine(tmp_path) as engine:
        assert_answers_alike(engine, oracle, QUESTION)


def test_ms_swift_s_system_prompt_and_tokens_come_from_its_arguments(tiny, tmp_path):
    oracle = from_peft(tiny("llama"), tmp_path, target_modules=["q_proj"])
    oracle.tokenizer.add_special_tokens({"extra_special_tokens": ["<sum>", "<total>"]})
    arguments = {"template": "chatml", "system": "Read.", "new_special_tokens": ["<sum>", "<total>"]}
    (tmp_path / "args.json").write_text(json.dumps(arguments))
    with Engine(tmp_path) as engine:
        answer = engine.chat([QUESTION], max_tokens=1, logprobs=True, temperature=0)[0]
    assert answer.logprobs[0].logprob == pytest.approx(
        greedy(oracle, [turn("system", "Read."), *QUESTION])[2][0], abs=1e-4
    )


def test_ms_swift_s_other_template_is_refused_until_the_folder_has_it(tiny, tmp_path):
    from_peft(tiny("llama"), tmp_path, target_modules=["q_proj"])
    arguments = {"template": "llama3", "model_meta": "ModelMeta(model_type='llama3', template='llama3', tags=[])"}
    (tmp_path / "args.json").write_text(json.dumps(arguments))
    assert OpenedModel(tmp_path).adapter
    (tmp_path / "args.json").write_text(json.dumps(arguments | {"template": "chatml"}))
    with pytest.raises(UserError, match=r"ms-swift's template 'chatml'.*chat_template.jinja"):
        assert OpenedModel(tmp_path).adapter
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert OpenedModel(tmp_path).folder.chat_templates()[0] == TEMPLATE


@pytest.mark.full
@pytest.mark.parametrize("limit", [{"max_pixels": 600}, {"model_kwargs": {"max_pixels": 600}}])
def test_ms_swift_s_limit_on_pixels_holds(tiny, tmp_path, limit):
    oracle = from_peft(tiny("qwen2_vl"), tmp_path, target_modules=["q_proj"])
    size = oracle.processor.image_processor.size
    oracle.processor.image_processor.size = {"shortest_edge": size["shortest_edge"], "longest_edge": 600}
    (tmp_path / "args.json").write_text(json.dumps({"template": "qwen2_vl", **limit}))
    with Engine(tmp_path) as engine:
        assert_answers_alike(engine, oracle, chat([noise(64, 48, 1), "What?"]))


def test_a_folder_that_holds_a_model_and_an_adapter_is_refused(tiny, tmp_path):
    from_peft(tiny("llama"), both := shutil.copytree(tiny("llama"), tmp_path / "both"), target_modules=["q_proj"])
    with pytest.raises(UserError, match=r"both a whole model and an adapter.*remove adapter_config.json"):
        OpenedModel(both)


@pytest.mark.full
def test_its_older_processor_file_comes_before_the_base_s_section(tiny, tmp_path):
    oracle = from_peft(tiny("qwen2_vl"), tmp_path, target_modules=["q_proj"])
    oracle.processor.image_processor.size = {"shortest_edge": 256, "longest_edge": 600}
    oracle.processor.image_processor.save_pretrained(tmp_path)
    with Engine(tmp_path) as engine:
        assert_answers_alike(engine, oracle, chat([noise(64, 48, 1), "What?"]))


@pytest.mark.full
def test_what_can_t_be_put_together_is_refused_with_the_cure(made, tiny, tmp_path):
    moved = edited_copy(
        made("grown")[0], tmp_path / "moved", "adapter_config.json", base_model_name_or_path="/gone/a/b"
    )
    with pytest.raises(UserError, match=r"base model can't be opened: there is no folder '/gone/a/b'.*--base-model"):
        Engine(moved)
    command("export", moved, tmp_path / "merged", "--model", tiny("llama"))
    assert json.loads((tmp_path / "merged/config.json").read_text())["vocab_size"] == 400
    file = shutil.copytree(made("grown")[0], tmp_path / "half") / "adapter_model.safetensors"
    save_file({name: value.clone() for name, value in load_file(file).items() if "lm_head" not in name}, file)
    with pytest.raises(UserError, match=r"resized vocabulary.*400 and 331 rows.*save_embedding_layers=True"):
        Engine(file.parent)


@pytest.mark.full
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_run_s_own_adapter_merges_to_its_export(tiny, tmp_path, quantize):
    records = write_records(tmp_path / "a.jsonl", [chat([noise(64, 48, 1), "What?"], "noise")] * 2)
    settings = {"tune": {**LORA, "quantize": quantize}, "media": {"max_image_tokens": 9}}
    finished = run(recipe_for(tiny("wide-vl"), records, tmp_path / "run", **settings))
    command("export", finished.adapter, tmp_path / "merged", "--model", tiny("wide-vl"))
    ours, theirs = (Oracle(folder) for folder in (tmp_path / "merged", finished.export))
    question = chat([noise(64, 48, 1), "What?"])
    torch.testing.assert_close(ours.logits(question), theirs.logits(question), atol=1e-4, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("flags", [("--dtype", "bfloat16"), ("--quantize", "int8")], ids=" ".join)
def test_a_merge_in_fewer_bits(made, tmp_path, flags):
    folder, oracle = made("grown")
    command("export", folder, tmp_path / "merged", *flags)
    dtypes = {value.dtype for value in load_file(tmp_path / "merged/model.safetensors").values()}
    assert (torch.bfloat16 if "--dtype" in flags else torch.int32) in dtypes
    with Engine(tmp_path / "merged", dtype="float32") as engine:
        answer = engine.chat([QUESTION], max_tokens=1, logprobs=True, temperature=0)[0]
    assert answer.logprobs[0].logprob == pytest.approx(greedy(oracle, QUESTION)[2][0], abs=0.05)


@pytest.mark.full
def test_a_plain_template_as_llama_factory_writes_it(tiny, tmp_path):
    oracle = from_peft(tiny("llama"), tmp_path, target_modules=["q_proj"])
    oracle.tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ 'Human: ' + m.content + eos_token + '\\nAssistant:' }}"
        "{% elif m.role == 'assistant' %}{{ m.content + eos_token + '\\n' }}{% endif %}{% endfor %}"
    )
    oracle.tokenizer.save_pretrained(tmp_path)
    with Engine(tiny("llama"), lora_modules={"own": tmp_path}) as engine:
        assert_answers_alike(engine, oracle, QUESTION, "own")
