"""The page's counts, controls and size, from run folders whose lines are written here."""

import base64
import json
import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reports import MARKUP, answered, cards, opened
from tests.support.samples import write_records
from vltrain import Recipe
from vltrain.training.callbacks import Ending
from vltrain.training.evaluation.metrics.rows import aggregate
from vltrain.training.monitors.base import Watched
from vltrain.training.monitors.report import Report
from vltrain.training.report.differences import text_difference
from vltrain.training.report.marking import Marking
from vltrain.training.report.thumbnails import Thumbnails


def report_of(folder, evaluations, ending=None, steps=(), best=None):
    (folder / "generations").mkdir(parents=True)
    logged = list(steps)
    for step, rows in evaluations.items():
        write_records(folder / f"generations/step-{step}.jsonl", rows)
        metrics = {"loss": 1 / (step + 1), **aggregate(rows), "records": len(rows), "records_total": 300}
        logged.append({"step": step, **{f"eval/{name}": value for name, value in metrics.items()}})
    write_records(folder / "metrics.jsonl", sorted(logged, key=lambda row: row["step"]))
    recipe = Recipe(model="m", output=folder, data={"train": "x"}, eval={"best": best and "cer"})
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints/best").symlink_to(f"step-{best}")
    origin = SimpleNamespace(recipe={"model": "m", "task": "sft"}, dtype="float32", steps=100, head=None)
    report = Report(Watched(recipe, origin, None, folder, resumed_at=1))
    report.close(ending) if ending else report.metrics(logged[-1])
    return folder / "report.html"


@pytest.fixture
def no_charts():
    with patch("vltrain.training.report.charts.charts", return_value=[]):
        yield


@pytest.mark.parametrize(
    ("metrics", "lower", "marks"),
    [
        ({"anls": [1.0, 0.9, None]}, [], [True, False, None]),
        ({"exact_match": [1.0, 0.0], "valid_json": [1.0, 1.0]}, [], [True, False]),
        ({"cer": [0.0, 1.0, 2.5]}, ["cer"], [True, False, False]),
        ({"cer": [0.0, 2.5]}, [], [None, None]),
        ({"box_iou": [0.5, 0.49]}, [], [True, False]),
        ({"own/a": [0.0, 3.0], "own/b": [0.0, 0.0]}, ["own"], [True, False]),
        ({"length": [7.0, 1.0, 0.0]}, [], [None] * 3),
        ({"length": [7.0, 2.0], "exact_match": [1.0, 0.0]}, ["length"], [True, False]),
    ],
)
def test_what_is_right(metrics, lower, marks):
    rows = [
        {"metrics": dict(zip(metrics, own, strict=True)), "lower_is_better": lower}
        for own in zip(*metrics.values(), strict=True)
    ]
    assert list(map(Marking(rows).is_right, rows)) == marks


@given(st.text("ab 1.\n字", max_size=30), st.text("ab 1.\n字", max_size=30))
def test_a_difference_keeps_both_texts_and_marks_all_that_they_don_t_share(reference, answer):
    sides = text_difference(reference, answer)
    assert ["".join(text for text, _ in side) for side in sides] == [reference, answer]
    assert len({"".join(text for text, differs in side if not differs) for side in sides}) == 1


def test_the_controls(tmp_path, browser, no_charts):
    def row(line, reference, answer, cer, **fields):
        named = {f"json_field_accuracy/{name}": score for name, score in fields.items()}
        return answered(line, reference, answer, cer=cer, **named) | {"lower_is_better": ["cer"]}

    reference = json.dumps({"name": "Shop", "total": "9.50", "tax": 1})
    wrong = row(2, reference, json.dumps({"total": "9.80", "name": "Shop", MARKUP: 2}), 0.2, total=0.0)
    first = [row(1, "tin", "can", 0.7), row(2, reference, reference, 0.0, total=1.0), row(3, "a red jar", "", 1.0)]
    best = [row(1, "tin", "tin", 0.0), first[1], row(3, "a red jar", "a red jar", 0.0)]
    last = [best[0], wrong, row(3, "a red jar", f"a {MARKUP} jar", 3.0)]
    evaluations = {10: first, 20: best, 30: first, 40: last}
    page = opened(browser, report_of(tmp_path, evaluations, Ending(40, stopped_by="eval.patience"), best=20))

    def after(label, choice):
        page.get_by_label(label).select_option(choice)
        return "".join(where[-1] for where in cards(page))

    assert "stopped by eval.patience after step 40" in page.inner_text("#status")
    assert page.locator("#results thead th").all_text_contents()[:3] == ["step 10", "step 20 (best)", "step 40"]
    assert "reaches cer 0 and json_field_accuracy/total 1." in page.inner_text("#count")
    assert [after("Sort", each) for each in ("best", "file", "worst")] == ["123", "123", "321"]
    assert [after("Show", each) for each in ("right", "fixed", "broken", "wrong")] == ["1", "1", "2", "32"]
    assert [after("Metric", each) for each in ("json_field_accuracy/total", "cer", "")] == ["2", "32", "32"]
    assert [after("Evaluation", each) for each in ("step 20 (best)", "step 10", "step 40")] == ["", "31", "32"]
    assert page.locator("del:visible").all_text_contents() == ["red", "5", "1"]
    fields = page.locator(".fields:visible").locator(".field, td").all_text_contents()
    assert fields == ["total", '"9.50"', '"9.80"', "tax", "1", "missing", MARKUP, "missing", "2"]
    page.get_by_label("Differences").uncheck()
    assert page.locator("del:visible").count() == 0
    page.get_by_label("Search").fill("RED J")
    assert cards(page) == ["x.jsonl:3"] and page.inner_text("output") == "1 of 3 shown"
    assert page.evaluate("document.documentElement.scrollWidth") <= 375

    plain = browser.new_context(offline=True, java_script_enabled=False).new_page()
    plain.goto(page.url)
    assert [where[-1] for where in cards(plain)] == list("321") and not plain.locator("#controls").is_visible()
    assert plain.locator("del:visible").all_text_contents() == ["red", "5", "1"]


