"""What an export and an adapter hold, and what writing them leaves alone."""

import errno
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers as hf
from huggingface_hub import ModelCard

import vltrain.training.export.exporter
from tests.support.commands import ROOT, call
from tests.support.models.oracle import Oracle
from tests.support.models.ours import pipeline_of, prompt
from tests.support.models.tiny import MODELS, TILE_TOKENS, VISION_MODELS, edited_copy
from tests.support.ranks import run_ranks
from tests.support.runs import CrashError, recipe_for, run, snapshot
from tests.support.samples import chat, noise, write_records
from vltrain import Engine, UserError
from vltrain.cli.export import export

TRAP = "raise SystemExit('a file beside the model was run')"
STRAYS = {"hf_token.txt": "hf_secret", "args.json": '{"key": "hf_secret"}', "typer.py": TRAP, "train.py": "hf_secret"}
OWN_CODE = {"modeling_a.py": "import os\nfrom .parts import b\n", "parts.py": "from . import more\n", "more.py": ""}


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """A base model among other files, and private data."""
    home = tmp_path_factory.mktemp("private-home")
    base = edited_copy(tiny("llama"), home / "base", _name_or_path=str(home), auto_map={"AutoX": "modeling_a.X"})
    edited_copy(base, base, "tokenizer_config.json", name_or_path=str(home), special_tokens_map_file=str(home / "x"))
    for name, text in {**STRAYS, **OWN_CODE, "LICENSE": "Free."}.items():
        (base / name).write_text(text)
    records = [{"messages": chat([f"Who is patient {n}?"], "Mrs Hidden"), "ward": "Ward Nine"} for n in range(6)]
    write_records(home / "patients.jsonl", records)
    (home / "own.py").write_text("def polite(answer, reference):\n    return 1.0\n")
    return home


def recipe(home, output, steps=1, **sections):
    return recipe_for(home / "base", home / "patients.jsonl", output, train={"steps": steps}, **sections)


@pytest.fixture(scope="module")
def finished(home):
    evaluation = {"max_records": 4, "max_new_tokens": 2, "split_by": "ward", "metrics": [f"{home}/own.py:polite"]}
    return run(recipe(home, home / "run", data={"validation": home / "patients.jsonl"}, eval=evaluation))


def names(folder):
    return {path.name for path in folder.iterdir()}


def refusal_of(*paths, **options):
    with redirect_stderr(said := StringIO()), pytest.raises(SystemExit, match="2"):
        export(*paths, **options)
    return said.getvalue()


def test_only_the_model_s_own_files_are_copied(finished, home, tmp_path):
    export(home / "base", tmp_path, quantize="int8")
    for folder in (finished.export, tmp_path, finished.adapter):
        assert not names(folder) & STRAYS.keys()
        assert {"LICENSE", "tokenizer.json"} <= names(folder)
    assert OWN_CODE.keys() <= names(finished.export)


def test_nothing_holds_a_record_or_a_local_path(finished, home):
    for path in (*finished.export.iterdir(), *finished.adapter.iterdir()):
        for private in (home.name, "patient", "Mrs Hidden", "Ward Nine", "own.py"):
            assert private.encode() not in path.read_bytes(), path


def test_the_cards_say_what_was_measured(finished):
    for folder, library in ((finished.export, "transformers"), (finished.adapter, "peft")):
        card = ModelCard.load(folder / "README.md")
        assert card.data.library_name == library and "On 4 of 6 validation records" in card.text
        assert "polite: 1.0" in card.text and "4 of the answers were cut" in card.text


@pytest.mark.full
def test_the_card_tells_of_a_run_s_lineage_without_its_paths(finished, home, tmp_path):
    plain = recipe(home, tmp_path / "on", export={"base_model": home / "base"})
    went_on = run(plain.model_copy(update={"adapter": str(finished.adapter)}))
    train = {"steps": 2, "resume_from": finished.folder / "checkpoints/step-1"}
    branch = run(recipe_for(home / "base", home / "patients.jsonl", tmp_path / "branch", train=train))
    for each, words in ((went_on, "from an earlier LoRA adapter"), (branch, "branched")):
        for card in ((folder / "README.md").read_text() for folder in (each.export, each.adapter)):
            assert words in card and home.name not in card


