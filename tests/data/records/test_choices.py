"""Multiple-choice tables, laid out as the well-known datasets are."""

import json

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.formats.support import records_in
from vltrain import UserError
from vltrain.data.formats.sources import find_files
from vltrain.data.records.remembered import source_settings
from vltrain.inputs.run_settings import RunSettings

COLOURS = ["red", "green", "blue"]
HOW = "Answer with the option's letter from the given choices directly."
ASKED = f"Sky?\nA. red\nB. green\nC. blue\n{HOW}"


def written(folder, rows, name="a.jsonl"):
    (folder / name).write_text("\n".join(json.dumps({"question": "Sky?", **row}) for row in rows))
    return folder / name


def talks(path, **reading):
    return [tuple(turn.text for turn in record.demonstration()) for record in records_in(path, **reading)]


def letters(folder, answers, options=COLOURS, **columns):
    path = written(folder, [{"options": options, "answer": answer} for answer in answers])
    return [answer for _, answer in talks(path, columns=columns)]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": COLOURS, "answer": "C"},
        {"choices": COLOURS, "answer": " Blue"},
        {"choices": COLOURS, "answer": 3},
        {"choices": COLOURS, "label": "(c)"},
        {"choices": COLOURS, "answers": ["blue"]},
        {"choices": COLOURS, "answer": "C. blue", "solution": "Light is scattered.", "hint": ""},
        {"choices": {"text": COLOURS, "label": ["A", "B", "C"]}, "answerKey": "C"},
        {"choices": {"text": COLOURS, "label": ["0", "1", "2"]}, "answerKey": "2"},
        {"choices": [{"label": a, "text": b} for a, b in zip("ABC", COLOURS, strict=True)], "answerKey": "C"},
        {"options": str(COLOURS), "answer": "C"},
        {"options": {"B": "green", "A": "red", "C": "blue", "D": None}, "answer": "C"},
        {"options": ["(A) red", "(B) green", "(C) blue"], "answer": "(C) blue"},
        {"A": "red", "B": "green", "C": "blue", "D": "nan", "answer": "C"},
        {"Option 1": "red", "Option 2": "green", "Option 3": "blue", "Correct answer": "blue"},
        {"opa": "red", "opb": "green", "opc": "blue", "cop": 3},
        {"question": ASKED, "choices": COLOURS, "answer": "blue"},
    ],
)
def test_every_layout_asks_alike_and_answers_with_the_letter(tmp_path, row):
    (record,) = records_in(written(tmp_path, [row]))
    assert tuple(turn.text for turn in record.demonstration()) == (ASKED, "C")
    assert set(record.unused()) <= {"solution"} and record.references() in ([], ["C"])


def test_a_sheet_has_a_column_for_each_option(tmp_path):
    (tmp_path / "a.csv").write_text("question,hint,A,B,C,answer\nSky?,,red,green,blue,C\nSum?,Add.,007,None,,a\n")
    assert talks(tmp_path / "a.csv") == [(ASKED, "C"), (f"Sum?\nAdd.\nA. 007\nB. None\n{HOW}", "A")]
    (tmp_path / "b.csv").write_text("ask,z,y,x,right\nSky?,blue,green,red,2\n")
    assert talks(tmp_path / "b.csv", columns={"question": "ask", "choices": "x,y,z", "answer_from_0": "right"}) == [
        (ASKED, "C")
    ]


def test_a_class_label_gives_the_letter(tmp_path):
    table = datasets.Dataset.from_dict({"question": ["Sky?"], "choices": [COLOURS], "answer": [2]})
    table.cast_column("answer", datasets.ClassLabel(names=list("ABC"))).to_parquet(tmp_path / "a.parquet")
    assert talks(tmp_path / "a.parquet") == [(ASKED, "C")]


def test_other_rows_show_what_an_answer_means(tmp_path):
    assert letters(tmp_path, [1, 2, 0]) == letters(tmp_path, ["2", "3", "1"]) == ["B", "C", "A"]
    assert letters(tmp_path, [2, 3, 7], ["7", "2", "3"]) == ["B", "C", "A"]
    assert letters(tmp_path, ["A", "B"], ["B", "X"]) == ["A", "B"]
    assert letters(tmp_path, ["B", "blue", "C", 1, 0]) == ["B", "C", "C", "B", "A"]
    assert letters(tmp_path, ["A,C", "BC", ["red", "green"]]) == ["A, C", "B, C", "A, B"]


