"""Reward models and DPO: against TRL, against two separate sequences, and in any layout."""

import math
from unittest.mock import patch

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import trl

from tests.support.models.oracle import Oracle, ScoreOracle
from tests.support.models.tiny import conversations_for
from tests.support.runs import (
    FULL,
    LORA,
    assert_same_update,
    column,
    optimise,
    outcome,
    recipe_for,
    refusal,
    run,
    run_each,
    train_before,
    weights_of,
    without_probes,
)
from tests.support.samples import chat, conversations, noise, pairs_of, read_rows, sides_of, turn, write_records
from vltrain import Engine
from vltrain.models.decoder import Decoder

TEXT_PAIRS = pairs_of(conversations(with_images=False))
LANGUAGE = {"language": "full"}


def trl_loss(kind, model, tokenizer, records, folder, **settings):
    """TRL's own tokenising, padding and loss, on all the records as one batch."""

    def as_text(value):
        return [{**m, "content": m["content"][0]["text"]} for m in value] if isinstance(value, list) else value

    rows = datasets.Dataset.from_list([{key: as_text(value) for key, value in record.items()} for record in records])
    common = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    reference = {"ref_model": settings.pop("ref_model")} if "ref_model" in settings else {}
    config = getattr(trl, f"{kind}Config")(str(folder), per_device_train_batch_size=64, **common, **settings)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=config, train_dataset=rows, processing_class=tokenizer, **reference
    )
    batch = next(iter(trainer.get_train_dataloader()))

    def loss():
        return trainer.compute_loss(trainer.model, dict(batch))

    loss.metrics = trainer._metrics  # a list for each name, under "train" or "eval"
    return loss


def test_the_reward_loss_and_its_gradients_are_trl_s(tiny, tmp_path):
    records = [{**pair, "margin": 0.3 * number} for number, pair in enumerate(TEXT_PAIRS)]
    data, settings = write_records(tmp_path / "train.jsonl", records), {"task": "reward", "tune": LANGUAGE}
    start = run(recipe_for(tiny("qwen2"), data, tmp_path / "still", train={"lr": 0}, **settings)).export
    finished = run(recipe_for(tiny("qwen2"), data, tmp_path / "run", reward={"center": 0.2}, **settings))
    oracle = ScoreOracle(start)
    with torch.no_grad():
        gaps = -oracle.scores(sides_of(records)).view(-1, 2).diff()
    loss = trl_loss("Reward", oracle.model, oracle.tokenizer, records, tmp_path, center_rewards_coefficient=0.2)
    losses, norms = optimise(oracle.model, loss)
    assert_same_update(finished, start, (weights_of(oracle.model), losses, norms), ScoreOracle)
    first = finished.metrics[0]
    assert [first["accuracy"], first["margin"]] == pytest.approx(
        [(gaps > 0).float().mean().item(), gaps.mean().item()], abs=1e-6
    )


@pytest.mark.full_except("full-sigmoid-0", "lora-sigmoid-0", "full-ipo-0.3", "full-hinge-0")
@pytest.mark.parametrize(("kind", "sft"), [("sigmoid", 0), ("ipo", 0), ("hinge", 0), ("sigmoid", 1), ("ipo", 0.3)])
@pytest.mark.parametrize("mode", ["full", "lora"])
def test_the_dpo_loss_its_gradients_and_its_metrics_are_trl_s(tiny, tmp_path, mode, kind, sft):
    """TRL takes the pairs as one batch, and we take each by itself."""
    beta = 0.03 if kind == "sigmoid" else 0.3
    model, data = (
        tiny("llama"),
        write_records(tmp_path / "train.jsonl", [{**each, "kind": "all"} for each in TEXT_PAIRS]),
    )
    settings = {"task": "dpo", "tune": {"language": mode}, "dpo": {"beta": beta, "loss": kind, "sft_weight": sft}}
    evaluation = {"data": {"validation": data}, "eval": {"every": 2, "at_start": False, "best": "logps/chosen"}}
    evaluation["eval"]["split_by"] = "kind"
    train, export = {"steps": 3, "micro_batch_tokens": 8}, {"checkpoint": "last"}
    finished = run(recipe_for(model, data, tmp_path / "run", train=train, export=export, **evaluation, **settings))
    oracle = Oracle(model)
    if mode == "lora":
        still = run(recipe_for(model, data, tmp_path / "still", train={"lr": 0}, **settings))
        oracle.model = peft.PeftModel.from_pretrained(oracle.model, still.adapter, is_trainable=True)
    theirs = {"beta": beta, "loss_type": [kind, "sft"], "loss_weights": [1, sft], "ref_model": Oracle(model).model}
    loss = trl_loss("DPO", oracle.model, oracle.tokenizer, TEXT_PAIRS, tmp_path, **theirs)
    losses, norms = optimise(oracle.model, loss, steps=3)
    assert losses[2] < 0.9 * losses[0]
    logged = {**loss.metrics["eval"], **loss.metrics["train"], "loss": losses}
    for name in ("loss", "rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected"):
        assert column(finished, name) == pytest.approx(logged[name], rel=1e-5, abs=1e-5)
        assert column(finished, f"eval/{name}")[0] == pytest.approx(logged[name][2], rel=1e-5, abs=1e-5)
    assert column(finished, "eval/logps/chosen/all") == column(finished, "eval/logps/chosen")
    assert_same_update(
        finished,
        model,
        (weights_of(oracle.model.merge_and_unload() if mode == "lora" else oracle.model), losses, norms),
    )