@pytest.mark.parametrize(("costs", "minutes"), [([9, 0.1, 9, 0.1], [0, 2, 4, 6]), ([9, 9, 9], [0, 2, 18])])
def test_only_writes_that_stay_slow_are_made_less_often(costs, minutes):
    clock, written = SimpleNamespace(wall=0, core=0), []

    def write(_):
        cost = costs[len(written)]
        written.append(clock.wall // 60)
        clock.core, clock.wall = clock.core + cost, clock.wall + cost

    report = Report(Watched(None, None, None, None, resumed_at=1))
    timer = SimpleNamespace(monotonic=lambda: clock.wall, thread_time=lambda: clock.core)
    with patch("vltrain.training.monitors.report.time", timer), patch.object(report, "_write", write):
        for clock.wall in range(0, 60 * minutes[-1] + 1, 120):
            report.metrics({})
    assert written == minutes


def test_the_worst_records_images_stay_readable_among_many():
    rows = [answered(line, "a", "b", media=["x.png"] * 2) for line in range(30)]
    with patch.object(Thumbnails, "images", return_value=[]) as images:
        Thumbnails(None).urls(rows)
    assert [call.args[2] for call in images.call_args_list] == [1024] * 25 + [384] * 5


@pytest.mark.parametrize(("wrong", "shown"), [(30, 30), pytest.param(230, 200, marks=pytest.mark.full)])
def test_the_wrong_ones_are_all_counted_and_shown_first(tmp_path, browser, no_charts, wrong, shown):
    rows = [answered(line, "a", "a", exact_match=float(line <= 260 - wrong)) for line in range(1, 261)]
    page = opened(browser, report_of(tmp_path, {5: rows}))
    assert f"{wrong} of 260 records are wrong" in page.inner_text("#count")
    assert (page.locator("article").count(), page.locator("article.wrong").count()) == (200, shown)
    assert "260 of 300 records were evaluated" in page.inner_text("#sample")
    assert "200 of the 260" in page.inner_text("#left-out") and "still training" in page.inner_text("#status")


def test_the_size_doesn_t_grow_with_the_evaluations(tmp_path):
    def size(count):
        text = random.Random(0).randbytes
        evaluations = {
            step: [answered(line, "a", text(50).hex(), anls=text(1)[0] / 255) for line in range(40)]
            for step in range(count)
        }
        return report_of(tmp_path / str(count), evaluations, Ending(count)).stat().st_size

    assert size(200) - size(2) < 12_000  # two curves, which stop growing at 150 points


def test_a_long_run_s_curves_are_small_keep_a_spike_and_are_not_clipped(tmp_path, browser):
    noise = random.Random(0).random
    steps = [
        {"step": n, "loss": 90.0 if n == 9000 else noise(), "lr": 1.75e-4 * (n / 2e4)} for n in range(5000, 20_000)
    ]
    page = opened(browser, path := report_of(tmp_path, {}, Ending(19_999, error=MARKUP), steps))
    assert path.stat().st_size < 60_000 and page.inner_text("#status.failed").endswith(MARKUP)
    charts = [page.get_by_alt_text(title).get_attribute("src") for title in ("Loss", "Learning rate")]
    for url, label in zip(charts, ("80", "1.5e-4"), strict=True):
        page.set_content(base64.b64decode(url.partition(",")[2]).decode())
        frame = page.locator("svg").bounding_box()
        assert label in page.locator("text").all_text_contents()
        assert all(text.bounding_box()["x"] >= frame["x"] for text in page.locator("text").all())
