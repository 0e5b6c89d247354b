"""The examples of the README and the manual, as they stand there, with a tiny model under the published name."""

import base64
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
import yaml

from tests.support.commands import BIN, ROOT, call, free_port
from tests.support.data import dataset_of
from tests.support.models.ours import pipeline_of
from tests.support.runs import recipe_for, run
from tests.support.samples import chat, noise, pairs_of, read_rows, write_records, write_video
from tests.support.server import answers, eventually
from tests.training.export.hub import mock_hub
from vltrain import Engine
from vltrain.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def blocks(language, pages=PAGES):
    return [text for page in pages for text in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())]


def commands(pages=PAGES):
    return [words for text in blocks("sh", pages) for line in text.splitlines() if (words := shlex.split(line, True))]


def records():
    lines = [line for text in blocks("json") for line in text.splitlines()]
    return [line for line in lines if '"role"' in line or line.startswith('{"text"')]


def vltrain(*arguments):
    with patch.object(sys, "argv", ["vltrain", *arguments]), pytest.raises(SystemExit) as ending:
        main()
    assert not ending.value.code, arguments


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """Where a user has followed the README's first screen."""
    home = tmp_path_factory.mktemp("home")
    for name in ("scans", "HuggingFaceTB"):
        (home / name).mkdir()
    (home / MODEL).symlink_to(tiny("qwen2_5_vl"))
    for name in ("scans/17.jpg", "photo.jpg"):
        noise(100, 80).save(home / name)
    write_video(home / "clip.mp4", [noise(48, 32, seed) for seed in range(4)])
    for name in ("train.jsonl", "validation.jsonl"):
        (home / name).write_text(blocks("json", PAGES[:1])[0])
    (home / "sheet.csv").write_text("Ask,Reply,Scan\nTotal?,9.40,photo.jpg\n")
    (home / "own.py").write_text(next(text for text in blocks("python") if text.startswith("def same_length")))
    pairs = write_records(home / "pairs.jsonl", pairs_of([chat(["Hi"], "Hello")]))
    with pytest.MonkeyPatch.context() as patched:
        patched.chdir(home)
        for _, *arguments in (words for words in commands(PAGES[:1]) if words[0] == "vltrain"):
            vltrain(*arguments)
        run(recipe_for(MODEL, pairs, "runs/judge", task="reward"))
        yield home


@pytest.fixture(scope="module")
def port(home, tmp_path_factory):
    """Of the README's server, which must do without DeepSpeed."""
    traps = tmp_path_factory.mktemp("traps")
    (traps / "deepspeed.py").write_text("raise SystemExit('serving imported DeepSpeed')")
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(traps), str(ROOT)])}
    (command,) = (words for words in commands(PAGES[:1]) if words[-1].endswith("server.py"))
    words = [BIN / command[0], *command[1:], "--port", str(port := free_port())]
    with subprocess.Popen(words, cwd=home, env=variables) as server:
        try:
            eventually(lambda: server.poll() is not None or answers(f"http://127.0.0.1:{port}"))
            assert server.poll() is None
            yield port
        finally:
            server.kill()


def test_the_readme_ends_in_an_answer(home, port):
    (command,) = (words for words in commands(PAGES[:1]) if "inference/client.py" in words)
    result = call("python", ROOT / command[1], *command[2:], "--url", f"http://127.0.0.1:{port}/v1", cwd=home)
    assert result.returncode == 0 and result.stdout.strip(), result.stderr
    assert (home / "runs/mine/report.html").is_file()


@pytest.mark.parametrize("words", [each for each in commands(PAGES[1:]) if each[0] == "vltrain"], ids=" ".join)
def test_a_command(home, words):
    if words[1] == "serve" or "--verify" in words:  # these have tests of their own, so only their flags are read
        with patch.object(sys.modules[f"vltrain.cli.{words[1]}"], "command_line", side_effect=SystemExit(0)):
            vltrain(*words[1:])
    else:
        with mock_hub():
            vltrain(*("runs/mine/export" if word == "MODEL" else word for word in words[1:]))


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_recipe(home, text):
    (home / "other.yaml").write_text(
        yaml.safe_dump(
            {**yaml.safe_load((home / "recipe.yaml").read_text()), "output": "runs/other", **yaml.safe_load(text)}
        )
    )
    (home / "fields.jsonl").write_text(json.dumps({**json.loads((home / "train.jsonl").read_text()), "field": "total"}))
    vltrain("check", "other.yaml", "data.validation=fields.jsonl")


@pytest.mark.parametrize("text", [*records(), *blocks("csv")])
def test_a_record(home, text):
    (path := home / "example.txt").write_text(text)
    task = "dpo" if '"chosen"' in text else "pretrain" if text.startswith('{"text"') else "sft"
    if '"label"' in text:
        path.write_text(f"{text}\n{text.replace('metal', 'glass')}")
        vltrain("check", "recipe.yaml", "task=classify", "output=runs/other", f"data={{train: {path.name}}}", "eval=")
    else:
        assert dataset_of(pipeline_of(home / MODEL), path, task).item(0).layouts


@pytest.mark.parametrize("text", blocks("python", [page for page in PAGES if page.stem != "adding-a-family"]))
def test_a_program(home, port, text):
    given = {"Engine": Engine, "prompt": chat(["Hi"]), "answers": ["a", "b"], "width": 8, "height": 8}
    given |= {
        "torch": torch,
        "safetensors": safetensors,
        "base64": base64,
        **dict.fromkeys(("features", "tensor"), torch.ones(1, 8)),
    }
    exec(text.replace("127.0.0.1:8000", f"127.0.0.1:{port}"), given)


@pytest.mark.full
def test_the_walkthrough(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / MODEL).parent.mkdir()
    (tmp_path / MODEL).symlink_to(tiny("qwen2_5_vl"))
    shown = "".join(blocks("console", [ROOT / "docs/walkthrough.md"]))

    runpy.run_path(str(ROOT / "demo/labels.py"), run_name="__main__")
    for command in re.findall(r"(?m)^\$ ((?:vltrain (?!serve)|cat ).*)", shown):
        if command.startswith("cat "):
            subprocess.run(command, shell=True, check=True)
        else:
            vltrain(*shlex.split(command)[1:])

    expected = yaml.safe_load(re.search(r"(?ms)^model: .*?\n\n", shown)[0])
    written = yaml.safe_load((tmp_path / "recipe.yaml").read_text())
    for recipe in (expected, written):  # the labels have other fields than the receipts
        del recipe["data"]["question"], recipe["data"]["columns"]["answer"]
    assert written == expected
    first, second = (
        {row["line"] for row in read_rows(tmp_path / "runs" / name / "generations/step-0.jsonl")}
        for name in ("mine", "more")
    )
    assert len(first) == 8 and first < second and min(second - first) > 81
    with Engine("runs/more") as engine:
        assert engine.chat([chat([tmp_path / "scans/label-0.png"])], max_tokens=2)[0].finish_reason


def test_the_table_of_keys_is_current():
    keys = runpy.run_path(str(ROOT / "docs/keys.py"))
    assert keys["current_page"]() == keys["PAGE"].read_text(), "run make docs"


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.is_file(), (page, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ], (page, anchor)