def test_a_base_from_the_hub_is_named_with_its_revision(tiny, home, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "models--some--model/snapshots" / ("a" * 40))
    finished = run(recipe_for(base, home / "patients.jsonl", tmp_path / "run", train={"steps": 1}))
    config = json.loads((finished.adapter / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/model", "a" * 40)
    assert ModelCard.load(finished.export / "README.md").data.base_model == "some/model"


@pytest.mark.full_except("exported")
@pytest.mark.parametrize("script", ["exported", "inference", "released"])
def test_a_server_imports_nothing_from_its_folder(finished, tmp_path, script):
    folder = shutil.copytree(finished.export, tmp_path / "export")
    if script == "inference":
        shutil.copy(ROOT / "inference/server.py", folder)
    if script == "released":
        (folder / "server.py").write_text("from vltrain import run_server\nrun_server()\n")
    for module in ("typer", *(() if script == "released" else ("pathlib", "vltrain"))):
        (folder / f"{module}.py").write_text(TRAP)
    done = call(sys.executable, "server.py", "--help", cwd=folder)
    assert done.returncode == 0 and "--port" in done.stdout, done.stderr


@pytest.mark.full
def test_nor_do_its_ranks(finished, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(TRAP)
    (tmp_path / "llguidance.py").write_text(TRAP)
    monkeypatch.chdir(tmp_path)
    with Engine(finished.export, tensor_parallel_size=2) as engine:
        assert engine.chat([chat(["Hi"])], max_tokens=2)


@pytest.mark.parametrize(
    "name", [name if name == "qwen2_5_vl" else pytest.param(name, marks=pytest.mark.full) for name in MODELS]
)
def test_the_adapter_s_processor_gives_training_s_tokens(tiny, tmp_path, name):
    sees = name in VISION_MODELS
    question = chat([noise(200, 150), "What is 12, café?"] if sees else ["What is 12, café?"])
    data = write_records(tmp_path / "x.jsonl", [question + chat([""], "noise")[1:]])
    media = {"max_image_tokens": TILE_TOKENS} if sees else {}
    finished, oracle = run(recipe_for(tiny(name), data, tmp_path / "run", media=media)), Oracle(tiny(name))
    assert "tokenizer_config.json" in names(finished.adapter) and "config.json" not in names(finished.adapter)
    oracle.processor = (hf.AutoProcessor if sees else hf.AutoTokenizer).from_pretrained(finished.adapter)
    as_trained = prompt(pipeline_of(tiny(name), **media), question)
    assert oracle.inputs(question, prompt=True).input_ids[0].tolist() == as_trained.tokens.tolist()


def test_a_user_s_files_outlive_more_steps_and_a_crash(home, tmp_path):
    with patch("vltrain.checkpoint.export.SHARD_BYTES", 50_000):
        first = run(recipe(home, tmp_path))
    own = [folder / name for folder in (first.export, first.adapter) for name in ("NOTES.md", "plots/a.json", ".keep")]
    for path in (*own, first.adapter / "README.md"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    edited_copy(first.export, first.export, "generation_config.json", temperature=0.25)
    with (first.export / "README.md").open("a") as card:
        card.write("Ask Ann about it.")
    shutil.copy(home / "base/hf_token.txt", first.export)  # as the first release did
    real = Path.replace

    def crash(source, target):
        if target == first.export / "server.py":
            raise CrashError
        return real(source, target)

    with patch.object(Path, "replace", crash), suppress(CrashError):
        run(recipe(home, tmp_path, 2))
    assert [path.exists() and path.read_text() for path in own] == ["mine"] * len(own)
    assert "config.json" not in names(first.export), "half of one must not open"

    run(recipe(home, tmp_path, 2))
    assert all(path.read_text() == "mine" for path in (*own, first.adapter / "README.md"))
    assert "Step 2 of 2" in (first.export / "README.md").read_text()
    assert "Step 2 of 2" in (first.adapter / "MODEL_CARD.md").read_text()
    assert "Ask Ann" in (first.export / "README.edited-1.md").read_text()
    assert "0.25" in (first.export / "generation_config.edited-1.json").read_text()
    assert {name for name in names(first.export) if re.search("safetensors|edited|token.txt|partial", name)} == {
        *("model.safetensors", "README.edited-1.md", "generation_config.edited-1.json")
    }
    Oracle(first.export)


def test_the_card_says_that_a_step_is_the_best(home, tmp_path):
    sections = {"data": {"validation": home / "patients.jsonl"}, "eval": {"metrics": [], "best": "loss"}}
    assert "the run's best by `loss`" in (run(recipe(home, tmp_path, **sections)).export / "README.md").read_text()


def test_an_input_is_never_to_be_removed(finished, home):
    before, checkpoint = snapshot(home), finished.folder / "checkpoints/step-1"
    for source, target in [
        *((finished.folder, each) for each in (finished.folder, home, home / "base", checkpoint, checkpoint / "out")),
        (checkpoint, finished.folder),
        (checkpoint, checkpoint.with_name("step-7")),
    ]:
        assert not re.search("remove|delete", refusal_of(source, target), re.IGNORECASE)
    assert "holds what is to be exported" in refusal_of(finished.export, finished.export, quantize="int8")
    assert snapshot(home) == before


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_exports_to_one_folder_the_first_succeeds(finished, tmp_path, exists):
    target, real, said = tmp_path / "out", vltrain.training.export.exporter.write_export, []
    if exists:
        target.mkdir()

    def write_and_meet_another(*given):
        real(*given)
        with patch.object(vltrain.training.export.exporter, "write_export", real), redirect_stderr(text := StringIO()):
            with suppress(SystemExit):
                export(finished.folder, target, dtype="float16")
            said.append(text.getvalue())

    with patch.object(vltrain.training.export.exporter, "write_export", write_and_meet_another), suppress(SystemExit):
        export(finished.folder, target)
    assert "another export is being written" in said[0]
    assert names(tmp_path) == {"out"} and names(target) == names(finished.export)
    assert (target / "model.safetensors").read_bytes() == (finished.export / "model.safetensors").read_bytes()


def test_what_a_killed_export_left_is_no_obstacle(finished, tmp_path):
    (left := tmp_path / f".{tmp_path.name}.partial/new").mkdir(parents=True)
    (left / "model.safetensors").write_text("half")
    export(finished.folder, tmp_path, check=False)
    assert names(tmp_path) == names(finished.export)


def faults_for_an_ordinary_user(model, barred):
    from vltrain.checkpoint.folder import ModelFolder
    from vltrain.checkpoint.loading import Weights
    from vltrain.inputs.pipeline import Pipeline

    def open_model():
        Pipeline(folder := ModelFolder(model))
        Weights(folder)

    open_model()  # the libraries may be where only root can read them
    faults, user = [], os.geteuid()
    for path in barred:
        mode = path.stat().st_mode
        path.chmod(0)
        os.seteuid(user or 65534)  # root may read anything
        try:
            open_model()
        except Exception as error:
            faults.append((type(error), str(error)))
        os.seteuid(user)
        path.chmod(mode)
    return faults


def test_an_unreadable_model_is_named(tiny):
    with tempfile.TemporaryDirectory() as public:
        model = shutil.copytree(tiny("llama"), Path(public, "model"))
        for path in (model.parent, model, *model.iterdir()):
            path.chmod(0o755)
        barred = [model.parent, model, *model.iterdir()]
        (faults,) = run_ranks(1, faults_for_an_ordinary_user, model, barred)
    assert len(faults) == len(barred)
    for path, (kind, message) in zip(barred, faults, strict=True):
        assert kind is UserError and str(path) in message and "Check its permissions" in message


@pytest.mark.parametrize(("code", "cure"), [(errno.EACCES, "Check its permissions"), (errno.ENOSPC, "Free some space")])
def test_only_a_full_disk_needs_space(finished, tmp_path, code, cure):
    with patch("vltrain.checkpoint.export.write_tensors", side_effect=OSError(code, os.strerror(code))):
        assert cure in refusal_of(finished.folder, tmp_path / "out")
    assert not names(tmp_path)
