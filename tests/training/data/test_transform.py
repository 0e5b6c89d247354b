"""`data.transform`."""

import base64
from contextlib import closing

import pytest
from PIL import ImageOps

from tests.support.data import said
from tests.support.runs import column, recipe_for, refusal, run, train_before
from tests.support.samples import chat, noise, write_records
from vltrain import UserError
from vltrain.inputs.conversation import sources
from vltrain.training.batching.example import load_example
from vltrain.training.preflight.data_report import Faults, report_data
from vltrain.training.starting.preparation import open_model, prepare

TEXTS = [said(f"{number}?", "x" * number + "!") for number in range(4)]
DRAWS = 'record["messages"][-1]["content"] += f" {rng.randrange(10**6)}"; return record'
IMAGE = noise(30, 20)


@pytest.fixture
def recipe(tiny, tmp_path):
    def recipe(body, records=TEXTS, model="llama", output="run", data=None, **sections):
        (code := tmp_path / "own.py").write_text(
            f"import random\nfrom PIL import Image, ImageOps\nSEEN = []\ndef augment(record, rng):\n    {body}\n"
        )
        path = write_records(tmp_path / "train.jsonl", records)
        data = {"transform": f"{code}:augment" if body else None, **(data or {})}
        return recipe_for(tiny(model), path, tmp_path / output, data=data, **{"export": {"check": False}, **sections})

    return recipe


def opened(recipe):
    return closing(prepare(recipe, open_model(recipe)))


def first_item(recipe):
    with opened(recipe) as inputs:
        return load_example(inputs.train, 0, 1).item


def test_the_draws_depend_on_the_seed_the_step_and_the_record_alone(recipe):
    def answers(seed):
        with opened(recipe(DRAWS, TEXTS[:1] * 2, train={"seed": seed})) as inputs:
            uses = [(0, 1), (1, 1), (0, 2), (0, 1), (0, None)]
            return [load_example(inputs.train, *use).item.conversations[0][-1].text for use in uses]

    found = answers(0)
    assert found == answers(0) and found[0] == found[3] and found[4] == "!"
    assert len({*found[:3], *answers(1)[:3]}) == 6


def test_a_run_trains_on_the_changed_images_and_validates_on_its_own(recipe, tmp_path):
    """Each step mirrors another half of the records, so features that were cached by the file would be stale."""
    body = """SEEN.append(record["image"]); image = Image.open(record["image"])
    return record | {"image": ImageOps.mirror(image) if (len(SEEN) + (len(SEEN) > 2)) % 2 else image}"""
    first = noise(30, 20, 1)
    rows = lambda *images: [{"image": each, "question": "?", "answer": "a"} for each in images]  # noqa: E731
    held_out = write_records(tmp_path / "held.jsonl", rows(first))
    still = {"lr": 1e-30, "batch_size": 2}
    sections = {"data": {"validation": held_out}, "eval": {"metrics": []}, "export": {"check": True}}
    finished = run(recipe(body, rows(first, first), "idefics3", train=still, **sections))
    plain = recipe("", rows(first, ImageOps.mirror(first)), "idefics3", "plain", train=still, **sections)
    expected = run(plain)
    assert column(finished, "loss") == pytest.approx(column(expected, "loss"), rel=1e-6)
    assert column(finished, "eval/loss") == pytest.approx(column(expected, "eval/loss"), rel=1e-6)
    assert column(finished, "loss")[0] != pytest.approx(column(finished, "eval/loss")[0], rel=1e-5)


