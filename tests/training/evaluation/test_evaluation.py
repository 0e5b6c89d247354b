"""Generation during training."""

from unittest.mock import patch

import pytest
import torch

from tests.support.models.oracle import Oracle
from tests.support.models.tokenizers import CHATML
from tests.support.ranks import run_ranks
from tests.support.runs import FULL, LORA, column, recipe_for, refusal, run
from tests.support.samples import chat, conversations, read_rows, write_records
from vltrain import Engine, train

RECORDS = conversations(with_images=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "records.jsonl", RECORDS)


def with_and_without_evaluation(model, data, folder, tune, parallel):
    settings = {"tune": tune, "parallel": parallel, "media": {"feature_cache_mb": 0}}
    settings["train"] = {"steps": 3, "batch_size": 3}
    evaluation = {"data": {"validation": data}, "eval": {"every": 1, "max_new_tokens": 5}}
    plain = train(recipe_for(model, data, folder / "plain", **settings))
    return plain, train(recipe_for(model, data, folder / "evaluated", **settings, **evaluation))


@pytest.mark.full_except("qwen3_vl_moe-2-tune3-parallel3")
@pytest.mark.parametrize(
    ("name", "ranks", "tune", "parallel"),
    [
        ("idefics3", 2, LORA, {"zero": 1}),
        ("idefics3", 2, FULL, {"zero": 3}),
        ("idefics3", 2, {}, {"zero": 3}),
        ("qwen3_vl_moe", 2, FULL, {"expert": 2, "zero": 2}),
        ("qwen3_vl_moe", 4, LORA, {"tensor": 2, "expert": 2, "zero": 3}),
        pytest.param("qwen3_vl_moe", 4, FULL, {"expert": 2, "zero": 3, "offload": True}, marks=pytest.mark.full),
    ],
)
def test_evaluation_sees_the_live_weights_and_changes_nothing(tiny, data, tmp_path, name, ranks, tune, parallel):
    plain, evaluated = run_ranks(ranks, with_and_without_evaluation, tiny(name), data, tmp_path, tune, parallel)[0]
    assert column(evaluated, "loss") == column(plain, "loss")
    assert (evaluated.export / "model.safetensors").read_bytes() == (plain.export / "model.safetensors").read_bytes()

    oracle, losses = Oracle(evaluated.export), column(evaluated, "eval/loss")
    assert len(set(losses)) == 3
    with torch.no_grad():
        assert losses[-1] == pytest.approx(oracle.loss(RECORDS).item(), rel=1e-5)
    rows = read_rows(evaluated.folder / "generations/step-3.jsonl")
    with torch.no_grad():
        assert [row["loss"] for row in rows] == pytest.approx(
            [oracle.loss([each]).item() for each in RECORDS], rel=1e-5
        )
    assert [row["reference"] for row in rows] == [messages[-1]["content"][0]["text"] for messages in RECORDS]
    answers = [
        oracle.tokenizer.decode(oracle.greedy(messages[:-1], 5), skip_special_tokens=True) for messages in RECORDS
    ]
    assert [row["answer"].strip() for row in rows] == [answer.strip() for answer in answers]


def gathers_for(recipes):
    """How often ZeRO-3 gathers weights in each run."""
    counts, dist = [], torch.distributed
    with (
        patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as by_deepspeed,
        patch.object(dist, "all_gather", wraps=dist.all_gather) as by_us,
    ):
        for recipe in recipes:
            train(recipe)
            counts.append(by_deepspeed.call_count + by_us.call_count - sum(counts))
    return counts


def test_zero_3_gathers_once_however_long_the_answers(tiny, data, tmp_path):
    """With three prompts for two ranks."""
    recipes = [
        recipe_for(
            *(tiny("idefics3"), data, tmp_path / str(tokens)),
            parallel={"zero": 3},
            data={"validation": data},
            eval={"max_new_tokens": tokens, "max_records": 3},
        )
        for tokens in (2, 64)
    ]
    for short, long in run_ranks(2, gathers_for, recipes):
        assert short == long > 0
    rows = [read_rows(tmp_path / str(tokens) / "generations/step-2.jsonl") for tokens in (2, 64)]
    assert len(rows[1]) == 3
    assert max(len(row["answer"]) for row in rows[1]) > 5 * max(len(row["answer"]) for row in rows[0])


def train_in_little_memory(recipe):
    with patch("vltrain.training.assembly.free_memory", return_value=1000):
        assert "evaluation gathers" in refusal(recipe)


@pytest.mark.full_except("layout0")
@pytest.mark.parametrize("layout", [{"zero": 3}, {"expert": 2}])
def test_weights_that_would_not_fit_are_reported_before_training(tiny, data, tmp_path, layout):
    recipe = recipe_for(tiny("qwen3_vl_moe"), data, tmp_path / "run", parallel=layout, data={"validation": data})
    run_ranks(2, train_in_little_memory, recipe)
    assert not (tmp_path / "run").exists()


def test_a_rank_with_no_record_to_evaluate(tiny, data, tmp_path):
    settings = {"data": {"validation": data}, "eval": {"max_records": 1, "max_new_tokens": 4}}
    finished = run(recipe_for(tiny("idefics3"), data, tmp_path, train={"batch_size": 1}, **settings), ranks=2)
    (row,) = read_rows(finished.folder / "generations/step-2.jsonl")
    with Engine(finished.export) as engine:
        assert engine.chat([RECORDS[row["line"] - 1][:-1]], max_tokens=4, temperature=0) == [row["answer"]]


def test_a_truncated_record_is_asked_for_an_answer_that_it_kept(tiny, tmp_path):
    data = write_records(tmp_path / "long.jsonl", [[*chat(["One?"], "first"), *chat(["long " * 900], "second")]])
    settings = {"data": {"validation": data, "max_length": 64, "too_long": "truncate"}, "eval": {"max_new_tokens": 3}}
    finished = run(recipe_for(tiny("llama"), data, tmp_path / "run", **settings))
    assert [row["reference"] for row in read_rows(finished.folder / "generations/step-2.jsonl")] == ["first"]


def test_exact_match_passes_over_a_thought_that_the_template_wrote(tiny, tmp_path):
    thought = "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    (tmp_path / "template.jinja").write_text(CHATML.replace("{{ m.content }}", thought))
    data = write_records(tmp_path / "one.jsonl", [chat(["Say hi."], "hi")])
    settings = {"train": {"steps": 50, "lr": 1e-2, "adam_eps": 1e-8}, "eval": {"at_start": True}}
    recipe = recipe_for(
        tiny("qwen3"), data, tmp_path / "run", tune={"language": "full"}, data={"validation": data}, **settings
    )
    recipe.chat_template = tmp_path / "template.jinja"
    finished = run(recipe)
    assert read_rows(finished.folder / "generations/step-50.jsonl")[0]["answer"] == "hi"
    assert column(finished, "eval/exact_match") == [0, 1]