@pytest.mark.full_except("qwen3_vl")
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_a_shared_prompt_gives_the_gradients_of_two_sequences(tiny, tmp_path, name):
    records = pairs_of(conversations_for(name))
    # Whole conversations, whose images differ where their tokens don't.
    unlike = [[*chat([noise(40, 30, 5), "This?"], "a"), *chat([noise(40, 30, seed), "And?"], "b")] for seed in (6, 7)]
    data = write_records(tmp_path / "train.jsonl", [*records, dict(zip(("chosen", "rejected"), unlike, strict=True))])
    start = run(recipe_for(tiny(name), data, tmp_path / "still", task="reward", train={"lr": 0})).export
    with patch.object(Decoder, "forward", autospec=True, side_effect=Decoder.forward) as forward, without_probes():
        finished = run(recipe_for(tiny(name), data, tmp_path / "run", task="reward", tune=FULL))
    oracle, sides, batch = ScoreOracle(start), [*sides_of(records), *unlike], forward.call_args.args[1]
    apart = sum(oracle.inputs(messages)["input_ids"].numel() for messages in sides)
    assert len(batch.tokens) + sum(batch.starts) == apart and len(batch.tokens) < 0.65 * apart
    losses, norms = optimise(oracle.model, lambda: -F.logsigmoid(-oracle.scores(sides).view(-1, 2).diff()).mean())
    assert_same_update(finished, start, (weights_of(oracle.model), losses, norms), ScoreOracle)


@pytest.mark.full_except("full-two, expert")
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [{"tensor": 2}]),
        (2, [{"expert": 2, "zero": 3}]),
        pytest.param(4, [{"tensor": 2, "expert": 2, "zero": zero} for zero in (1, 2, 3)], marks=pytest.mark.full),
    ],
    ids=["two, tensor", "two, expert", "four"],
)
@pytest.mark.parametrize(
    ("task", "tune"), [("reward", LORA), ("dpo", LORA), ("dpo", FULL)], ids=["reward", "lora", "full"]
)
def test_any_layout_gives_one_process_s_update_and_metrics(tiny, tmp_path, task, tune, ranks, layouts):
    """The second step has one record, and so an empty rank."""
    model, data = (
        tiny("qwen3_vl_moe"),
        write_records(tmp_path / "train.jsonl", pairs_of(conversations(with_images=True))),
    )

    def recipe(output, lr=0.02, **layout):
        train = {
            "batch_size": 3,
            "micro_batch_tokens": 150,
            "router_aux_loss": 0.1,
            "activation_checkpointing": bool(layout),
        }
        settings = {
            "task": task,
            "tune": tune,
            "data": {"validation": data},
            "dpo": {"beta": 0.02, "sft_weight": 0.2 * (tune is FULL)} if task == "dpo" else {},
        }
        return recipe_for(model, data, tmp_path / output, train={**train, "lr": lr}, parallel=layout, **settings)

    alone, oracle = run(recipe("alone")), ScoreOracle if task == "reward" else Oracle
    start = run(recipe("still", lr=0)).export if task == "reward" else model
    for finished in run_each([recipe(str(number), **layout) for number, layout in enumerate(layouts)], ranks):
        assert_same_update(finished, start, outcome(alone, oracle), oracle)
        for key in ("eval/loss", "eval/accuracy", "eval/margin"):
            assert column(finished, key) == pytest.approx(column(alone, key), abs=1e-5)


