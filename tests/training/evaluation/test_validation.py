"""Which validation records are measured, how long their answers may be, and what happens when one goes bad."""

import json
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from tests.support.data import said
from tests.support.models.oracle import Oracle
from tests.support.models.tiny import edited_copy
from tests.support.ranks import run_ranks
from tests.support.runs import column, recipe_for, refusal, run
from tests.support.samples import chat, noise, read_rows, write_records
from vltrain import Engine, train
from vltrain.cli.evaluate import evaluate
from vltrain.cli.generate import generate
from vltrain.training.trainer import Trainer

LONG = "".join(f"{number} " for number in range(10, 38)) + "."  # a token for each of its 85 characters
BY_HEART = {"tune": {"language": "full"}, "train": {"steps": 90, "lr": 1e-2, "adam_eps": 1e-8, "save_every": 90}}


def printed_by_eval(capsys, *arguments, **flags):
    capsys.readouterr()
    evaluate(*map(str, arguments), **flags)
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def learnt(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    data = write_records(folder / "long.jsonl", [said("Count.", LONG)])
    return run(recipe_for(tiny("qwen3"), data, folder / "run", data={"validation": data}, **BY_HEART)), data


def test_a_long_answer_is_not_cut(learnt, capsys):
    finished, data = learnt
    assert column(finished, "eval/exact_match")[-1] == 1
    assert column(finished, "eval/cut_answers")[-1] == 0
    assert printed_by_eval(capsys, finished.export, data)["eval/exact_match"] == 1


def test_cut_answers_are_counted_and_marked(learnt, tmp_path, capsys):
    finished, data = learnt
    printed = printed_by_eval(capsys, finished.export, data, output=tmp_path / "cut.jsonl", max_new_tokens=64)
    assert (printed["eval/exact_match"], printed.get("eval/cut_answers")) == (0, 1)
    generate(str(finished.export), records=data, output=tmp_path / "generated.jsonl", max_tokens=64)
    for name in ("cut", "generated"):
        assert [row["finish_reason"] for row in read_rows(tmp_path / f"{name}.jsonl")] == ["length"]
    assert read_rows(finished.folder / "generations/step-90.jsonl")[0]["finish_reason"] == "stop"


def test_any_of_a_record_s_references_has_room(learnt, tmp_path, capsys):
    data = write_records(tmp_path / "several.jsonl", [{"question": "Count.", "answers": ["1", "1", LONG]}])
    assert printed_by_eval(capsys, learnt[0].export, data)["eval/exact_match"] == 1


def test_generate_makes_room_for_the_references_in_a_file_that_an_earlier_version_began(tiny, tmp_path):
    model, target = edited_copy(tiny("llama"), tmp_path / "model", max_position_embeddings=700), tmp_path / "out.jsonl"
    letter = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("x")
    others = [token for token in range(AutoConfig.from_pretrained(model).vocab_size) if token != letter]
    (model / "generation_config.json").write_text(json.dumps({"suppress_tokens": others}))  # so it never stops
    data = write_records(tmp_path / "x.jsonl", [said("Short.", "x"), said("Long.", "x" * 600)])
    generate(str(model), records=data, output=target, max_tokens=1)
    row = {key: value for key, value in read_rows(target)[0].items() if key != "finish_reason"}
    target.write_text(json.dumps(row | {"settings": row["settings"] | {"max_tokens": 512}}) + "\n")
    generate(str(model), records=data, output=target)
    assert 600 < len(read_rows(target)[1]["answer"]) < 700


@pytest.mark.full
def test_a_thought_that_the_record_keeps_apart_comes_back_apart_on_a_template_without_thoughts(tiny, tmp_path):
    question, answer = chat(["Say hi."], "hi")
    data = write_records(tmp_path / "one.jsonl", [[question, {**answer, "reasoning_content": "so"}]])
    finished = run(recipe_for(tiny("qwen3"), data, tmp_path / "run", data={"validation": data}, **BY_HEART))
    (row,) = read_rows(finished.folder / "generations/step-90.jsonl")
    with Engine(finished.export) as engine:
        (served,) = engine.chat([[question]], max_tokens=40)
    assert (row["reasoning"], row["answer"]) == (served.reasoning, served) == ("so", "hi")
    assert column(finished, "eval/exact_match")[-1] == 1


def test_a_sample_is_shown_as_one(tiny, tmp_path, capsys):
    data = write_records(tmp_path / "sorted.jsonl", [said(f"Is {n} late?", "ny"[n >= 20]) for n in range(40)])
    settings = {"eval": {"max_records": 20, "max_new_tokens": 2}, "log": {"report": True}, "train": {"steps": 1}}
    finished = run(recipe_for(tiny("llama"), data, tmp_path / "run", data={"validation": data}, **settings))
    rows = read_rows(finished.folder / "generations/step-1.jsonl")
    assert {row["reference"] for row in rows} == {"n", "y"}
    assert "(20 of 40 records, 20 answer(s) cut" in capsys.readouterr().err
    assert (column(finished, "eval/records"), column(finished, "eval/records_total")) == ([20], [40])
    report = (finished.folder / "report.html").read_text()
    assert "20 of 40" in report and report.count(", cut at the length limit</summary>") == 20
    flags = {"max_records": 20, "max_new_tokens": 2, "output": tmp_path / "rows.jsonl"}
    printed = printed_by_eval(capsys, finished.export, data, **flags)
    assert (printed["eval/records"], printed["eval/records_total"]) == (20, 40)
    assert [row["line"] for row in read_rows(tmp_path / "rows.jsonl")] == [row["line"] for row in rows]


PICTURED = [chat([noise(30, 30, seed), "What?"], "noise" * (seed + 1)) for seed in range(4)]


def with_images_lost(recipe, losing_rank):
    """Before step 2 one image is deleted, and one is damaged. With a `losing_rank`, only that one can't read them."""
    real, images = Trainer._step, [Path(recipe.data.validation).with_name(f"held-{index}.png") for index in (0, 2)]
    read_bytes, is_lost = Path.read_bytes, []

    def step(self, current):
        if current.number == 2 and self.world.rank == losing_rank:
            is_lost.append(True)
        elif current.number == 2 and losing_rank is None and self.world.rank == 0:
            images[0].unlink()
            images[1].write_bytes(images[1].read_bytes()[:200])
        return real(self, current)

    def read(path):
        if is_lost and path in images:
            raise FileNotFoundError
        return read_bytes(path)

    with patch.object(Trainer, "_step", step), patch.object(Path, "read_bytes", read):
        try:
            return train(recipe)
        except ValueError as error:
            return str(error)


def pictured_recipe(tiny, folder, on_error, **sections):
    data, held = write_records(folder / "train.jsonl", PICTURED[:1]), write_records(folder / "held.jsonl", PICTURED)
    evaluation = {"every": 1, "max_new_tokens": 2}
    sections |= {"data": {"validation": held, "on_error": on_error}, "eval": evaluation}
    return recipe_for(tiny("idefics3"), data, folder / "run", **sections)


@pytest.mark.parametrize(
    ("ranks", "tensor", "losing_rank"),
    [(1, 1, None), *(pytest.param(*own, marks=pytest.mark.full) for own in [(2, 2, 1), (2, 1, None)])],
)
def test_a_validation_record_that_goes_bad_is_skipped(tiny, tmp_path, ranks, tensor, losing_rank):
    recipe = pictured_recipe(tiny, tmp_path, "skip", parallel={"tensor": tensor})
    finished = (
        run_ranks(ranks, with_images_lost, recipe, losing_rank)[0] if ranks > 1 else with_images_lost(recipe, None)
    )
    assert not isinstance(finished, str), finished
    assert column(finished, "eval/records") == [4, 2] and column(finished, "eval/records_total") == [4, 4]
    assert [row["line"] for row in read_rows(finished.folder / "generations/step-2.jsonl")] == [2, 4]
    skipped = (finished.folder / "skipped.txt").read_text().splitlines()
    assert [line.split(": ")[0] for line in skipped] == [f"{tmp_path}/held.jsonl:{line}" for line in (1, 3)]
    with torch.no_grad():
        expected = Oracle(finished.export).loss(PICTURED[1::2]).item()
    assert column(finished, "eval/loss")[-1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.full
def test_without_skipping_all_ranks_name_the_record(tiny, tmp_path):
    for message in run_ranks(2, with_images_lost, pictured_recipe(tiny, tmp_path, "stop"), None):
        assert "held.jsonl:1: the image" in message and "data.on_error" in message


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import sys\ndef score(answer, reference):\n    sys.exit(0)", "the metric score called sys.exit(0)"),
        ("import sys\nsys.exit()", "can't be loaded (SystemExit())"),
    ],
)
def test_a_metric_that_exits_is_an_error(tiny, tmp_path, source, message):
    (tmp_path / "own.py").write_text(source)
    data, metrics = write_records(tmp_path / "x.jsonl", [said("a", "b")]), [f"{tmp_path}/own.py:score"]
    with pytest.raises(SystemExit) as ending:
        evaluate(str(tiny("llama")), str(data), metrics, max_new_tokens=1)
    assert ending.value.code == 2
    settings = {"data": {"validation": data}, "eval": {"metrics": metrics, "max_new_tokens": 1}}
    assert message in refusal(recipe_for(tiny("llama"), data, tmp_path / "run", **settings))


