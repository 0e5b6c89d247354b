"""`vltrain eval RUN` gives the numbers that training gave, from any working directory."""

import json
import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import pytest
from pydantic import BaseModel

import vltrain
from tests.support.runs import FULL, LORA, recipe_for, run, snapshot
from tests.support.samples import conversations, noise, pairs_of, read_rows, write_records
from vltrain import Engine, Recipe, UserError
from vltrain.cli.evaluate import evaluate
from vltrain.cli.generate import generate
from vltrain.cli.score import score

SHEET = [
    {"scan": f"{number}.png", "bin": ("glass", "paper", "glass")[number % 3], "town": "ab"[number % 2]}
    for number in range(6)
]
AS_SHEET = {"media_root": "scans", "question": "Which bin?", "system": "You sort waste."}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
PAIRS = pairs_of(conversations(True))
CASES = {
    "sft": (
        [*SHEET, {"scan": "absent.png", "bin": "tin", "town": "a"}],
        {
            "data": {**AS_SHEET, "columns": {"image": "scan", "answer": "bin"}, "on_error": "skip"},
            "eval": {"metrics": ["cer", "own.py:length"], "split_by": "town", "max_records": 4, "max_new_tokens": 3},
        },
    ),
    "classify": (
        SHEET,
        {"data": {**AS_SHEET, "columns": {"image": "scan", "label": "bin"}}, "classify": {"class_weights": "balanced"}},
    ),
    "reward": (PAIRS, {"reward": {"margin": 0.7, "center": 0.1}}),
    "dpo": (PAIRS, {"dpo": {"beta": 0.3, "loss": "ipo", "sft_weight": 0.2}}),
    "pretrain": (
        [{"text": "The tide comes in. " * 9}, {"text": "<image>A shell.", "images": ["scans/0.png"]}],
        {"data": {"max_length": 40, "too_long": "truncate"}},
    ),
}


def train_in(project, model, task, tune, top=None, **changes):
    """With relative paths, as users write them."""
    records, sections = CASES[task]
    with chdir(project):
        Path("scans").mkdir(exist_ok=True)
        for number in range(6):
            noise(40, 30, number).save(f"scans/{number}.png")
        Path("own.py").write_text("def length(answer, reference):\n    return len(answer) + len(reference)\n")
        Path("schema.json").write_text(json.dumps(SCHEMA))
        write_records(Path("data.jsonl"), records)
        own = {"data": {"validation": "data.jsonl"}, "eval": {"every": 1}, "train": {"save_every": 1}, "tune": tune}
        own["export"] = {"check": False}
        layers = (own, sections, changes)
        merged = {key: {k: v for each in layers for k, v in each.get(key, {}).items()} for one in layers for key in one}
        recipe = recipe_for(model, "data.jsonl", "runs/a", task=task, **merged)
        return vltrain.Run(run(Recipe(**recipe.model_dump(exclude_unset=True) | (top or {}))).folder.resolve())


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    @cache
    def train(task, tuning):
        return train_in(tmp_path_factory.mktemp(task), tiny("qwen2_5_vl"), task, {"lora": LORA, "full": FULL}[tuning])

    return train


def data_of(finished):
    return finished.folder.parents[1] / "data.jsonl"


def assert_as_in_training(given, finished, step=2, rel=1e-5):
    [row] = [row for row in finished.metrics if row["step"] == step and "eval/loss" in row]
    expected = {name: value for name, value in row.items() if name.startswith("eval/") and "second" not in name}
    assert given.keys() - {"records"} == expected.keys()
    for name, value in expected.items():
        assert given[name] == (value if isinstance(value, list) else pytest.approx(value, rel=rel, abs=1e-5)), name


@pytest.mark.full_except("sft-lora", "classify-full")
@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("task", CASES)
def test_a_run_and_its_checkpoint_give_the_numbers_of_training(trained, capsys, task, tuning):
    finished = trained(task, tuning)
    before = snapshot(finished.folder)
    capsys.readouterr()
    evaluate(str(finished.folder), str(data_of(finished)))
    assert_as_in_training(json.loads(capsys.readouterr().out), finished)
    assert_as_in_training(vltrain.evaluate(finished.folder / "checkpoints/step-1"), finished, step=1)
    assert snapshot(finished.folder) == before


VARIANTS = {
    "bfloat16": ("sft", LORA, {"train": {"dtype": "bfloat16"}}),
    "bfloat16-full": ("sft", FULL, {"train": {"dtype": "bfloat16"}}),
    "narrower-export": ("sft", FULL, {"export": {"dtype": "bfloat16"}}),
    "qlora": ("dpo", {"quantize": "nf4"}, {}),
    "dora": ("dpo", {"lora": {"dora": True, "rslora": True, "targets": ["q_proj", "down_proj"]}}, {}),
    "new-tokens": ("dpo", {}, {"top": {"new_tokens": ["alike", "noise"]}}),
    "new-tokens-full": ("dpo", FULL, {"top": {"new_tokens": ["alike", "noise"]}}),
    "held-out": ("classify", {}, {"data": {"validation": None, "validation_split": 2}}),
    "schema": ("sft", {}, {"eval": {"json_schema": "schema.json", "metrics": ["valid_json"], "max_new_tokens": 200}}),
}