def test_dpo_s_evaluation_turns_the_vision_adapters_on_and_off_too(tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", pairs_of(conversations(with_images=True)))
    settings = {
        "task": "dpo",
        "tune": {**LORA, "language": "frozen"},
        "data": {"validation": data},
        "eval": {"every": 1},
    }
    finished = run(recipe_for(tiny("idefics3"), data, tmp_path / "run", **settings))
    assert column(finished, "eval/loss")[0] == pytest.approx(column(finished, "loss")[1], rel=1e-5) != math.log(2)


@pytest.mark.full_except("dpo-True")
@pytest.mark.parametrize(("task", "keeps_references"), [("reward", True), ("dpo", True), ("dpo", False)])
def test_resuming(tiny, tmp_path, task, keeps_references):
    data = write_records(tmp_path / "train.jsonl", TEXT_PAIRS)
    settings = {"task": task, "tune": LANGUAGE, "train": {"steps": 4, "batch_size": 2, "save_every": 2}}
    recipes = [recipe_for(tiny("llama"), data, tmp_path / name, **settings) for name in ("run", "unbroken")]
    train_before(4, recipes[0])
    if not keeps_references:
        (tmp_path / "run/references.jsonl").unlink()
    with patch.object(Decoder, "forward", autospec=True, side_effect=Decoder.forward) as forward, without_probes():
        resumed = run(recipes[0])
    assert forward.call_count == (2 if keeps_references else 4)
    assert column(resumed, "loss") == pytest.approx(column(run(recipes[1]), "loss"), abs=1e-5)


@pytest.mark.parametrize("task", ["reward", "dpo"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Hi", "chosen": "same", "rejected": "same"}, "answers are identical"),
        (
            {"prompt": "Hi", "chosen": "x" * 80 + "a", "rejected": "x" * 80 + "b"},
            "makes the chosen and rejected answers identical",
        ),
        ({"messages": chat(["Hi"], "Hello")}, "not a pair of answers"),
        ({"opening": "Hi", "chosen": "a", "rejected": "b"}, "follow no question"),
        ({"messages": chat(["Hi"], "a"), "chosen": "a", "rejected": "b"}, "follow no question"),
        ({"prompt": "Hi", "chosen": "a", "rejected": "b", "margin": "big"}, 'the margin is "big"'),
    ],
)
def test_a_bad_pair_is_named_by_file_and_line(tiny, tmp_path, task, record, message):
    data = write_records(tmp_path / "train.jsonl", [{"prompt": "Hi", "chosen": "a", "rejected": "b"}, record])
    limits = {"max_length": 64, "too_long": "truncate"}
    found = refusal(recipe_for(tiny("llama"), data, tmp_path / "run", task=task, data=limits))
    assert found.startswith(f"{data}:2: ") and message in found


@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), pytest.param(2, {"tensor": 2}, marks=pytest.mark.full)])
def test_a_reward_model_judges_another_run_s_answers(tiny, tmp_path, ranks, layout):
    """The two are of different families, so each must prepare the images in its own way."""
    records = conversations(with_images=True)
    data, pairs = (
        write_records(tmp_path / "sft.jsonl", records),
        write_records(tmp_path / "pairs.jsonl", pairs_of(records)),
    )
    judge = run(recipe_for(tiny("qwen2_vl"), pairs, tmp_path / "judge", task="reward")).export
    settings = {"data": {"validation": data}, "parallel": layout}
    evaluation = {"reward_model": judge, "max_new_tokens": 5, "best": "reward"}
    finished = run(recipe_for(tiny("idefics3"), data, tmp_path / "run", eval=evaluation, **settings), ranks)
    rows = read_rows(finished.folder / "generations/step-2.jsonl")
    with Engine(judge) as engine:
        scores = engine.score(
            [[*m[:-1], turn("assistant", row["answer"])] for m, row in zip(records, rows, strict=True)]
        )
    assert [row["reward"] for row in rows] == pytest.approx(list(map(float, scores)), abs=1e-5)
    assert column(finished, "eval/reward") == pytest.approx([sum(map(float, scores)) / len(scores)], abs=1e-5)
    other = {"eval": {"reward_model": tiny("llama")}, "data": {"validation": data}}
    assert "is not a reward model" in refusal(recipe_for(tiny("idefics3"), data, tmp_path / "other", **other))
