"""What `vltrain init` proposes."""

import json
from pathlib import Path

import openpyxl
import pytest
import yaml

from tests.data.formats.support import lay_out
from tests.support.runs import column, run
from tests.support.samples import noise, read_rows
from vltrain import Recipe
from vltrain.cli.generate import generate
from vltrain.cli.init import init

FIELDS = ["company", "date", "total"]


def scans(folder, count=6, seed=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        noise(32, 32, seed + number).save(f"{folder}/s{number}.png")


def sheet(name, header="filename,company,date,total", row="s{0}.png,Café {0},0{0}/09/2017,{0}.50", count=6):
    lay_out(Path(), {name: "\n".join([header, *map(row.format, range(count))])})
    return name


@pytest.fixture
def proposed(tiny, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def proposed(data, model=None, **flags):
        Path("recipe.yaml").unlink(missing_ok=True)
        init(model or str(tiny("idefics3")), data, **flags)
        Recipe.from_file("recipe.yaml")
        return yaml.safe_load(Path("recipe.yaml").read_bytes())

    return proposed


def test_a_sheet_and_its_scans_train_and_go_on_with_no_flag(proposed, capsys, tiny):
    scans("data/2017/Belege", 10)
    header, row = "id,filename,company,date,total,notes", "r{0},s{0}.png,Café {0},0{0}/09/2017,{0}.50,seen by Ann Lee"
    first = proposed(sheet("data/labels.csv", header, row), system="Be exact.")
    assert first["data"]["columns"] == {"image": "filename", "answer": FIELDS}
    assert (first["data"]["media_root"], first["data"]["validation_split"]) == ("data/2017/Belege", 0.1)
    assert all(name in first["data"]["question"] for name in FIELDS)
    assert {"json_field_accuracy", "valid_json"} <= set(first["eval"]["metrics"])
    said = capsys.readouterr().out
    assert (
        "Left out: id (an id), notes" in said and '{"company": "Café 0", "date": "00/09/2017", "total": "0.50"}' in said
    )

    quick = ["train.batch_size=5", "eval.max_new_tokens=2", "export.check=false", "eval.metrics=[cer]"]
    finished = run(Recipe.from_file("recipe.yaml", [*quick, "tune.connector=lora"]))
    generate("runs/mine/export", records=Path("data/labels.csv"), output=Path("answers.jsonl"), max_tokens=1)
    row = json.loads(Path("answers.jsonl").read_bytes().splitlines()[0])
    assert json.loads(row["reference"]) == {"company": "Café 0", "date": "00/09/2017", "total": "0.50"}

    more = sheet("more/labels.csv", "total,filename,date,company,paid", "{0}.50,s{0}.png,today,Inn,yes", 10)
    for start in ("runs/mine/checkpoints/step-1", "runs/mine/adapter", "runs/mine"):
        second = proposed(more, start)
        assert (second["model"], second["adapter"], second["output"]) == (first["model"], start, "runs/mine-2")
        assert second["data"] == first["data"] | {"train": more} and second["eval"]["metrics"] == ["cer"]
    further = run(Recipe.from_file("recipe.yaml", [*quick, f"data.train={first['data']['train']}"]))
    assert column(further, "eval/loss")[0] == pytest.approx(column(finished, "eval/loss")[-1], rel=1e-4)

    (held_out,) = (row["line"] for row in read_rows(finished.folder / "generations/step-1.jsonl"))
    lines = Path("data/labels.csv").read_text("utf-8").splitlines()
    Path("data/seen.csv").write_text("\n".join(lines[: held_out - 1] + lines[held_out:]), "utf-8")
    assert "validation_split" not in proposed("data/seen.csv", "runs/mine")["data"]


@pytest.mark.parametrize(
    ("header", "row", "columns", "metric"),
    [
        ("Beleg;Firma;Summe", "s{0}.png;A;{0},50", {"image": "Beleg", "answer": ["Firma", "Summe"]}, "valid_json"),
        ("n,filename,plate", "{0},s{0}.png,AB {0}", {"image": "filename", "answer": "plate"}, "exact_match"),
        ("front,back,answer", "s{0}.png,s0.png,ok", {"image": ["front", "back"]}, "exact_match"),
        ("image,question,A,B,answer", "s{0}.png,Which?,x,y,0", {"answer_from_0": "answer"}, "multiple_choice"),
        ("image,question,answer", "s{0}.png,Transcribe it.,x", None, "cer"),
        (
            "filename,shop,reference,total,by,checked_by",
            "s{0}.png,A,7{0},1,,Ann van der Lee",
            {"image": "filename", "answer": ["shop", "reference", "total"]},
            "valid_json",
        ),
        (
            "filename,shop,checked_by",
            "s{0}.png,A,Ann van der Lee",
            {"image": "filename", "answer": "shop", "unused": ["checked_by"]},
            "anls",
        ),
        (
            "filename,width,height,class,xmin,ymin,xmax,ymax",
            "s{0}.png,32,32,cat,1,2,20,30",
            {"image": "filename", "answer": ["class", "xmin", "ymin", "xmax", "ymax"]},
            "box_iou",
        ),
    ],
)
def test_columns_and_metrics_follow_the_sheet(proposed, tiny, header, row, columns, metric):
    scans(".")
    flags = {"boxes": "pixels", "model": str(tiny("qwen2_5_vl"))} if metric == "box_iou" else {}
    recipe = proposed(sheet("labels.csv", header, row), **flags)
    assert recipe["data"].get("columns") == columns and metric in recipe["eval"]["metrics"]
    assert "media_root" not in recipe["data"]


def test_columns_beside_a_named_answer_are_listed(proposed, capsys):
    scans(".")
    assert "columns" not in proposed(sheet("labels.csv", "filename,company,caption,total"))["data"]
    assert "These columns are not read: company, total." in capsys.readouterr().out


def test_a_workbook_with_a_title_and_no_known_name(proposed):
    scans("x")
    book = openpyxl.Workbook()
    for row in (["Receipts", "2017"], [], ["scan", *FIELDS], *([f"s{each}.png", "A", "B", 1] for each in range(6))):
        book.active.append(row)
    book.save("labels.xlsx")
    data = proposed("labels.xlsx")["data"]
    assert (data["columns"], data["media_root"]) == ({"image": "scan", "answer": FIELDS}, "x")


def test_each_split_gets_its_own_folder_and_a_doubt_is_refused(proposed, capsys):
    scans("pictures/train")
    scans("pictures/val", seed=9)
    sheet("validation.csv")
    data = proposed(sheet("train.csv"))["data"]
    assert (data["media_root"], data["validation"]["media_root"]) == ("pictures/train", "pictures/val")
    assert "validation_split" not in data
    with pytest.raises(SystemExit):
        proposed(sheet("labels.csv"))
    assert "pictures/train or in pictures/val. Name one as --media-root" in capsys.readouterr().err


@pytest.mark.parametrize(("records", "split"), [(3, None), (4, 0.1), pytest.param(5001, 500, marks=pytest.mark.full)])
def test_the_held_out_share_suits_the_count(proposed, records, split):
    Path("a.jsonl").write_text("\n".join(json.dumps({"question": f"{n}?", "answer": "x"}) for n in range(records)))
    assert proposed("a.jsonl")["data"].get("validation_split") == split


@pytest.mark.parametrize(("name", "mark"), [("id", ","), ("Beleg", ";"), ("filename", ",")])
def test_a_column_of_names_without_suffixes_is_the_image(proposed, name, mark):
    scans("scans")
    data = proposed(sheet("labels.csv", mark.join([name, *FIELDS]), mark.join(["s{0}", "A", "B", "{0}"])))["data"]
    assert (data["columns"], data["media_root"]) == ({"image": name, "answer": FIELDS}, "scans")
