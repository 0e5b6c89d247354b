"""Quotes, rows of totals, numbers in labels, and encodings."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.formats.support import answers_in, lay_out, records_in, rows_in
from vltrain import Recipe, UserError
from vltrain.cli.generate import generate
from vltrain.cli.init import init
from vltrain.data.formats.sources import find_files
from vltrain.data.records.labels import infer_labels
from vltrain.data.records.literals import python_literal, written_number
from vltrain.data.records.reading import Reading
from vltrain.training.recipe.sources import data_files


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.mark.parametrize(
    "answers",
    [['"', "red", '5"'], ['"', '5"'], ['"A" or B', "C"], ['"Twas', "brillig"], ['"Hi"', 'a 5" nail'], ["a", '"']],
)
def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path, answers):
    path = lay_out(tmp_path, {"x.tsv": "question\tanswer\n" + "".join(f"Q\t{each}\n" for each in answers)}) / "x.tsv"
    assert answers_in(path) == answers == list(pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE)["answer"])


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("answers", [['"', "red", '5"'], ["two\nlines", "a\tb"], ["def f():\n\treturn 1"], ['"Hi"']])
def test_a_tsv_as_pandas_quotes_it(tmp_path, answers, quoting):
    pd.DataFrame({"question": "Q", "answer": answers}).to_csv(
        tmp_path / "x.tsv", sep="\t", quoting=quoting, index=False
    )
    assert answers_in(tmp_path / "x.tsv") == answers


@given(st.lists(st.tuples(*[st.text('ab" ', min_size=1, max_size=4).filter(str.strip)] * 2), max_size=4))
def test_no_quote_joins_the_rows_of_a_tsv(scratch, rows):
    lines = ["question\tanswer", 'Size?\t5"', *("\t".join(f"{cell}." for cell in row) for row in rows)]
    found = rows_in(lay_out(scratch, {"x.tsv": "\n".join(lines)}) / "x.tsv")
    if not any(cell.startswith('"') and '""' in cell[1:] for row in rows for cell in row):
        assert ["\t".join(row.values()) for row in found] == lines[1:]


def test_a_lone_quote_in_a_csv_joins_no_rows_in_silence(tmp_path):
    (fault,) = rows_in(lay_out(tmp_path, {"x.csv": 'question,answer\nSign?,"\nColour?,red\nSize?,5"\n'}))
    assert 'a lone " joins it with the rows up to line 4' in fault
    answers = ["\nHello, world\nBye, now", "\n1,200"]
    pd.DataFrame({"question": "Q", "answer": answers}).to_csv(tmp_path / "x.csv", index=False)
    assert answers_in(tmp_path) == answers
    (fault,) = rows_in(lay_out(tmp_path, {"x.tsv": 'question\tanswer\tnote\nA\t"\nB\tb\nC\t5"\n'}) / "x.tsv")
    assert 'a lone " joins' in fault


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("question,answer\nA,9.40\nB,1.10\nTotal,10.50\n", 2),
        ("question;answer\nA;9,40\nB;1,10\nSumme:;10,50\n", 2),
        ("text,label\nTea,1\nTax,2\nTOTAL,3\nCash,0\n", 4),
        ("image,answer\na.png,9.40\nb.png,none\nGrand total,9.40\n", 2),
        ("id,question,answer\n1,A,x\n2,B,y\nTOTAL,,\n", 2),
        ("question,answer\nA,9.40\nB,1.10\nTotal,3\n", 3),
        ("question,answer\nTotal,1\nTotal,1\nTotal,7\n", 3),
        ("question,answer,image\nNet,8,a.png\nTax,1,a.png\nTotal,9,a.png\n", 3),
    ],
)
def test_a_row_of_totals_is_told_from_a_question_about_one(tmp_path, text, count):
    assert len(rows_in(lay_out(tmp_path, {"x.csv": text}))) == count


def test_a_label_with_grouped_digits_is_a_number_and_an_answer_as_typed(tmp_path):
    lay_out(tmp_path, {"x.csv": 'text,label\nA,3.5\nB,"1,200.5"\nC,4.25\n'})
    assert infer_labels(find_files(str(tmp_path)), None, None).head.problem == "regression"
    assert [record.label() for record in records_in(tmp_path)] == [3.5, 1200.5, 4.25]
    assert records_in(tmp_path)[1].conversation(label_answers=True)[-1].text == "1,200.5"


def test_only_a_number_with_one_reading_is_read():
    assert {written_number(text) for text in ("1,200.5", "1.200,5", "1 200,5", "1'200.5", "+1200.5")} == {1200.5}
    assert {written_number(text) for text in ("(4.25)", "4.25-", "\u22124.25", "-\uff14.25")} == {-4.25}
    for text in ("1,200", "1,2.5", "007", "1 200", "+1", "(1)", "1.10"):
        assert written_number(text) == text


def test_one_slip_makes_no_classes_of_measurements(tmp_path):
    lay_out(tmp_path, {"x.csv": "```csv\ntext,label\nA,3.5\nB,n/a\nC,4.25\n```"})
    assert [row["label"] for row in rows_in(tmp_path)] == [3.5, "n/a", 4.25]


def test_a_cell_as_numpy_prints_it_is_a_list(tmp_path):
    """Such a table comes of `Dataset.to_csv`."""
    messages = [{"role": "user", "content": np.array([{"type": "text", "text": "it's"}])}, {"role": "assistant"}]
    cells = {"answers": ["red", "red", "blue"], "label": [1, 0, 1], "messages": messages}
    pd.DataFrame({name: [np.array(cell)] for name, cell in cells.items()}).to_csv(tmp_path / "x.csv", index=False)
    messages[0]["content"] = messages[0]["content"].tolist()
    assert "['red' 'red' 'blue'],[1 0 1]" in (tmp_path / "x.csv").read_text()
    assert records_in(tmp_path)[0].fields == cells


@given(
    st.lists(st.text("a '\"\\\n,[é", max_size=30), max_size=9)
    | st.lists(st.lists(st.integers(-99, 99), min_size=2, max_size=2), max_size=3)
    | st.lists(st.sampled_from([0.5, -1.0, 20.25]), max_size=30)
)
def test_whatever_numpy_or_python_prints_comes_back(items):
    for text in (str(np.array(items)), str(items), str(list(np.array(items))), repr({"a": np.array(items)})[6:-1]):
        if text.startswith("["):
            assert python_literal(text) == items


def test_what_is_no_list_stays_text_and_a_shortened_list_is_refused():
    for text in ("[10 - 20]", "[red blue]", "[1, 2, 3, ..., 7, 8, 9]", "[a] or [b]", "[]]", "[007 12]"):
        assert python_literal(text) == text
    with pytest.raises(UserError, match="numpy has shortened"):
        python_literal(str(np.arange(2000)))


def test_an_encoding_is_for_the_files_that_are_not_unicode(tmp_path):
    text = "question,Réponse\nPrix ?,5 € café\n"
    names = ("cp1252", "utf-8", "utf-16", "gb18030")
    lay_out(tmp_path, {f"{name}.csv": text.encode(name) for name in names})
    sources = [
        *(str(tmp_path / f"{name}.csv") for name in names[:3]),
        {"path": f"{tmp_path}/gb*", "encoding": names[3]},
    ]
    data = {"train": sources, "columns": {"answer": "Réponse"}}
    files = data_files(Recipe(model="none", output="none", data={**data, "encoding": "cp1252"}), "train")
    assert [record.fields["answer"] for file in files for record in file.records()] == ["5 € café"] * 4
    with pytest.raises(UserError, match=r"cp1252.csv:1: .* not UTF-8.* data.encoding or --encoding"):
        rows_in(tmp_path / "cp1252.csv", columns=data["columns"])
    with pytest.raises(ValueError, match="'ansi' is no text encoding"):
        Recipe(model="none", output="none", data={**data, "encoding": "ansi"})


@pytest.mark.full
def test_init_writes_the_encoding_and_finds_the_held_out_sheet(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, {"train.csv": "question,answer\nQ,café".encode("cp1252")}))
    with pd.ExcelWriter("x.xlsx") as book:
        for name in ("train", "test"):
            pd.DataFrame({"question": ["Q"], "answer": name}).to_excel(book, sheet_name=name, index=False)
    init(str(tiny("idefics3")), "train.csv", tmp_path / "a.yaml", encoding="cp1252")
    init(str(tiny("idefics3")), "x.xlsx", tmp_path / "b.yaml")
    assert Recipe.from_file("a.yaml").data.encoding == "cp1252"
    assert Recipe.from_file("b.yaml").data.validation == "x.xlsx"


def test_json_has_an_encoding_too_and_the_refusal_names_the_key(tmp_path):
    lay_out(tmp_path, {"x.jsonl": '{"question": "Q", "answer": "café"}'.encode("cp1252")})
    assert answers_in(tmp_path, encoding="cp1252") == ["café"]
    with pytest.raises(UserError, match=r"not UTF-8.* data.encoding"):
        answers_in(tmp_path)


def test_an_unset_encoding_leaves_stored_digests_alone():
    assert repr(Reading(question="Q")) == "Reading(columns=(), tags=(), question='Q', boxes=None)"
    assert "cp1252" in repr(Reading(encoding="cp1252"))


@pytest.mark.full
def test_generate_takes_an_encoding(tiny, tmp_path):
    lay_out(tmp_path, {"x.csv": "question,answer\nQ,café".encode("cp1252")})
    generate(str(tiny("llama")), records=tmp_path / "x.csv", output=tmp_path / "y", max_tokens=1, encoding="cp1252")
    assert json.loads((tmp_path / "y").read_text())["reference"] == "café"
