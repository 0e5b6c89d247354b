"""`data.validation_split` and `data.max_records`, from a recipe's files to a run that goes on."""

import base64
import json
import shutil
from contextlib import closing
from unittest.mock import patch

import pytest

from tests.support.data import said
from tests.support.runs import column, recipe_for, refusal, run, train_before
from tests.support.samples import chat, noise, read_rows, video, write_records, write_video
from vltrain import UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.checking.finding import Checker
from vltrain.data.items import ItemReader
from vltrain.inputs.pipeline import Pipeline
from vltrain.training.batching import source
from vltrain.training.preflight.data_report import Faults, report_data
from vltrain.training.starting.datasets import open_validation
from vltrain.training.starting.preparation import open_model, prepare

TEXTS = [said(f"{number}?", "x" * (number % 7) + "!") for number in range(60)]


def opened(recipe):
    return closing(prepare(recipe, open_model(recipe)))


def records_of(data):
    return [data.record(index) for index in range(len(data)) if index not in data.lost]


def lines_of(data):
    return [record.line for record in records_of(data)]


def splits_of(recipe, of=lines_of):
    with opened(recipe) as inputs:
        return [of(data) for data in inputs.datasets]


def questions_of(data):
    return {record.given["messages"][0]["content"] for record in records_of(data)}


@pytest.fixture
def recipe(tiny, tmp_path):
    def recipe(records, model="llama", output="run", sections=None, **data):
        path = write_records(tmp_path / "train.jsonl", records) if records else tmp_path / "train.jsonl"
        more = {"export": {"check": False}, "eval": {"metrics": [], "at_start": False}, **(sections or {})}
        return recipe_for(tiny(model), path, tmp_path / output, data=data, **more)

    return recipe


def test_a_share_or_a_count_is_held_out_by_the_seed(recipe):
    trained, held_out = splits_of(recipe(["", *TEXTS], validation_split=0.2))
    assert len(held_out) == 12 and sorted(trained + held_out) == list(range(2, 62))
    assert splits_of(recipe(None, validation_split=12)) == [trained, held_out]
    assert splits_of(recipe(None, validation_split=12, sections={"train": {"seed": 1}}))[1] != held_out
    with opened(recipe(None, validation_split=12, max_records=5, sections={"eval": {"max_records": 4}})) as inputs:
        assert len(inputs.train) == 5 and set(lines_of(inputs.train)) < set(trained)
        assert len(inputs.validation) == 4 and set(lines_of(inputs.validation)) < set(held_out)
        assert inputs.validation.total == 12


@pytest.mark.full_except("embedded", "page", "chain", "question", "changed image")
@pytest.mark.parametrize(
    "link", ["copy", "embedded", "page", "clip", "frame", "chain", "rejected", "question", "changed image"]
)
def test_records_that_share_content_stay_together(recipe, tmp_path, link):
    """Of two such groups, one is held out. With a missed link, the one record that was asked for would be."""

    def group(number):
        first, second = noise(20, 20, number), noise(20, 20, 9 + number)
        first.save(image := tmp_path / f"{number}.png")
        shown = {"copy": [first, first], "frame": [video([first, second]), second]}.get(link)
        if link == "question":
            return [said(f"Why {number}?", "a"), said(f" Why  {number}?", "b")]
        if link == "chain":
            return [chat([first, "?"], "a"), chat([second, "?"], "b"), chat([first, second, "?"], "c")]
        if link == "rejected":
            pair = {"prompt": "?", "chosen": "a", "rejected": "b"}
            return [pair | {"images": [first]}, pair | {"images": [second], "rejected_images": [first]}]
        if link == "embedded":
            shown = [first, {"type": "image", "image": f"data:;base64,{base64.b64encode(image.read_bytes()).decode()}"}]
        elif link == "page":
            first.save(path := tmp_path / f"{number}.tif", save_all=True, append_images=[second])
            shown = [{"type": "image", "image": str(path), "page": page} for page in (1, 2)]
        elif link == "clip":
            path = write_video(tmp_path / f"{number}.mp4", [noise(32, 32, number)] * 20)
            shown = [video(path, video_start=start, video_end=start + 1) for start in (0, 1)]
        elif link == "changed image":
            shown = [first, second]
        return [chat([each, f"{place}?"], "a") for place, each in enumerate(shown)]

    task = {"task": "dpo"} if link == "rejected" else {}
    made = recipe(records := [*group(0), *group(1)], "qwen2_5_vl", sections=task, validation_split=1)
    if link == "changed image":  # the index is amended rather than written again
        assert len(splits_of(made)[1]) == 1
        for number in (0, 2):
            shutil.copy(tmp_path / f"train-{number}.png", tmp_path / f"train-{number + 1}.png")
    half = len(records) // 2
    assert sorted(splits_of(made)) == [list(range(1, half + 1)), list(range(half + 1, 2 * half + 1))]


