"""The report in Chromium, from real runs of every task."""

import json
import re

import pytest

from tests.support.data import said
from tests.support.reports import MARKUP, cards, opened
from tests.support.runs import LORA, column, recipe_for, run
from tests.support.samples import noise, read_rows, write_records
from vltrain.training.compare.comparison import compare
from vltrain.training.tasks import TASKS

SYSTEM = "You read labels. " * 5


def trained(tiny, folder, records, task="sft", model="llama", held_out=None, **sections):
    data = write_records(folder / "x.jsonl", records)
    validation = write_records(folder / "<b>y.jsonl", held_out or records)
    sections |= {"data": {"validation": validation, **sections.get("data", {})}, "log": {"report": True}}
    sections["eval"] = {"at_start": True, **sections.get("eval", {})}
    return run(recipe_for(tiny(model), data, folder / "run", task=task, **sections))


def assert_agrees(page, finished, metric):
    """The cards, the count and `vltrain compare` all give the run's own number."""
    share, total = column(finished, f"eval/{metric}")[-1], column(finished, "eval/records")[-1]
    wrong = round(total * (1 - share))
    assert page.locator("article.wrong").count() == wrong and page.locator("article.right").count() == total - wrong
    assert f"{wrong} of {total} records" in page.locator("#count").text_content()
    assert_compares(finished)


def assert_compares(finished):
    first, *_, last = (row for row in finished.metrics if "eval/loss" in row)
    found = compare(*(str(finished.folder / f"generations/step-{row['step']}.jsonl") for row in (first, last)))
    assert found["metrics"]
    for name, own in found["metrics"].items():
        assert [own["a"], own["b"]] == pytest.approx([first[f"eval/{name}"], last[f"eval/{name}"]], abs=1e-5), name


def test_every_task_has_a_test_here():
    assert {name for name in TASKS if f"test_{name}" not in globals()} == set()


def test_sft(tiny, tmp_path, browser):
    def record(answers, seed, count=1):
        images = [noise(40, 30, seed + each) for each in range(count)]
        return {"system": SYSTEM, "question": MARKUP, "answers": answers, "images": images}

    held_out = [record(["no", "hi"], 0), record([MARKUP], 1, 6), record(["hi"], 2)]
    settings = {"train": {"steps": 12, "adam_eps": 1e-8}, "tune": {"language": "full"}, "eval": {"max_new_tokens": 4}}
    records = [record(["hi"], 0)]
    finished = trained(tiny, tmp_path, records, model="qwen3_vl_moe", held_out=held_out, **settings)
    page = opened(browser, finished.folder / "report.html")
    assert column(finished, "eval/exact_match") == [0, pytest.approx(2 / 3)]
    assert_agrees(page, finished, "exact_match")
    assert cards(page) == ["<b>y.jsonl:2", "<b>y.jsonl:1", "<b>y.jsonl:3"]
    wrong, second = page.locator("article").first, page.locator("article").nth(1)
    assert wrong.locator(".reference").text_content() == MARKUP and wrong.locator("img").count() == 4
    assert "4 of 6 images" in wrong.inner_text() and second.locator(".accepted").text_content() == "hi"
    assert second.locator(".prompt").text_content() == f"<image>{MARKUP}" and "You read" not in page.inner_text(
        "#cards"
    )
    assert page.content().count("You read labels.") == 5 and page.locator("#status.finished").count() == 1
    captions = " ".join(page.locator("figcaption").all_text_contents())
    assert all(title in captions for title in ("Loss", "exact_match", "Throughput", "Expert load"))
    assert f"{column(finished, 'eval/loss')[-1]:.4f}" in page.locator("#results").text_content()
    page.get_by_label("Show").select_option("fixed")
    assert cards(page) == ["<b>y.jsonl:1", "<b>y.jsonl:3"]
    second.locator("img").click()
    assert page.locator("#zoom img").is_visible()


