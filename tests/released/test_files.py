"""What release 0.1.0 wrote still opens, resumes and serves. `write.py` says what the archive holds."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.released.write import ARCHIVE, PLACE, empty_place
from tests.support.runs import column, refusal, run, snapshot
from tests.support.samples import chat, noise, read_rows
from tests.support.server import Client, running, serving
from vltrain import Engine, Recipe, Run, UserError
from vltrain.cli.export import export
from vltrain.cli.generate import generate

ASK = chat([noise(64, 48), "What is it?"])


@pytest.fixture(autouse=True)
def expected(monkeypatch):
    """The release's own results. Its files are unpacked where it wrote them, and that is the working directory."""
    with empty_place():
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(PLACE, filter="data")
        monkeypatch.chdir(PLACE)
        yield json.loads(Path("expected.json").read_text())


def assert_same_course(resumed, unbroken):
    for key in ("loss", "grad_norm", "eval/loss"):
        ours, theirs = ({row["step"]: row[key] for row in rows if key in row} for rows in (resumed.metrics, unbroken))
        assert theirs and ours == pytest.approx(theirs, rel=1e-4), key


def assert_same_weights(ours, theirs):
    [first], [second] = (list(Path(folder).glob("*.safetensors")) for folder in (ours, theirs))
    torch.testing.assert_close(load_file(first), load_file(second), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "saved", "ranks"),
    [
        ("lora", 4, 1),
        ("dpo", 2, 1),  # two ranks wrote it, under ZeRO-3
        pytest.param("lora", 4, 2, marks=[pytest.mark.full, pytest.mark.gpus(2)]),
    ],
)
def test_an_unfinished_run_resumes_to_the_unbroken_run_s_losses(expected, name, saved, ranks):
    earlier = [row for row in Run(Path(name)).metrics if row["step"] <= saved]
    resumed = run(Recipe.from_file(f"{name}.yaml"), ranks)
    assert resumed.metrics[: len(earlier)] == earlier, "with their timings, so they were not run again"
    assert_same_course(resumed, expected[name])
    if name == "lora":
        assert_same_weights("lora/adapter", "finished/adapter")


@pytest.mark.full_except("lora")
@pytest.mark.parametrize("name", ["lora", "dpo"])
def test_it_resumes_on_a_base_model_that_has_moved(expected, name):
    Path("model").rename("moved")
    assert_same_course(run(Recipe.from_file(f"{name}.yaml", ["model=moved"])), expected[name])


def test_a_change_to_its_recipe_or_data_is_still_refused():
    assert "train.lr" in refusal(Recipe.from_file("lora.yaml", ["train.lr=0.5"]))
    noise(24, 16, seed=9).save("chats-0.png")
    assert "chats" in refusal(Recipe.from_file("lora.yaml"))


@pytest.mark.parametrize(("name", "folder"), [("lora", "finished"), ("classify", "classify")])
def test_a_finished_run_is_recognised(name, folder):
    before = snapshot(Path(folder))
    run(Recipe.from_file(f"{name}.yaml", [f"output={folder}"]))
    assert snapshot(Path(folder)) == before


def test_a_finished_run_goes_on_for_more_steps():
    before = load_file("finished/export/model.safetensors")
    longer = run(Recipe.from_file("lora.yaml", ["output=finished", "train.steps=8", "log.report=true"]))
    assert len(column(longer, "loss")) == 8 and Path("finished/report.html").exists()
    after = load_file("finished/export/model.safetensors")
    assert after.keys() == before.keys() and any(not torch.equal(before[name], after[name]) for name in before)


def test_more_steps_keep_what_a_user_put_in_its_export_and_adapter():
    own = ["adapter/model.safetensors", "export/adapter_model.safetensors", "adapter/generation_config.json"]
    for name in (*own, "export/chat_template.jinja"):
        Path("finished", name).write_text("mine")
    run(Recipe.from_file("lora.yaml", ["output=finished", "train.steps=7"]))
    edited = ["adapter/generation_config.edited-1.json", "export/chat_template.edited-1.jinja"]
    assert sorted(Path("finished").glob("*/*.edited-*")) == [Path("finished", name) for name in edited]
    assert all(Path("finished", name).read_text() == "mine" for name in (*own[:2], *edited))


@pytest.mark.parametrize("checkpoint", ["finished/checkpoints/step-6", "classify/checkpoints/step-2"])
def test_a_checkpoint_exports_as_it_did(checkpoint):
    export(Path(checkpoint), Path("new-export"), adapter=Path("new-adapter"))
    for kind in ("export", "adapter"):
        assert_same_weights(f"new-{kind}", Path(checkpoint).parents[1] / kind)


def test_its_export_and_its_adapter_answer_as_they_did(expected):
    with running("finished/export") as client:
        assert client.logprobs(ASK) == pytest.approx(expected["logprobs"], abs=1e-4)
    with running("model", lora_modules={"x": "finished/adapter"}) as client:
        assert client.logprobs(ASK, model="x") == pytest.approx(expected["logprobs"], abs=1e-4) != client.logprobs(ASK)


def test_its_adapter_knows_its_base_from_any_working_directory(tmp_path, monkeypatch):
    """It names that only as the recipe did, by a relative path."""
    other = shutil.copytree("model", tmp_path / "model") / "model.safetensors"
    save_file({name: value * 1.5 for name, value in load_file(other).items()}, other)
    monkeypatch.chdir(tmp_path)
    options = {"lora_modules": {"x": PLACE / "finished/adapter"}, "max_model_len": 128}
    with pytest.raises(UserError, match=r"'x'.*another base model"):
        Engine("model", **options)
    Engine(PLACE / "model", **options).close()


@pytest.mark.full
def test_its_server_script_serves(expected):
    with serving("finished/export/server.py") as url:
        assert Client(url).logprobs(ASK) == pytest.approx(expected["logprobs"], abs=1e-4)


def test_an_unfinished_answers_file_is_continued():
    first, *others = read_rows(path := Path("answers.jsonl"))
    path.write_text(json.dumps(first := {**first, "answer": "kept"}) + '\n{"file": "cut o')
    generate("finished/export", records=Path("held-out.jsonl"), output=path, max_tokens=5)
    assert [row["answer"] for row in read_rows(path)] == [row["answer"] for row in (first, *others)]
