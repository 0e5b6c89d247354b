"""`vltrain generate --input`."""

import os

import pytest

from tests.support.commands import call_forked
from tests.support.samples import conversations, read_rows, write_records
from vltrain import Engine, UserError
from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.data.records.reading import Reading
from vltrain.engine.offline.answer_file import answer_file
from vltrain.engine.offline.records import read_records
from vltrain.engine.offline.row_file import RowFile
from vltrain.engine.options import EngineOptions

RECORDS = conversations(with_images=True)
SETTINGS = {"max_tokens": 6, "temperature": 1.0, "seed": 5}


@pytest.fixture
def generate(tiny, tmp_path):
    source, target = write_records(tmp_path / "in.jsonl", RECORDS), tmp_path / "out.jsonl"

    def run(name="idefics3", source=source, **changes):
        answer_file(
            OpenedModel(tiny(name)),
            EngineOptions(),
            read_records(OpenedModel(tiny(name)), source, Reading()),
            target,
            SETTINGS | changes,
        )
        return target

    return run


def test_the_command_goes_on_after_a_cut_off_line(tiny, tmp_path, generate):
    whole = (target := generate()).read_bytes()
    with Engine(tiny("idefics3")) as engine:
        assert [row["answer"] for row in read_rows(target)] == engine.chat([each[:-1] for each in RECORDS], **SETTINGS)
    target.write_bytes(whole[: whole.index(b"\n") + 40])
    flags = ["--input", tmp_path / "in.jsonl", "--output", target, "--max-tokens=6", "--temperature=1", "--seed=5"]
    _, output = call_forked("generate", tiny("idefics3"), *flags)
    assert "1 of the 4 answers" in output and "100%" in output
    assert target.read_bytes() == whole == generate().read_bytes()


def test_a_damaged_image_keeps_the_answers_before_it(tmp_path, generate):
    good = (image := tmp_path / "in-1.png").read_bytes()
    image.write_bytes(good[:200])
    with pytest.raises(UserError, match=r"in.jsonl:4: .*damaged"):
        generate()
    assert len(read_rows(tmp_path / "out.jsonl")) == 3
    image.write_bytes(good)
    assert [row["line"] for row in read_rows(generate())] == [1, 2, 3, 4]


def test_a_file_from_anything_else_is_left_alone(tiny, tmp_path, generate):
    def refused(message="already exists", **changes):
        before = target.read_bytes()
        with pytest.raises(UserError, match=message):
            generate(**changes)
        assert target.read_bytes() == before

    target = generate()
    refused(max_tokens=7)
    refused(name="smolvlm")
    weights = tiny("idefics3") / "model.safetensors"
    written = weights.stat().st_mtime_ns
    os.utime(weights, ns=(written, written + 1))
    refused()
    os.utime(weights, ns=(written, written))
    (tmp_path / "elsewhere").mkdir()
    refused(source=write_records(tmp_path / "elsewhere/in.jsonl", RECORDS))
    with RowFile(target):
        refused("another command")
    write_records(tmp_path / "in.jsonl", RECORDS[::-1])
    refused()
    target.write_text("notes without a line break")
    refused()
