"""An export is asked as its run asked: by every command, the engine and the server, and by a recipe made for it."""

import json
import shutil

import pytest
import yaml
from transformers import AutoProcessor

from tests.support.data import said
from tests.support.runs import column, recipe_for, run
from tests.support.samples import chat, conversations, noise, read_rows, turn, write_records
from tests.support.server import on_the_wire, running
from vltrain import Engine, Recipe
from vltrain.cli.evaluate import evaluate
from vltrain.cli.generate import generate
from vltrain.cli.init import init
from vltrain.cli.score import score

QUESTION, SYSTEM, COLUMNS = "Which bin takes <image>?", "You sort waste.", {"image": "scan", "answer": "bin"}
VIDEO = {"fps": 0.5, "max_frames": 4}
SHORT = {"max_tokens": 4, "temperature": 0}
IMAGE = noise(300, 300)


def trained(tiny, folder, **data):
    table = write_records(folder / "private.jsonl", [{"scan": IMAGE, "bin": "glass"}])
    sections = {
        "data": {"validation": table, "question": QUESTION, "columns": COLUMNS, **data},
        "media": {"max_image_tokens": 32, "video": VIDEO},
        "eval": {"max_new_tokens": 4},
        "train": {"steps": 1},
    }
    return run(recipe_for(tiny("qwen2_5_vl"), table, folder / "run", **sections)), table


@pytest.fixture(scope="module")
def asking(tiny, tmp_path_factory):
    return trained(tiny, tmp_path_factory.mktemp("asking"))


@pytest.fixture(scope="module")
def instructed(tiny, tmp_path_factory):
    return trained(tiny, tmp_path_factory.mktemp("instructed"), system=SYSTEM)


def loss_by_eval(capsys, model, data, **flags):
    capsys.readouterr()
    evaluate(str(model), str(data), max_new_tokens=1, **flags)
    return json.loads(capsys.readouterr().out)["eval/loss"]


def generated(model, data, **flags):
    (output := data.with_suffix(".out")).unlink(missing_ok=True)
    generate(str(model), records=data, output=output, max_tokens=4, **flags)
    return read_rows(output)


def prompts(model, data, **flags):
    return [[each["content"] for each in row["prompt"]] for row in generated(model, data, **flags)]


def refused(capsys, command, *arguments, **flags):
    with pytest.raises(SystemExit):
        command(*arguments, **flags)
    return capsys.readouterr().err


def test_eval_asks_the_run_s_question(asking, capsys):
    finished, table = asking
    expected = pytest.approx(column(finished, "eval/loss")[-1], rel=1e-4)
    assert loss_by_eval(capsys, finished.export, table, columns=["image=scan", "answer=bin"]) == expected
    assert loss_by_eval(capsys, finished.export, table) == expected
    assert loss_by_eval(capsys, finished.export, table, question="Other?") != expected
    kept = (finished.export / "vltrain.json").read_text()
    assert "private" not in kept and "glass" not in kept and "/" not in kept


def test_generate_reads_any_file_as_the_run_would(instructed, tmp_path, capsys):
    finished, table = instructed
    (row,) = read_rows(finished.folder / "generations/step-1.jsonl")
    assert [each["content"] for each in row["prompt"]] == [SYSTEM, QUESTION]
    assert generated(finished.export, table)[0]["answer"] == row["answer"]
    own_system = [turn("system", "Mine."), *chat(["Hi?"])]
    other = write_records(tmp_path / "other.jsonl", [said("Hi?"), own_system, chat([IMAGE]), {"scan": IMAGE}])
    assert prompts(finished.export, other) == [[SYSTEM, "Hi?"], ["Mine.", "Hi?"], *[[SYSTEM, QUESTION]] * 2]
    flags = {"system": "", "question": "Eh?"}
    assert prompts(finished.export, other, **flags)[::3] == [["Hi?"], ["<image>Eh?"]]
    capsys.readouterr()
    generate(str(finished.export), image=[table.with_name("private-0.png")], max_tokens=4)
    assert capsys.readouterr().out == row["answer"] + "\n"


def test_a_request_gets_what_it_lacks(tiny, instructed):
    finished, _ = instructed
    bare, whole = chat([IMAGE]), [turn("system", SYSTEM), *chat(["Which bin takes ", IMAGE, "?"])]
    (row,) = read_rows(finished.folder / "generations/step-1.jsonl")
    with Engine(finished.export) as engine:
        short, spelt_out, own = engine.chat([bare, whole, [turn("system", "x"), *chat([IMAGE, "y"])]], **SHORT)
    assert short == spelt_out == row["answer"] and short.prompt_tokens == spelt_out.prompt_tokens
    assert own.prompt_tokens == short.prompt_tokens - len(SYSTEM + "Which bin takes ?") + 2 + 1  # "in" is one token
    with Engine(tiny("qwen2_5_vl"), lora_modules={"bins": finished.adapter}) as engine:
        assert engine.chat([bare], model="bins", **SHORT)[0].prompt_tokens == short.prompt_tokens
    with running(finished.export) as client:
        assert client.post("/tokenize", messages=on_the_wire(bare)).json()["count"] == short.prompt_tokens