@pytest.mark.parametrize(
    ("answers", "options", "columns", "message"),
    [
        ([1, 2], COLOURS, {}, r"\{answer_from_0: answer\} or \{answer_from_1: answer\}"),
        ([0, 3, 1], COLOURS, {}, "may be an index from 0 or an index from 1"),
        (["A", "B"], ["B", "A"], {}, r"\{answer_text: answer\} or \{answer_letter: answer\}"),
        ([3], COLOURS, {"answer_from_0": "answer"}, "'3' is not an index from 0 among the 3 options"),
        (["D"], COLOURS, {}, "'D' is not a letter, an index or the text"),
        (["C"], ["red", "", "blue"], {}, "option 2 is empty"),
        (["A"], "red or blue", {"choices": "options"}, "no list of options"),
    ],
)
def test_nothing_is_guessed(tmp_path, answers, options, columns, message):
    with pytest.raises(UserError, match=message):
        letters(tmp_path, answers, options, **columns)


@given(st.permutations("0123AB"), st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(0, 3))
def test_the_letter_is_right_or_the_file_is_refused(tmp_path_factory, texts, right, form):
    name, spelling = [("text", texts), ("letter", "ABCD"), ("from_0", "0123"), ("from_1", "1234")][form]
    table = tmp_path_factory.mktemp("table"), [spelling[at] for at in right], texts[:4]
    expected = ["ABCD"[at] for at in right]
    assert letters(*table, **{f"answer_{name}": "answer"}) == expected
    try:
        assert letters(*table) == expected
    except UserError as error:
        assert "Say which" in str(error)


def test_an_export_remembers_how_its_run_counted(tmp_path):
    train = written(tmp_path, [{"options": COLOURS, "answer": answer} for answer in (1, 3)])
    run = RunSettings(sources=source_settings([find_files(str(train))]))
    (file,) = find_files(str(written(tmp_path, [{"options": COLOURS, "answer": 2}], "b.jsonl")), run=run)
    assert next(file.records()).conversation()[-1].text == "B"


def test_open_questions_and_columns_that_are_named_otherwise_stay_as_they_are(tmp_path):
    assert talks(written(tmp_path, [{"options": "[]", "answer": "2"}])) == [("Sky?", "2")]
    path = written(tmp_path, [{"options": ["red"], "answer": "red"}])
    assert talks(path, columns={"input": "options"}) == [('Sky?\n["red"]', "red")]
    assert talks(path, columns={"unused": "options"}) == [("Sky?", "red")]


@pytest.mark.parametrize(
    ("media", "columns"),
    [
        ({"image_1": "a.png", "image_2": None, "image_3": "c.png"}, {"image": ("image_3", "image_2", "image_1")}),
        ({"x": "a.png", "y": "", "z": "c.png"}, {"image": ("x", "y", "z")}),
        ({"images": ["a.png", None, "c.png"]}, {}),
    ],
)
def test_mmmu_s_tags_place_their_images(tmp_path, media, columns):
    row = {"question": "Is <image 3> like", "options": "['<image 1>', '<image 3>']", "answer": "B", **media}
    (record,) = records_in(written(tmp_path, [row]), columns=columns)
    parts = [each if isinstance(each, str) else each.data.stem for each in record.demonstration()[0].parts]
    assert parts == ["Is ", "c", " like\nA. ", "a", "\nB. ", "c", f"\n{HOW}"]


@pytest.mark.parametrize("labels", [[0, 2], ["A", "C"], ["red", 3]])
def test_a_label_beside_options_serves_a_classifier_too(tmp_path, labels):
    records = records_in(written(tmp_path, [{"choices": COLOURS, "label": label} for label in labels]))
    assert [(each.demonstration()[-1].text, each.label()) for each in records] == list(zip("AC", labels, strict=True))