@pytest.mark.full
@pytest.mark.parametrize("variant", VARIANTS)
def test_so_do_runs_with_other_settings(tiny, tmp_path, variant):
    task, tune, changes = VARIANTS[variant]
    finished = train_in(tmp_path, tiny("qwen2_5_vl"), task, tune, **changes)
    assert_as_in_training(given := vltrain.evaluate(finished), finished)
    assert_as_in_training(vltrain.evaluate(finished.folder / "checkpoints/step-1"), finished, step=1)
    assert given.get("eval/valid_json", 1) == 1


@pytest.mark.full_except("same")
@pytest.mark.parametrize("tokens", [[], ["alike"]], ids=["same", "more-tokens"])
def test_dpo_s_reference_has_the_starting_adapter(trained, tiny, tmp_path, tokens):
    top = {"adapter": trained("sft", "lora").folder, "new_tokens": tokens}
    finished = train_in(tmp_path, tiny("qwen2_5_vl"), "dpo", LORA, top)
    assert_as_in_training(vltrain.evaluate(finished), finished)
    assert_as_in_training(vltrain.evaluate(finished.export), finished, rel=1e-3)  # merged, and so rounded otherwise


@pytest.mark.full
def test_the_run_s_reward_model_scores_again(trained, tiny, tmp_path):
    shutil.copytree(trained("reward", "lora").export, tmp_path / "judge")
    finished = train_in(tmp_path, tiny("qwen2_5_vl"), "sft", LORA, eval={"reward_model": "judge"})
    assert_as_in_training(given := vltrain.evaluate(finished), finished)
    assert "eval/reward" in given and "eval/reward" not in vltrain.evaluate(finished, metrics="cer")


def test_other_records_are_all_measured_and_flags_come_first(trained, tmp_path):
    finished = trained("sft", "lora")
    rows = [{"scan": row["scan"], "bin": row["bin"]} for row in SHEET]  # without the column to split by
    in_root = vltrain.evaluate(finished, rows, max_new_tokens=1, report=tmp_path / "report.html")
    assert in_root["eval/records"] == 6 and "eval/length" in in_root and "eval/cer/a" not in in_root
    assert "Which bin?" in (tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="Name another --report"):
        vltrain.evaluate(finished, report=tmp_path / "report.html")

    with pytest.raises(UserError, match="is no folder that you may write to"):
        vltrain.evaluate(finished, report=tmp_path / "report.html/a.html")

    for row in rows:
        shutil.copy(data_of(finished).with_name("scans") / row["scan"], tmp_path / f"new-{row['scan']}")
    beside = write_records(tmp_path / "new.jsonl", [row | {"scan": f"new-{row['scan']}"} for row in rows])
    assert vltrain.evaluate(finished.adapter, beside, metrics=[])["eval/loss"] == pytest.approx(in_root["eval/loss"])
    other = vltrain.evaluate(finished, beside, metrics=[], system="")
    assert other["eval/loss"] != pytest.approx(in_root["eval/loss"]) and "eval/cer" not in other


@pytest.mark.full
def test_the_validation_file_has_its_own_media_root(tiny, tmp_path):
    (root := tmp_path / "far/away/scans").mkdir(parents=True)
    for number in range(6):
        noise(40, 30, 10 + number).save(root / f"{number}.png")
    (project := tmp_path / "a/b/project").mkdir(parents=True)
    validation = write_records(project.with_name("validation.jsonl"), SHEET)
    data = {"validation": {"path": validation, "media_root": root}, "media_root": tmp_path / "train"}
    (tmp_path / "train").symlink_to(project / "scans")
    finished = train_in(project, tiny("qwen2_5_vl"), "sft", LORA, data=data)
    assert_as_in_training(vltrain.evaluate(finished, validation), finished)


@pytest.mark.full
def test_a_dpo_run_is_measured_on_conversations_too(trained):
    given = vltrain.evaluate(trained("dpo", "lora"), conversations(False), max_new_tokens=1)
    assert "eval/exact_match" in given and "eval/margin" not in given