def test_score_and_each_source_s_own_settings(tiny, tmp_path, capsys):
    files = [
        write_records(tmp_path / f"{name}.jsonl", [{"image": noise(30, 30, seed), "kind": name}])
        for seed, name in enumerate("abc")
    ]
    listed = [{"path": path, "question": f"Is it {path.stem}?"} for path in files[:2]]
    data = {"train": listed, "validation": listed[1], "columns": {"label": "kind"}}
    finished = run(recipe_for(tiny("idefics3"), None, tmp_path / "run", task="classify", data=data))
    score(str(finished.export), files[1], tmp_path / "scores.jsonl")
    (ours,), (theirs,) = read_rows(tmp_path / "scores.jsonl"), read_rows(finished.folder / "generations/step-2.jsonl")
    assert ours["logits"] == pytest.approx(theirs["logits"], abs=1e-5) and ours["prompt"] == theirs["prompt"]
    assert "'Is it a?', 'Is it b?'" in refused(capsys, score, str(finished.export), files[2], tmp_path / "new.jsonl")
    assert (tmp_path / "scores.jsonl").stat().st_mode & 0o077 == 0
    assert "emove" not in refused(capsys, score, str(finished.export), files[0], files[0])


def test_generate_never_writes_to_its_input(tiny, tmp_path, capsys):
    (data := tmp_path / "x.jsonl").write_text(
        line := '{"file": "a", "question": "Hi?"}'
    )  # like a line that was cut off
    assert "is the --input" in refused(capsys, generate, str(tiny("llama")), records=data, output=data, max_tokens=1)
    assert data.read_text() == line


def test_an_export_of_the_first_release(asking, tmp_path, capsys):
    finished, table = asking
    old = shutil.copytree(finished.export, tmp_path / "old")
    (old / "vltrain.json").write_text('{"format": 1}')
    (old / "README.md").write_text(f"## Recipe\n\n```yaml\n{(finished.folder / 'recipe.yaml').read_text()}```\n")
    expected = pytest.approx(column(finished, "eval/loss")[-1], rel=1e-4)
    assert loss_by_eval(capsys, old, table) == expected
    (old / "README.md").unlink()
    assert "--question" in refused(capsys, evaluate, str(old), str(table), columns=["image=scan", "answer=bin"])
    shutil.copy(finished.folder / "recipe.yaml", tmp_path)
    assert loss_by_eval(capsys, old.rename(tmp_path / "export"), table) == expected


def test_init_keeps_an_export_s_media_settings(asking, tmp_path):
    finished, table = asking
    init(str(finished.export), str(table), tmp_path / "recipe.yaml", columns=["image=scan", "answer=bin"])
    recipe = Recipe.from_file(tmp_path / "recipe.yaml")
    assert (recipe.media.max_image_tokens, recipe.media.video.model_dump()) == (32, VIDEO)


def test_init_keeps_how_an_export_s_records_were_read(instructed, tmp_path):
    finished, table = instructed
    init(str(finished.export), str(table), tmp_path / "recipe.yaml")
    data = Recipe.from_file(tmp_path / "recipe.yaml").data
    assert (data.question, data.system, data.columns) == (QUESTION, SYSTEM, COLUMNS)


@pytest.mark.full
@pytest.mark.parametrize(
    ("task", "record", "more"),
    [
        ("reward", {"prompt": "a", "chosen": "b", "rejected": "c"}, {}),
        ("classify", {"question": "a", "label": 3}, {"classify": {"problem": "regression"}}),
    ],
)
def test_init_keeps_an_export_s_head(tiny, tmp_path, task, record, more):
    data = write_records(tmp_path / "x.jsonl", [record])
    export = run(recipe_for(tiny("llama"), data, tmp_path / "run", task=task, train={"steps": 1}, **more)).export
    init(str(export), str(data), tmp_path / "recipe.yaml")
    written = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    assert (written["task"], written.get("classify")) == (task, more.get("classify"))


def test_training_further_keeps_the_media_settings_and_no_stale_question(asking, tmp_path):
    filmed = conversations(with_images=True, with_video=True)[-1]
    data = write_records(tmp_path / "video.jsonl", [filmed, chat([IMAGE], "glass")])
    further = run(recipe_for(asking[0].export, data, tmp_path / "run", train={"steps": 1}))
    sampling = AutoProcessor.from_pretrained(further.export).video_processor
    assert {key: getattr(sampling, key) for key in VIDEO} == VIDEO
    assert prompts(further.export, data)[1] == ["<image>"]
    init(str(further.export), str(data), tmp_path / "recipe.yaml")
    recipe = Recipe.from_file(tmp_path / "recipe.yaml")
    assert (recipe.media.max_image_tokens, recipe.data.question) == (32, None)