@pytest.mark.parametrize(
    ("records", "data", "message"),
    [
        (TEXTS, {"validation_split": 2, "validation": "b.jsonl"}, "both data.validation_split and data.validation"),
        (TEXTS, {"validation_split": 1.0}, "1.0 is not supported"),
        (TEXTS, {"validation_split": 2.5}, "2.5 is not supported"),
        (TEXTS[:3], {"validation_split": 3}, "none of the 3 record"),
        (TEXTS[:1], {"validation_split": 0.1}, "none of the 1 record"),
        ([said("Why?", "a"), said("Why?", "b")], {"validation_split": 1}, "ask the same question"),
        ([TEXTS[0], "{"], {"validation_split": 1, "on_error": "skip"}, "1 bad record.*train.jsonl:2"),
    ],
)
def test_a_split_that_can_t_be_made_is_refused(recipe, records, data, message):
    with pytest.raises(UserError, match=message):
        splits_of(recipe(records, **data))


def test_two_sources_of_one_file_are_told_apart(recipe, tmp_path):
    """As the sheets of a workbook are, whose records have the same file and line."""
    path = write_records(tmp_path / "both.jsonl", [{"a": f"a{n}?", "b": f"b{n}?", "answer": "x"} for n in range(20)])
    sources = [{"path": path, "columns": {"question": own, "unused": other}} for own, other in ("ab", "ba")]
    asked = lambda data: [data.item(index).conversations[0][0].text for index in range(len(data))]  # noqa: E731
    trained, held_out = splits_of(recipe(None, train=sources, validation_split=10), asked)
    assert (len(trained), len(held_out), len({*trained, *held_out})) == (30, 10, 40)


@pytest.mark.parametrize("most", [None, 5])
def test_class_weights_count_the_training_split(recipe, most):
    records = [{"text": f"{number}?", "label": "abbc"[number % 4]} for number in range(24)]
    with opened(recipe(records, sections={"task": "classify"}, validation_split=7, max_records=most)) as inputs:
        labels = [record.given["label"] for record in records_of(inputs.train)]
        assert len(labels) == (most or 17) and inputs.train.facts.label_sum == [labels.count(each) for each in "abc"]


@pytest.mark.parametrize("split", [None, 10])
def test_a_mixture_s_sample_follows_its_weights(recipe, tmp_path, split):
    paths = write_records(tmp_path / "a.jsonl", TEXTS[:40]), write_records(tmp_path / "b.jsonl", TEXTS[40:])
    sources = [{"path": path, "weight": weight} for path, weight in zip(paths, (1, 3), strict=True)]
    with opened(recipe(None, train=sources, max_records=12, validation_split=split)) as inputs:
        assert inputs.train.plan(4, 0).mixture == ((3, 1), (9, 3))


def test_only_the_sample_is_checked(recipe):
    with patch.object(Checker, "check", autospec=True, side_effect=Checker.check) as check:
        (lines,) = splits_of(recipe(TEXTS, max_records=6))
    assert check.call_count == len(set(lines)) == 6 and max(lines) > 20
    assert splits_of(recipe(None, max_records=99)) == [list(range(1, 61))]