def test_only_the_user_s_own_code_is_run(trained, tmp_path, caplog, monkeypatch):
    finished = trained("sft", "lora")
    copy = shutil.copytree(finished.folder, tmp_path / "runs/a")
    with monkeypatch.context() as patched:
        patched.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # as in another container
        assert "eval/length" in vltrain.evaluate(copy, max_records=1)

    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nlength = lambda answer, reference: 1\n")
    facts = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(facts | {"directory": str(tmp_path)}))  # as if unpacked from an archive
    given = vltrain.evaluate(copy, [{"question": "a", "answer": "b"}])
    assert "eval/cer" in given and "eval/length" not in given and not (tmp_path / "ran").exists()
    assert f"give --metrics cer,{tmp_path}/own.py:length" in caplog.text

    shutil.copy(data_of(finished).with_name("own.py"), tmp_path)  # the whole project has come from another disk
    assert "eval/length" in vltrain.evaluate(copy, [{"question": "a", "answer": "b"}])


def test_generate_and_the_engine_ask_as_training_did(trained, tmp_path):
    finished = trained("sft", "lora")
    asked = read_rows(finished.folder / "generations/step-1.jsonl")
    records = [SHEET[row["line"] - 1] for row in asked]
    data, checkpoint = write_records(tmp_path / "in.jsonl", records), finished.folder / "checkpoints/step-1"
    generate(str(checkpoint), records=data, output=(output := tmp_path / "out.jsonl"), max_tokens=3)
    for key in ("prompt", "answer", "media_digests"):
        assert [row[key] for row in read_rows(output)] == [row[key] for row in asked]
    with Engine(checkpoint, max_model_len=256) as engine:
        answers = engine.chat(records, max_tokens=3, temperature=0)
        assert "".join(engine.stream(records[0], max_tokens=3, temperature=0)) == answers[0]
        parts = [{"type": "image", "image": asked[0]["media"][0]}, {"type": "text", "text": "Which bin?"}]
        with chdir(data_of(finished).parent):
            [spelt_out] = engine.chat([[{"role": "user", "content": parts}]], max_tokens=1)
    assert answers == [row["answer"] for row in asked] and answers[0].prompt_tokens == spelt_out.prompt_tokens

    whole = output.read_bytes()
    output.write_bytes(whole[: whole.index(b"\n") + 9])
    generate(str(checkpoint), records=data, output=output, max_tokens=3)
    assert output.read_bytes() == whole
    for model, flags in (
        (finished.folder, {}),
        (checkpoint, {"json_schema": data_of(finished).with_name("schema.json")}),
    ):
        with pytest.raises(SystemExit):
            generate(str(model), records=data, output=output, max_tokens=3, **flags)


def test_score_and_the_engine_score_as_training_did(trained, tmp_path):
    finished = trained("classify", "full")
    expected = read_rows(finished.folder / "generations/step-1.jsonl")
    score(str(checkpoint := finished.folder / "checkpoints/step-1"), data_of(finished), tmp_path / "out.jsonl")
    with Engine(checkpoint, max_model_len=256) as engine:
        scores = engine.score(SHEET)
    for ours, own, theirs in zip(read_rows(tmp_path / "out.jsonl"), scores, expected, strict=True):
        assert ours["logits"] == pytest.approx(theirs["logits"], abs=1e-5) == own
        assert ours["reference"] == theirs["reference"]


def test_a_schema_holds_the_answers(tiny, tmp_path):
    class Choice(BaseModel):
        a: bool

    (file := tmp_path / "schema.json").write_text(json.dumps({"name": "x", "schema": SCHEMA}), "utf-16")
    data, model = write_records(tmp_path / "in.jsonl", [{"question": "Which?", "answer": '{"a": 1}'}]), tiny("llama")
    generate(str(model), records=data, output=tmp_path / "generated.jsonl", json_schema=str(file))
    vltrain.evaluate(model, data, json_schema=SCHEMA, max_new_tokens=200, output=tmp_path / "evaluated.jsonl")
    [first], [second] = (read_rows(tmp_path / f"{name}.jsonl") for name in ("generated", "evaluated"))
    assert first["answer"] == second["answer"] and json.loads(first["answer"]) in ({"a": 1}, {"a": 2})
    with Engine(model, max_model_len=256) as engine:
        held = {"response_format": Choice, "temperature": 0}
        [whole], [cut] = (engine.chat([{"question": "?"}], **held, max_tokens=limit) for limit in (None, 2))
        *_, last = engine.stream({"question": "?"}, **held)
    assert whole.parsed == Choice(**json.loads(whole)) and cut.parsed is None and isinstance(last.parsed, Choice)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"total": "9.50"}', "no JSON schema"),
        ('{"type": "receipt"}', "no JSON schema"),
        ("{'a': 1}", "not valid JSON"),
    ],
)
def test_what_is_no_schema_is_refused(tiny, tmp_path, capsys, content, message):
    (file := tmp_path / "schema.json").write_text(content)
    with pytest.raises(SystemExit):
        generate(str(tiny("llama")), "Hello", json_schema=str(file))
    assert message in capsys.readouterr().err
