"""`vltrain export`."""

import ctypes
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.support.commands import call
from tests.support.memory import watch_peak
from tests.support.models.tiny import TEXT, edited_copy
from tests.support.ranks import run_ranks
from tests.support.runs import LORA, recipe_for, run
from tests.support.samples import chat, conversations, write_records
from vltrain.cli.export import export


@pytest.fixture
def recipe(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen3_vl_moe"), tmp_path / "model")
    data = write_records(tmp_path / "train.jsonl", conversations(with_images=True))
    settings = {"tune": {**LORA, "connector": "full"}, "media": {"max_image_tokens": 9}}
    return lambda output, steps, **layout: recipe_for(
        model, data, tmp_path / output, train={"steps": steps, "save_every": 1}, parallel=layout, **settings
    )


@pytest.mark.full
def test_an_earlier_checkpoint_of_any_layout_gives_that_step_s_export(recipe, tmp_path):
    expected = run(recipe("short", 1))
    run(recipe("long", 2, expert=2, zero=3), ranks=2)
    (tmp_path / "train.jsonl").unlink()
    result = call(
        "vltrain", "export", tmp_path / "long/checkpoints/step-1", tmp_path / "out", "--adapter", tmp_path / "a"
    )
    assert result.returncode == 0, result.stderr
    for ours, theirs in ((tmp_path / "out", expected.export), (tmp_path / "a", expected.adapter)):
        assert {path.name for path in ours.iterdir()} == {path.name for path in theirs.iterdir()}
        for path in ours.iterdir():
            if path.suffix == ".safetensors":
                torch.testing.assert_close(load_file(path), load_file(theirs / path.name), atol=1e-6, rtol=0)
            elif path.name == "README.md":  # the card tells of its own run
                assert "Step 1 of 2" in path.read_text()
            else:
                assert path.read_text() == (theirs / path.name).read_text()


def test_faults_are_named_and_leave_nothing_behind(recipe, tmp_path, capsys):
    folder, out = run(recipe("run", 1)).folder, tmp_path / "exports/out"

    def refused(message, *paths, **options):
        with pytest.raises(SystemExit, match="2"):
            export(*paths, **options)
        assert message in capsys.readouterr().err and not any(tmp_path.glob("exports/*"))

    refused("already exists", folder, folder / "export")
    refused("holds no checkpoint", tmp_path / "nowhere", out)
    refused("Did you mean 'bfloat16'", folder, out, dtype="bfloat")
    refused("a folder of its own", folder, out, adapter=out.parent)
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    refused("there is no folder", folder, out)
    refused("config.json changed", folder, out, model=str(edited_copy(moved, tmp_path / "edited", note=1)))
    (moved / "notes.txt").write_text("It changes nothing.")
    (tmp_path / "half").mkdir()
    export(folder, tmp_path / "half", model=str(moved), dtype="float16")
    assert {tensor.dtype for tensor in load_file(tmp_path / "half/model.safetensors").values()} == {torch.float16}
    (shard := folder / "checkpoints/step-1/state-00000.safetensors").write_bytes(shard.read_bytes()[:-4] + b"oops")
    refused("doesn't match its checksum", shard.parent, out, model=str(moved))


def peak_growth_while_exporting(folder, target):
    export(folder, target / "first")  # so that the code's own pages are in
    ctypes.CDLL(None).malloc_trim(0)
    growth = watch_peak()
    export(folder, target / "second")
    return growth()


@pytest.mark.full
def test_an_export_holds_a_few_tensors_at_a_time(tiny, tmp_path):
    model = hf.Qwen2ForCausalLM(
        hf.Qwen2Config(**{**TEXT, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 32})
    )
    model.save_pretrained(base := shutil.copytree(tiny("qwen2"), tmp_path / "base"))
    data = write_records(tmp_path / "train.jsonl", [chat(["Hi"], "Hello")])
    finished = run(recipe_for(base, data, tmp_path / "run", tune={"language": "full"}, train={"steps": 1}))
    (growth,) = run_ranks(1, peak_growth_while_exporting, finished.folder, tmp_path)
    assert growth < 0.25 * sum(parameter.nbytes for parameter in model.parameters())