@pytest.mark.full_except("1")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_is_the_same_after_a_resume_and_another_with_another_file(recipe, ranks):
    train = {"steps": 4, "batch_size": 3, "save_every": 2}
    expected = column(run(recipe(DRAWS, output="whole", train=train)), "loss")
    train_before(3, recipe(DRAWS, train=train))
    assert "own.py changed" in refusal(recipe(DRAWS.replace("6", "5"), train=train))
    assert column(run(recipe(DRAWS, train=train), ranks), "loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("form", ["sheet", "list", "part", "embedded", "one file for all", "id"])
def test_obvious_code_opens_and_replaces_an_image(recipe, tmp_path, form):
    (root := tmp_path / "scans").mkdir()
    IMAGE.save(root / "a.png")
    (sheet := tmp_path / "a.csv").write_text("filename,total,date\na.png,9.40,May\n")
    url = f"data:image/png;base64,{base64.b64encode((root / 'a.png').read_bytes()).decode()}"
    data, record, place = {"media_root": root}, said("<image>?", "a", images=["a.png"]), 'record["images"][0]'
    if form == "sheet":
        data |= {"train": sheet, "columns": {"answer": ["total", "date"]}, "question": "?", "system": "Read."}
        place = 'record["filename"]'
    elif form == "id":
        (root / "a.png").rename(root / "7.png")
        record, place = {"image": 7, "question": "?", "answer": "a"}, 'record["image"]'
    elif form == "part":
        record, place = chat([{"type": "image", "image": "a.png"}], "a"), 'record["messages"][0]["content"][0]["image"]'
    elif form == "embedded":
        record["images"] = [{"bytes": url, "path": None}]
    image = place if form == "embedded" else f"Image.open({place})"
    body = f"{place} = ImageOps.mirror({image}); return record"
    if form == "one file for all":
        body = f"ImageOps.mirror({image}).save('{root}/b.png'); {place} = 'b.png'; return record"
    turns = first_item(recipe(body, [record], "idefics3", data=data)).turns
    noise(5, 5).save(root / "b.png")
    assert [each.load() for each in sources(turns)] == [ImageOps.mirror(IMAGE)]
    if form == "sheet":
        assert [turn.text for turn in turns] == ["Read.", "?", '{"total": "9.40", "date": "May"}']


def test_a_number_keeps_its_digits(recipe):
    assert first_item(recipe("return record", ['{"question": "?", "answer": 9.40}'])).turns[-1].text == "9.40"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("record['x']", r"own.py:augment raised KeyError\('x'\) at \S*own.py:5"),
        ("raise SystemExit", "raised SystemExit"),
        ("record.clear()", "returned None. It must return the record"),
        ("return [record]", "returned a list"),
        ("return {}", r'after \S*:augment: the record has no "messages"'),
        ("return record | {'x': {1}}", "holds a set"),
        ("record['x'] = record; return record", "holds itself"),
        ("return record | {'image': 'gone.png'}", "gone.png does not exist"),
        ("record['messages'][1]['content'] *= 999; return record", "after .* more than data.max_length"),
    ],
)
def test_a_failure_names_the_record(recipe, body, message):
    with pytest.raises(UserError, match=f"train.jsonl:1: .*{message}"):
        first_item(recipe(body, model="idefics3", data={"max_length": 99}))


@pytest.mark.full
def test_only_a_fault_of_the_record_is_skipped(recipe):
    skip = {"on_error": "skip"}
    finished = run(recipe("assert record['messages'][0]['content'] != '2?'; return record", data=skip))
    assert len(column(finished, "loss")) == 2 and "train.jsonl:3: " in (finished.folder / "skipped.txt").read_text()
    assert "returned None" in refusal(recipe("pass", output="other", data=skip))


def test_stored_references_are_refused(recipe):
    pairs = [{"prompt": "?", "chosen": "a", "rejected": "b"}]
    assert "data.transform" in refusal(recipe("return record", pairs, task="dpo", tune={"language": "full"}))


@pytest.mark.parametrize("draw", ["rng", "random"])
def test_check_shows_a_transformed_record(recipe, capsys, draw):
    made, faults = recipe(f"assert '3?' not in str(record); {DRAWS.replace('rng', draw)}"), Faults()
    with opened(made) as inputs:
        report_data(made, inputs, faults, False)
    before, after = capsys.readouterr().out.split(f"After {made.data.transform}, ")
    assert "! " in after and "! " not in before and ("can't be repeated" in after) == (draw == "random")
    assert [fault.partition(": ")[0][-13:] for fault in faults.seen] == ["train.jsonl:4"]


@pytest.mark.full
def test_tensor_ranks_that_draw_apart_are_stopped(recipe):
    body = DRAWS.replace("rng.randrange(10**6)", "random.SystemRandom().randrange(10**5, 10**6)")
    with pytest.raises(Exception, match="from its second argument"):
        run(recipe(body, parallel={"tensor": 2}), ranks=2)


def test_a_function_of_one_argument_is_refused_at_once(recipe):
    assert "must take two arguments" in refusal(recipe("pass\naugment = lambda record: record"))


def test_a_function_that_always_fails_is_not_skipped(recipe):
    assert "fails on all 4 records" in refusal(recipe("record['x']", data={"on_error": "skip"}))
