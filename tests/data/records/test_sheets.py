"""A sheet of labels beside a folder of scans."""

import csv
import json
from contextlib import closing
from dataclasses import replace
from datetime import date
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.formats.support import lay_out, picture, records_in, shown_in
from tests.support.runs import recipe_for
from vltrain import Recipe, UserError
from vltrain.data.checking.writing import with_named_columns
from vltrain.data.formats.sources import find_files
from vltrain.data.records.reading import Reading
from vltrain.data.records.remembered import source_settings
from vltrain.inputs.run_settings import RunSettings
from vltrain.training.recipe.sources import data_files
from vltrain.training.starting.preparation import open_model, prepare

A, B = picture(0), picture(1)
SHEET = (
    "filename,Total,company,date,address\na.png,148.50, Cafe\u0301 東京 ,2026-01-02,1 Long Road in Town\nb.png,007,,,\n"
)
FIELDS = ("company", "date", "total")
ANSWERS = [
    '{"company": "Café 東京", "date": "2026-01-02", "total": "148.50"}',
    '{"company": null, "date": null, "total": "007"}',
]


def answers(path, listed=FIELDS):
    return [record.demonstration()[-1].text for record in records_in(path, columns={"answer": listed}, question="?")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lay_out(tmp_path, {"data/labels.csv": SHEET, "data/scans/a.png": A, "data/scans/b.png": B})


def test_a_csv_and_a_workbook_give_the_same_answers(folder):
    book = openpyxl.Workbook()
    for row in (["filename", *FIELDS], ["a.png", "Café 東京", date(2026, 1, 2), 148.5], ["b.png", None, None, 7]):
        book.active.append(row)
    book.active["D2"].number_format, book.active["D3"].number_format = "0.00", "000"
    book.save("labels.xlsx")
    assert answers("data/labels.csv") == answers("labels.xlsx") == ANSWERS
    record = records_in("data/labels.csv", columns={"answer": FIELDS})[0]
    assert record.demonstration() and record.unused() == ["address"]


def test_typed_formats_keep_their_types_and_digits(folder):
    Path("a.jsonl").write_text('{"company": {"é": [1.10, true]}, "date": NaN, "total": 148.50}\n{"total": 0}', "utf-8")
    assert answers("a.jsonl") == [
        '{"company": {"é": [1.10, true]}, "date": null, "total": 148.50}',
        '{"company": null, "date": null, "total": 0}',
    ]
    pq.write_table(pa.table({"company": ["007"], "date": [date(2026, 1, 2)], "total": [Decimal("9.40")]}), "a.parquet")
    assert answers("a.parquet") == ['{"company": "007", "date": "2026-01-02", "total": 9.40}']


@given(st.lists(st.text('ab"\\,;{}[]<é東07. \n').map(str.strip).filter(bool), min_size=3, max_size=3))
def test_any_cells_come_back_from_the_json(tmp_path_factory, cells):
    with (path := tmp_path_factory.mktemp("sheet") / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([["label", "chosen", "weight"], [f"x{c}" for c in cells]])
    (answer,) = answers(path, ("weight", "label", "chosen"))
    assert list(json.loads(answer).items()) == [
        (name, f"x{cells[at]}") for name, at in (("weight", 2), ("label", 0), ("chosen", 1))
    ]


def test_a_row_that_nobody_filled_in_has_no_answer(folder):
    Path("a.csv").write_text("filename,company,date,total\na.png,, ,\n")
    (record,) = records_in("a.csv", columns={"answer": FIELDS})
    assert record.demonstration()[-1].role == "user"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "company,date,total\nA,B,#DIV/0!", 'under "total" holds the error #DIV/0!'),
        ("a.jsonl", '{"company": "A", "date": "B", "total": Infinity}', "infinite number"),
        ("a.csv", "company,date,totals\nA,B,C", "has a column 'total'. Did you mean 'totals'"),
    ],
)
def test_a_broken_cell_or_a_missing_column_is_refused(folder, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        for record in with_named_columns(find_files(name, reading=Reading((("answer", FIELDS),), question="?"))[0]):
            record.demonstration()


def test_the_numbers_of_a_box_are_not_quoted(folder):
    Path("a.csv").write_text("part,xmin,ymin,xmax,ymax\n12,1,2,30,40.50\n")
    listed = ("part", "xmin", "ymin", "xmax", "ymax")
    assert answers("a.csv", listed) == ['{"part": "12", "xmin": 1, "ymin": 2, "xmax": 30, "ymax": 40.50}']


@pytest.mark.parametrize(
    ("typed", "answer"),
    [
        ("net", "1"),
        ("[net]", '{"net": "1"}'),
        ("net,", '{"net": "1"}'),
        ("tax, net", '{"tax": "2", "net": "1"}'),
        ("net, EUR", "3"),
    ],
)
def test_a_flag_lists_columns_unless_one_has_that_name(folder, typed, answer):
    Path("a.csv").write_text('net,tax,"net, EUR"\n1,2,3\n')
    assert answers("a.csv", typed) == [answer]


def test_several_columns_give_the_images_in_their_order(folder):
    Path("a.csv").write_text("front,back,answer\na.png,b.png,both\n,b.png,one\n")
    shown = shown_in("a.csv", columns={"image": ("back", "front")}, media_root="data/scans")
    assert shown == [("both", B, A), ("one", B)]


def recipe(**data):
    return Recipe(model="m", output="o", data=data)


@pytest.mark.parametrize("columns", [{"question": ["a", "b"]}, {"answer": []}, {"answer": ["a", "A"]}])
def test_a_list_that_means_nothing_is_refused(columns):
    with pytest.raises(ValueError, match=r"is one column|each of its columns once"):
        recipe(train="a.csv", columns=columns)


def test_the_media_root_replaces_the_files_folder(folder):
    lay_out(folder, {"data/a.png": B, "other/a.png": B, "other/b.png": A})
    columns = {"answer": "total", "unused": ("address", "company")}
    assert shown_in("data/labels.csv", columns=columns, media_root="data/scans") == [("148.50", A), ("007", B)]
    sources = ["data/labels.csv", {"path": "data/labels.csv", "media_root": "other"}]
    first, second = data_files(recipe(train=sources, media_root="data/scans", columns=columns), "train")
    assert [next(file.records()).fields.folder for file in (first, second)] == [Path("data/scans"), Path("other")]
    with pytest.raises(UserError, match=r"'scans' is no folder.* Did you mean data/scans"):
        records_in("data/labels.csv", columns=columns, media_root="scans")


def test_digests_follow_the_media_root_and_are_as_released_without_it(folder, monkeypatch):
    reading = Reading((("answer", "total"),))
    assert repr(reading) == "Reading(columns=(('answer', 'total'),), tags=(), question=None, boxes=None)"
    here = repr(rooted := replace(reading, media_root="scans"))
    monkeypatch.chdir("data")
    assert len({repr(reading), here, repr(rooted)}) == 3


def test_an_export_finds_the_columns_and_the_media_of_its_run(folder):
    files = find_files("data/labels.csv", reading=Reading((("answer", FIELDS),), media_root=str(folder / "data/scans")))
    stored = json.dumps(RunSettings(sources=source_settings([files])).stored()["run"])
    run = RunSettings.model_validate_json(stored)
    assert folder.name not in stored

    def first(path):
        record = next(find_files(path, run=run)[0].records())
        return record.conversation()[-1].text, str(record.fields.folder)

    lay_out(folder, {"data/a.png": B, "own/labels.csv": SHEET, "own/a.png": A, "far/labels.csv": SHEET})
    assert first("data/labels.csv") == (ANSWERS[0], "data/scans")
    assert first("own/labels.csv") == (ANSWERS[0], "own")
    run.media_roots = ["data/scans"]
    assert first("far/labels.csv") == (ANSWERS[0], "data/scans")
    lay_out(folder, {"own/b.png": A})
    with pytest.raises(UserError, match="may be those in own or in data/scans"):
        first("own/labels.csv")


def test_a_date_that_the_sheet_shows_otherwise_is_told_once(folder, caplog):
    book = openpyxl.Workbook()
    for row in (["filename", *FIELDS, "seen"], *[["a.png", date(2017, 9, 23), date(2017, 9, 23), 1, date.max]] * 2):
        book.active.append(row)
    for cell in ("C2", "C3", "E2"):
        book.active[cell].number_format = "dd/mm/yyyy"
    book.save(folder / "labels.xlsx")
    assert (
        answers(folder / "labels.xlsx", ("company", "date")) == ['{"company": "2017-09-23", "date": "2017-09-23"}'] * 2
    )
    assert len(caplog.messages) == 1 and 'the dates under "date" are read in the form 2017-09-23' in caplog.text


def test_a_name_needs_no_suffix(folder):
    lay_out(folder, {"x/113.JPG": A, "x/113.txt": "notes", "x/1.5.png": B, "x/7": B, "x/7.png": A})
    lay_out(folder, {"a.csv": "filename,answer\n113,a\n1.5,b\n7,c\n", "a.jsonl": '{"id": 113, "answer": "a"}'})
    assert shown_in("a.csv", media_root="x") == [("a", A), ("b", B), ("c", B)]
    assert shown_in("a.jsonl", media_root="x", columns={"image": "id"}) == [("a", A)]


def test_a_name_that_fits_two_files_is_refused_until_one_is_gone(folder, tiny):
    lay_out(folder, {"x/1.png": A, "x/1.jpg": B, "x/2.png": A, "a.csv": "id,answer\n1,a\n2,b\n"})

    def opened(**columns):
        made = recipe_for(tiny("idefics3"), "a.csv", "o", data={"media_root": "x", "question": "?", "columns": columns})
        return closing(prepare(made, open_model(made), on_fault=lambda _: None))

    with pytest.raises(UserError, match="no record has an image or a video"):
        opened()
    with opened(image="id") as inputs:
        assert "It may be 1.jpg or 1.png" in next(iter(inputs.train.skipped))
    Path("x/1.jpg").unlink()
    with opened(image="id") as inputs:
        assert [path for path, _ in inputs.train.stamps(0)] == ["x/1.png"]


def test_a_run_s_question_is_not_asked_of_nothing(folder):
    Path("a.csv").write_text("scan_id,total\nX51,9.40\n")
    run = RunSettings(sources=[{"columns": {"image": "filename", "answer": ("total",)}, "question": "Fields?"}])
    with pytest.raises(UserError, match="no media and no question of its own; its fields are scan_id, total"):
        next(find_files("a.csv", run=run)[0].records()).conversation()