@pytest.fixture(scope="module")
def first_day(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = {"validation_split": 0.25, "system": "Be brief."}
    sections = {"data": data, "export": {"check": False}, "eval": {"max_new_tokens": 1, "at_start": False}}
    recipe = recipe_for(tiny("llama"), write_records(folder / "a.jsonl", TEXTS[:20]), folder / "run", **sections)
    return recipe, run(recipe), *splits_of(recipe, questions_of)


def test_a_run_evaluates_its_held_out_lines_and_eval_finds_them_again(first_day):
    recipe, finished, _, held_out = first_day
    lines = [row["line"] for row in read_rows(finished.folder / "generations/step-2.jsonl")]
    assert {f"{line - 1}?" for line in lines} == held_out
    assert json.loads((finished.folder / "run.json").read_text())["records"] == 15
    reader = ItemReader(recipe.task_class.records, Pipeline(ModelFolder(finished.export)), 2048, False)
    with closing(open_validation(recipe, reader, None)) as data:
        assert lines_of(data) == lines


@pytest.mark.full_except("export", "adapter", "resume_from")
@pytest.mark.parametrize("start", ["export", "adapter", "checkpoints/step-2", ".", "resume_from"])
def test_the_second_day_keeps_the_split(first_day, recipe, tmp_path, start):
    _, finished, trained, held_out = first_day
    second = recipe(TEXTS[::-1], sections={"train": {"seed": 5, "steps": 3}}, validation_split=0.25)

    def held_out_from(path):
        if start == "resume_from":
            second.train.resume_from = str(path)
        else:
            setattr(second, "model" if start == "export" else "adapter", str(path))
        return splits_of(second, questions_of)[1]

    now = held_out_from(path := finished.folder / start.replace("resume_from", "checkpoints/step-2"))
    assert len(now) == 15 and held_out < now and not trained & now
    away = held_out_from(shutil.copytree(path, tmp_path / "copy"))
    assert held_out < away and not trained & away


def test_a_model_holds_no_digests(first_day):
    stored = json.loads((first_day[1].export / "vltrain.json").read_text())["run"]["split"]
    assert stored.keys() == {"seed", "cut_off"} and stored["cut_off"] == round(stored["cut_off"], 3)


def test_a_run_without_a_split_keeps_its_digests_to_its_folder(recipe, tmp_path, caplog):
    finished = run(recipe(TEXTS[:50], output="first"))
    assert "split" not in json.loads((finished.export / "vltrain.json").read_text())["run"]
    (second := recipe(TEXTS, validation_split=8)).model = str(finished.export)
    assert min(splits_of(second)[1]) > 50 and "is not at hand" not in caplog.text
    write_records(tmp_path / "train.jsonl", TEXTS[:50])
    assert "the earlier run has trained on" in refusal(second)
    second.model = str(shutil.copytree(finished.export, tmp_path / "copy"))
    assert len(splits_of(second)[1]) == 8 and "is not at hand" in caplog.text


def trained_in(action):
    """The answers of the records that steps used."""
    real, seen = source.load_example, []

    def load(dataset, index, step):
        seen.append((step, (example := real(dataset, index, step)).item.conversations[0][-1].text))
        return example

    with patch.object(source, "load_example", load):
        return action(), sorted(seen)


@pytest.mark.full_except("replace-split-1")
@pytest.mark.parametrize(
    "case",
    [
        (change, *kind)
        for change in ("replace", "take out", "skip", "mend")
        for kind in (("split", 0), ("split", 1), ("both", 0), ("both", 1), ("sample", 0))
    ],
    ids=lambda case: "-".join(map(str, case)),
)
def test_no_record_changes_its_split_on_a_resume(recipe, tmp_path, case):
    change, kind, split = case
    records = [chat([noise(20, 20, number), "Which?"], f"{number + 1}") for number in range(14)]
    data = {"validation_split": None if kind == "sample" else 4, "max_records": None if kind == "split" else 6}
    data["on_error"] = "skip" if change in ("skip", "mend") else "stop"
    train = {"steps": 7, "batch_size": 2, "save_every": 2}
    sections = {"train": train, "eval": {"max_new_tokens": 1, "at_start": False}}
    made = recipe(records, "idefics3", sections=sections, **data)
    line, path = splits_of(made)[split][0], tmp_path / "train.jsonl"
    image = tmp_path / f"train-{line - 1}.png"
    if change == "mend":
        image.unlink()
    with opened(made) as inputs:
        plan, (trained, held_out) = inputs.train.plan(2, 0), [*map(lines_of, inputs.datasets), []][:2]
    train_before(3, made)
    image.write_bytes(b"damaged")
    if change in ("replace", "take out"):
        assert str(image) in refusal(made)
    if change == "take out":
        path.write_text("".join(each for each in path.read_text().splitlines(True) if image.name not in each))
    elif change != "skip":
        noise(20, 20, 99).save(image)

    finished, seen = trained_in(lambda: run(made))
    is_there = lambda each: each != line or change == "replace"  # noqa: E731
    steps = [(step, trained[index]) for step in range(3, 8) for index in plan.records_of(step)]
    assert seen == sorted((step, str(each)) for step, each in steps if is_there(each))
    if held_out:
        rows = read_rows(finished.folder / "generations/step-7.jsonl")
        assert [int(row["reference"]) for row in rows] == list(filter(is_there, held_out))
        reader = ItemReader(made.task_class.records, Pipeline(ModelFolder(finished.export)), 2048, False)
        with closing(open_validation(made, reader, None)) as again:
            assert lines_of(again) == [row["line"] for row in rows]
    assert run(made).metrics == finished.metrics


@pytest.mark.full
def test_two_ranks_divide_alike_and_resume_after_a_loss(recipe, tmp_path):
    records = [chat([noise(20, 20, number), "Which?"], f"{number}") for number in range(12)]
    sections = {"train": {"steps": 4, "batch_size": 2, "save_every": 2}}
    made = [recipe(records, "idefics3", name, sections, validation_split=3, on_error="skip") for name in "ab"]
    line = splits_of(made[0])[1][0]
    for each in made:
        train_before(3, each)
    (tmp_path / f"train-{line - 1}.png").unlink()
    one, two = run(made[0]), run(made[1], ranks=2)
    for key in ("loss", "eval/loss"):
        assert column(two, key) == pytest.approx(column(one, key), rel=1e-5)
    assert column(two, "eval/records") == [2]


def test_check_counts_shared_images_whatever_their_question(recipe, tmp_path, capsys):
    trained = [chat([noise(20, 20, number), "What?"], "a") for number in range(6)]
    others = [chat([noise(20, 20, number), f"{place}?"], "a") for place, number in enumerate((9, 2, 2, 4))]
    held_out = write_records(tmp_path / "held.jsonl", [*others, said("Hi", "Ho")])

    def report(**data):
        with opened(made := recipe([*trained, said("Hi", "No")], "idefics3", **data)) as inputs:
            report_data(made, inputs, Faults(), False)
        return capsys.readouterr().out

    text = report(validation=held_out)
    assert "2 of 3 validation image(s) also occur in training" in text and "scores of 3 record(s)" in text
    assert f"{held_out}:4 in {tmp_path}/train.jsonl:5" in text
    text = report(validation_split=3, max_records=2)
    assert "Validation data: 3 records" in text and "held out of 7" in text and "a sample of 4" in text
    assert "  0 of " in text


@pytest.mark.full
def test_three_days_of_runs_leak_nothing(first_day, recipe):
    """The second has no split, and trains on two of the held-out records."""
    _, first, trained, held_out = first_day
    used = [each for each in TEXTS[:20] if each["messages"][0]["content"] in sorted(held_out)[:2]]
    (second := recipe([*used, *TEXTS[20:40]], output="second")).adapter = str(first.adapter)
    sections = {"train": {"steps": 3, "resume_from": str(run(second).folder)}, "eval": {"max_new_tokens": 1}}
    (third := recipe(TEXTS[::-1], output="third", sections=sections, validation_split=9)).adapter = second.adapter
    rows = read_rows(run(third).folder / "generations/step-3.jsonl")
    asked = {f"{60 - row['line']}?" for row in rows}
    assert len(asked) == 9 and {each for each in asked if int(each[:-1]) < 40} == set(sorted(held_out)[2:])
    assert not asked & trained


@pytest.mark.full
@pytest.mark.parametrize("task", ["dpo", "reward", "pretrain", "classify"])
def test_each_task_runs_as_from_two_files(recipe, tmp_path, task):
    texts = [f"Say {number} now." for number in range(10)]
    records = [{"prompt": text, "chosen": text[:5], "rejected": "No."} for text in texts]
    sections = {"task": task, "tune": {"language": "full"}}
    if task == "pretrain":
        records = [{"text": text} for text in texts]
    elif task == "classify":
        records = [{"text": text, "label": "aab"[number % 3]} for number, text in enumerate(texts)]
        sections["classify"] = {"class_weights": "balanced", "labels": ["a", "b"]}
    whole = recipe(records, sections=sections, validation_split=3)
    train, validation = (
        write_records(tmp_path / f"{split}.jsonl", [records[line - 1] for line in lines])
        for split, lines in enumerate(splits_of(whole))
    )
    found, expected = run(whole), run(recipe(None, "llama", "apart", sections, train=train, validation=validation))
    for key in ("loss", "eval/loss"):
        assert column(found, key) and column(found, key) == column(expected, key)
