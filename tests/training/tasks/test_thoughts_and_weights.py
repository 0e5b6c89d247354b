"""Answers that share a history, and weighted turns, against a plain loop over one sequence for each answer."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.data import dataset_of
from tests.support.models.oracle import Oracle
from tests.support.models.ours import pipeline_of
from tests.support.models.templates import THINKING, THINKING_VL
from tests.support.runs import FULL, assert_same_update, column, optimise, recipe_for, run, weights_of
from tests.support.samples import chat, noise, turn, write_records
from vltrain import UserError
from vltrain.checkpoint.folder import ModelFolder
from vltrain.inputs.pipeline import Pipeline
from vltrain.training.batching.example import load_example
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.evaluation.answering import question_of


def thought_out(question, thought, answer, **more):
    return [*chat(question), {**turn("assistant", answer), "reasoning_content": thought, **more}]


RECORDS = [
    [
        *thought_out([noise(50, 37, 1), "What?"], "grainy", "noise", weight=0.25),
        *thought_out(["Sure?"], "skip", "yes", weight=0),
        *thought_out(["And", noise(30, 40, 2)], "the same", "more noise"),
        *thought_out([noise(20, 20, 3)], "small", "less", weight=3),
    ],
    chat(["Say the word."], "word"),
]


def log_probabilities(oracle, template, messages, after=0):
    """Of each answer as the closing one, with its weight. The last also has the line break that follows it."""
    oracle.processor.chat_template = template
    for place, message in enumerate(messages):
        if place >= after and message["role"] == "assistant" and (weight := message.get("weight", 1)):
            start, inputs = (
                oracle.inputs(messages[:place], prompt=True).input_ids.shape[1],
                oracle.inputs(messages[: place + 1]),
            )
            logits = oracle.model(**inputs).logits[0, start - 1 : -1]
            yield weight, -F.cross_entropy(logits, inputs.input_ids[0, start:], reduction="none")


def with_template(recipe, folder, template):
    (folder / "template.jinja").write_text(template)
    recipe.chat_template = folder / "template.jinja"
    return recipe


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_the_update_is_that_of_each_answer_alone_with_its_weight(tiny, tmp_path, ranks):
    model, data = tiny("qwen2_5_vl"), write_records(tmp_path / "train.jsonl", RECORDS)
    settings = {"data": {"validation": data}, "eval": {"metrics": [], "at_start": True}, "tune": FULL}
    finished = run(with_template(recipe_for(model, data, tmp_path / "run", **settings), tmp_path, THINKING_VL), ranks)
    oracle = Oracle(model)

    def loss():
        answers = [each for messages in RECORDS for each in log_probabilities(oracle, THINKING_VL, messages)]
        return -torch.cat([weight * own[:-1] for weight, own in answers]).mean()

    losses, norms = optimise(oracle.model, loss)
    assert_same_update(finished, model, (weights_of(oracle.model), losses, norms))
    assert column(finished, "eval/loss")[-1] == pytest.approx(loss().item(), rel=1e-5)


@pytest.mark.full
def test_dpo_sums_each_side_s_answers(tiny, tmp_path):
    prompt = [*thought_out(["Hi."], "greet", "Hello."), *chat([noise(30, 20, 1), "What?"])]
    chosen = [*thought_out([], "grainy", "noise")[1:], *thought_out([noise(20, 20, 2)], "again", "more")]
    rejected = [
        *thought_out([], "grey", "fog")[1:],
        *thought_out(["Sure?"], "no", "yes"),
        *thought_out([noise(20, 30, 3)], "", "rain"),
    ]
    model = tiny("qwen2_5_vl")
    data = write_records(tmp_path / "train.jsonl", [{"prompt": prompt, "chosen": chosen, "rejected": rejected}])
    recipe = recipe_for(model, data, tmp_path / "run", task="dpo", dpo={"beta": 0.01}, tune=FULL)
    finished, oracle = run(with_template(recipe, tmp_path, THINKING_VL)), Oracle(model)

    def gap():
        totals = []
        for side in (chosen, rejected):
            *earlier, last = (own for _, own in log_probabilities(oracle, THINKING_VL, prompt + side, len(prompt)))
            totals.append(sum(own[:-1].sum() for own in earlier) + last.sum())
        return totals[0] - totals[1]

    reference = gap().detach()
    losses, norms = optimise(oracle.model, lambda: -F.logsigmoid(0.01 * (gap() - reference)))
    assert_same_update(finished, model, (weights_of(oracle.model), losses, norms))


def test_a_pair_s_rows_are_counted_by_side(tiny, tmp_path):
    chosen = [*thought_out([], "so", "a")[1:], *thought_out(["B?"], "", "b")]
    pair = {"prompt": chat(["A?"]), "chosen": chosen, "rejected": [turn("assistant", "c")]}
    pipeline = Pipeline(ModelFolder(tiny("qwen3")), chat_template=THINKING)
    micro = MicroBatch.of([load_example(dataset_of(pipeline, write_records(tmp_path / "x.jsonl", [pair]), "dpo"), 0)])
    assert [pipeline.vocabulary.decode(own.tolist(), False) for own in micro.targets.split(micro.row_counts)] == [
        "<think></think>b<|im_end|>\n<think>so</think>a<|im_end|>",
        "<think></think>c<|im_end|>\n",
    ]


def test_the_history_and_its_images_are_packed_once(tiny, tmp_path):
    pipeline = Pipeline(ModelFolder(tiny("qwen2_5_vl")), chat_template=THINKING_VL)
    data = dataset_of(pipeline, write_records(tmp_path / "train.jsonl", RECORDS))
    item, batch = data.item(0), MicroBatch.of([load_example(data, 0)]).batch
    own = [pipeline.vocabulary.decode(each.tolist(), False) for each in batch.tokens.split(batch.lengths)[1:]]
    assert own == ["<think>the same</think>more noise<|im_end|>", "<think>grainy</think>noise<|im_end|>"]
    assert len(batch.media) == 3 and len(batch.media_rows) == sum(layout.tokens for layout in item.layouts)
    assert data.lengths[0] == len(batch.tokens)
    assert MicroBatch.of([load_example(data, 1)]).weights is None


def test_cutting_keeps_the_answers_that_begin_within_the_limit(tiny, tmp_path):
    pipeline = Pipeline(ModelFolder(tiny("qwen3")), chat_template=THINKING)
    messages = [
        *thought_out(["A?"], "so", "a"),
        *thought_out(["B?"], "x" * 99, "b"),
        *thought_out(["C?" * 40], "so", "c"),
    ]
    path = write_records(tmp_path / "train.jsonl", [messages])
    data = dataset_of(pipeline, path, max_length=70, truncate=True)
    first, second = (
        pipeline.vocabulary.decode(each.tokens[each.trained].tolist(), False) for each in data.item(0).sequences
    )
    assert first.rstrip("x") == "<think>" and second == "<think>so</think>a<|im_end|>"
    assert len(data.item(0).sequences[0]) == 70 and question_of(data, 0).reference == "b"
    with pytest.raises(UserError, match=r"more than data.max_length \(130\)"):
        dataset_of(pipeline, write_records(tmp_path / "two.jsonl", [[*messages[2:4], *messages[:2]]]), max_length=130)


def test_the_pieces_of_one_turn_keep_their_weights(tiny, tmp_path):
    call = {"function": {"name": "f", "arguments": {}}}
    pieces = [
        {"role": "assistant", "content": "<think>so</think>", "loss_scale": 0},
        {"role": "assistant", "content": "so", "loss_scale": 2},
        {"role": "assistant", "content": "", "tool_calls": [call], "loss_scale": 0.5},
    ]
    pipeline = pipeline_of(tiny("qwen3"))
    (encoded,) = dataset_of(pipeline, write_records(tmp_path / "x.jsonl", [[*chat(["A?"]), *pieces]])).item(0).sequences
    found = {
        weight: pipeline.vocabulary.decode(encoded.tokens[encoded.weights == weight].tolist(), False).strip()
        for weight in set(encoded.weights[encoded.trained].tolist())
    }
    assert found == {2: "so", 0.5: '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|im_end|>'}


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_a_task_that_has_no_place_for_a_weight_refuses_it(tiny, tmp_path, task):
    pair = {
        "prompt": chat(["A?"]),
        "chosen": [{**turn("assistant", "a"), "weight": 0.5}],
        "rejected": [turn("assistant", "b")],
    }
    with pytest.raises(UserError, match=r"message 2 has the weight 0\.5"):
        dataset_of(pipeline_of(tiny("qwen3")), write_records(tmp_path / "x.jsonl", [pair]), task)
    masked = {**pair, "chosen": [{**turn("assistant", "a"), "weight": 0}]}
    with pytest.raises(UserError, match="weight is 0"):
        dataset_of(pipeline_of(tiny("qwen3")), write_records(tmp_path / "y.jsonl", [masked]), task)


def test_a_reward_model_is_not_trained_without_a_thought_that_the_template_drops(tiny, tmp_path):
    asked, answer = thought_out(["A?"], "so", "a")
    pair = {"prompt": [asked], "chosen": [answer], "rejected": [turn("assistant", "b")]}
    path, folder = write_records(tmp_path / "x.jsonl", [pair]), ModelFolder(tiny("qwen3"))
    with pytest.raises(UserError, match=r"drops part of message 2 \('so'\)"):
        dataset_of(Pipeline(folder), path, "reward")
    pipeline = Pipeline(folder, chat_template=THINKING)
    chosen, _ = dataset_of(pipeline, path, "reward").item(0).sequences
    assert "<think>so</think>a" in pipeline.vocabulary.decode(chosen.tokens.tolist(), False)