@pytest.mark.full_except("numbers")
@pytest.mark.parametrize(
    ("labels", "names"),
    [([1, 0, 2, 1, 1], ["1", "0", "2"]), ([[0, 1, 1], [1, 0, 0], [0, 0, 0], [0, 1, 0], [0, 1, 0]], ["1, 2", "0", ""])],
    ids=["numbers", "flags"],
)
def test_classify(tiny, tmp_path, browser, labels, names):
    classes = ["tin", MARKUP, "jar"]
    records = [said(f"Item {'x' * (place % 4)}?", label=label) for place, label in enumerate(labels)]
    held_out = [*records, {**records[0], "label": labels[1]}]
    settings = {"classify": {"labels": classes}, "train": {"steps": 8, "adam_eps": 1e-8}}
    finished = trained(tiny, tmp_path, records, "classify", held_out=held_out, **settings)
    page = opened(browser, finished.folder / "report.html")
    assert 0 < column(finished, "eval/accuracy")[-1] < 1
    assert_agrees(page, finished, "accuracy")
    page.get_by_label("Sort").select_option("file")
    expected = [re.sub(r"\d", lambda found: classes[int(found[0])], text) or "(none)" for text in names]
    assert page.locator(".reference").all_text_contents()[:3] == expected
    table, matrix = page.locator("#confusion"), column(finished, "eval/confusion_matrix")[-1]
    assert table.locator("tbody th").all_text_contents() == classes
    assert table.locator("tbody td").all_text_contents() == re.findall(r"\d+", json.dumps(matrix))
    for step in (0, 8):  # a line of vltrain score, or of an earlier version, has only the label as it was written
        rows = read_rows(path := finished.folder / f"generations/step-{step}.jsonl")
        write_records(path, [{key: value for key, value in row.items() if key != "reference_labels"} for row in rows])
    found = compare(*(str(finished.folder / f"generations/step-{step}.jsonl") for step in (0, 8)))["metrics"]
    assert [found["accuracy"]["a"], found["accuracy"]["b"]] == pytest.approx(column(finished, "eval/accuracy"))


@pytest.mark.full
def test_a_regression_is_ordered_by_its_errors(tiny, tmp_path, browser):
    labels = [[0.5, 1.5], [30.5, 2.0], [-9.5, 0.1], [2.5, 4.0]]
    finished = trained(tiny, tmp_path, [said("x" * n, label=own) for n, own in enumerate(labels, 1)], "classify")
    page = opened(browser, finished.folder / "report.html")
    assert [where[-1] for where in cards(page)] == list("2341") and page.locator(".right, .wrong").count() == 0
    assert_compares(finished)


def assert_pairs(tiny, folder, browser, task, **sections):
    records = [{"prompt": f"Is {n} odd?", "chosen": "Yes, it is.", "rejected": MARKUP} for n in (1, 3, 5)]
    held_out = [*records, {"prompt": "Is 2 odd?", "chosen": MARKUP, "rejected": "Yes, it is."}]
    finished = trained(tiny, folder, records, task, held_out=held_out, train={"steps": 4, "adam_eps": 1e-8}, **sections)
    page = opened(browser, finished.folder / "report.html")
    assert column(finished, "eval/accuracy")[-1] == 0.75
    if "eval" in sections:
        page.get_by_label("Metric").select_option("accuracy")
    assert cards(page)[0] == "<b>y.jsonl:4" and page.locator(".chosen").first.text_content() == MARKUP
    return page, finished


def test_reward(tiny, tmp_path, browser):
    assert_agrees(*assert_pairs(tiny, tmp_path, browser, "reward"), "accuracy")


def test_dpo(tiny, tmp_path, browser):
    page, finished = assert_pairs(tiny, tmp_path, browser, "dpo", tune={"language": "lora", "lora": LORA["lora"]})
    assert_agrees(page, finished, "accuracy")
    assert {"Rewards", "Log-probabilities"} < set(page.locator("figcaption").all_text_contents())


@pytest.mark.full
def test_dpo_with_answers_has_both_kinds_of_scores(tiny, tmp_path, browser):
    page, finished = assert_pairs(tiny, tmp_path, browser, "dpo", eval={"metrics": ["anls"], "max_new_tokens": 3})
    assert page.locator("article.wrong").count() == 1 and page.locator("[data-name=anls]").count() == 8
    assert_compares(finished)


def test_pretrain(tiny, tmp_path, browser):
    records = [{"text": "ab " * 9, "weight": 1}, {"text": "ab " * 4, "weight": 0.5}]
    settings = {"train": {"steps": 5, "adam_eps": 1e-8}, "tune": {"language": "full"}}
    settings["data"] = {"columns": {"weight": "weight"}}
    finished = trained(tiny, tmp_path, records, "pretrain", held_out=[*records, {"text": MARKUP}], **settings)
    page = opened(browser, finished.folder / "report.html")
    assert page.locator(".prompt").first.text_content() == MARKUP and page.locator(".right, .wrong").count() == 0
    rows = read_rows(finished.folder / "generations/step-0.jsonl")[:2]  # the first step's records
    mean = sum(row["loss"] * row["tokens"] for row in rows) / sum(row["tokens"] for row in rows)
    assert mean == pytest.approx(column(finished, "loss")[0], rel=1e-5) and rows[1]["loss"] < 0.7 * rows[0]["loss"]
    assert_compares(finished)
