"""The example in a model card, run from the card's text."""

import json
import re
import shutil
from unittest.mock import patch

import pytest
import transformers as hf
from huggingface_hub import ModelCard

from tests.support.models.tiny import VISION_MODELS
from tests.support.runs import recipe_for, run
from tests.support.samples import noise, write_records
from vltrain import Engine
from vltrain.cli.export import export

SYSTEM, QUESTION = 'Say "{x}" \\n ```\n## Recipe', "Is <image> a café?\n'''"
CASES = {
    "vision": ("qwen2_5_vl", "sft", "image-text-to-text"),
    "tiles": ("idefics3", "sft", "image-text-to-text"),
    "text": ("llama", "sft", "text-generation"),
    "new tokens": ("qwen2", "sft", "text-generation"),
    "reward": ("qwen2", "reward", "text-classification"),
    "classes": ("qwen2_5_vl", "classify", "image-classification"),
}


def printed_by(folder, base):
    program = re.search(r"(?ms)^(`{3,})python\n(.*?)^\1$", (folder / "README.md").read_text())[2]
    printed = []
    for placeholder, path in {".": folder, "BASE": base}.items():
        program = program.replace(f'= "{placeholder}"', f"= {json.dumps(str(path))}")
    short = program.replace("max_new_tokens=128", "max_new_tokens=8").replace(
        "temperature=0", "temperature=0, max_tokens=8"
    )
    exec(short, {"print": printed.append})
    return printed[0]


@pytest.mark.full_except("vision", "reward")
@pytest.mark.parametrize("case", CASES)
def test_it_answers_as_the_server_does(tiny, tmp_path, monkeypatch, case):
    (name, task, tag), sections = CASES[case], {}
    monkeypatch.chdir(tmp_path)
    noise(60, 50).save("image.jpg")
    sees = name in VISION_MODELS
    asked = {"image": "image.jpg"} if sees else {"prompt": "Hi"}
    answer = {"reward": {"chosen": "a", "rejected": "b"}, "classify": {}}.get(task, {"answer": "<new> yes"})
    labels = [{"label": label} if task == "classify" else {} for label in "ab"]
    data = write_records(tmp_path / "x.jsonl", [asked | answer | label for label in labels])
    sections["data"] = {"system": SYSTEM, **({"question": QUESTION} if sees else {})}
    recipe = recipe_for(tiny(name), data, tmp_path / "run", task=task, train={"steps": 1, "adam_eps": 1e-8}, **sections)
    finished = run(
        recipe.model_copy(update={"new_tokens": [f"<new{n or ''}>" for n in range(99)]} if case == "new tokens" else {})
    )

    messages = [{"role": "user", "content": [{"type": "image", "image": "image.jpg"}] if sees else "Your question"}]
    messages += [{"role": "assistant", "content": "An answer to score"}] * (task == "reward")
    with Engine(finished.export) as engine:  # it adds the system prompt and the question by itself
        expected = engine.chat([messages], max_tokens=8, temperature=0) if task == "sft" else engine.score([messages])
    folders = [finished.export, finished.adapter]
    if case == "text":
        export(finished.adapter, tmp_path / "merged")
        folders.append(tmp_path / "merged")
    for folder in folders:
        assert ModelCard.load(folder / "README.md").data.pipeline_tag == tag
        given = printed_by(folder, tiny(name))
        assert given == (expected[0] if task == "sft" else pytest.approx(list(expected[0]), abs=1e-4)) and given


@pytest.mark.full
def test_plain_text_is_continued_and_a_hub_base_keeps_its_revision(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "models--some--model/snapshots" / ("a" * 40))
    data = write_records(tmp_path / "x.jsonl", [{"text": "Once more."}])
    finished = run(recipe_for(base, data, tmp_path / "run", task="pretrain", train={"steps": 1}))
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    with patch.object(hf.AutoModelForCausalLM, "from_pretrained", return_value=model) as opening:
        answer = printed_by(finished.adapter, base)
    assert opening.call_args.args == ("some/model",) and opening.call_args.kwargs["revision"] == "a" * 40
    assert answer == printed_by(finished.export, base) and "messages" not in (finished.export / "README.md").read_text()


@pytest.mark.full
def test_a_family_that_transformers_lacks_is_asked_in_vltrain(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise(60, 50).save("image.jpg")
    base, data = (
        reference / "minicpmv26/checkpoint",
        write_records(tmp_path / "x.jsonl", [{"image": "image.jpg", "answer": "a"}]),
    )
    finished = run(recipe_for(base, data, tmp_path / "run", data={"question": "What?"}, train={"steps": 1}))
    answer = printed_by(finished.export, base)
    assert answer.token_ids and answer.token_ids == printed_by(finished.adapter, base).token_ids