def test_a_metric_that_fails_on_one_reference_has_no_value(tiny, tmp_path, capsys):
    (tmp_path / "own.py").write_text("def score(answer, reference):\n    return float(reference)")
    data = write_records(tmp_path / "x.jsonl", [{"question": "a", "answers": ["1", "nan"]}, said("b", "1")])
    printed = printed_by_eval(capsys, tiny("llama"), data, metrics=[f"{tmp_path}/own.py:score"], max_new_tokens=1)
    assert printed["eval/score"] is None


def test_a_model_that_overflows_gets_no_score(tiny, tmp_path, capsys):
    model = edited_copy(tiny("llama"), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    save_file(
        {name: tensor * 1e30 if "mlp" in name else tensor for name, tensor in tensors.items()},
        model / "model.safetensors",
    )
    with pytest.raises(SystemExit):
        evaluate(str(model), str(write_records(tmp_path / "x.jsonl", [said("a", "b")])), max_new_tokens=1)
    assert "is not finite in float32" in capsys.readouterr().err


def test_only_like_scores_have_one_fingerprint(tiny, tmp_path):
    from vltrain.checkpoint.loading import Weights
    from vltrain.training.distributed.world import ONE_PROCESS
    from vltrain.training.evaluation.evaluator import Evaluator
    from vltrain.training.starting.preparation import open_model, prepare
    from vltrain.training.tasks.sft import Supervised

    def prints(name, records=PICTURED[:2], source="0", **settings):
        (folder := tmp_path / name).mkdir()
        (folder / "own.py").write_text(f"def own(answer, reference):\n    return {source}")
        data = write_records(folder / "x.jsonl", records)
        evaluation = {"metrics": ["anls", f"{folder}/own.py:own"], "max_new_tokens": 1, **settings}
        recipe = recipe_for(tiny("idefics3"), data, folder, data={"validation": data}, eval=evaluation)
        with closing(prepare(recipe, model := open_model(recipe))) as inputs:
            evaluator = Evaluator(inputs.validation, recipe, ONE_PROCESS, None)
            evaluator(Weights(model).load(torch.float32, torch.device("cpu")), Supervised())
        return {metric: evaluator.fingerprint(metric) for metric in ("loss", "anls", "own")}

    def changed(*arguments, **settings):
        return {metric for metric, digest in prints(*arguments, **settings).items() if digest != first[metric]}

    first = prints("first")
    assert changed("moved", every=7) == set()
    assert changed("rewritten", source="1") == {"own"}
    assert changed("longer", max_new_tokens=2) == {"anls", "own"}
    assert changed("fewer", max_records=1) == first.keys()
    assert changed("repainted", [PICTURED[0], chat([noise(30, 30, 9), "What?"], "noise" * 2)]) == first.keys()
