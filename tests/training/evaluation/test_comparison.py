"""What the metrics see of a response."""

import json
from unittest.mock import patch

import pytest

from tests.support.samples import read_rows, write_records
from tests.support.thinking import QWEN_TAGS, trying, with_template
from vltrain.cli.evaluate import evaluate
from vltrain.cli.generate import generate
from vltrain.inputs.response_format import GEMMA4_CALL, XML_CALL, ResponseFormat
from vltrain.training.evaluation.answer_metrics import json_field_accuracy
from vltrain.training.evaluation.comparison import read_answer, read_reference
from vltrain.training.report.cards import without_thought
from vltrain.training.report.rows import answer_of, reference_of

PLAIN, XML, GEMMA = ResponseFormat(), ResponseFormat(call=XML_CALL), ResponseFormat(call=GEMMA4_CALL)
PAY = '<tool_call>\n{"name": "pay", "arguments": {"to": "7", "sum": 9}}\n</tool_call>'
XML_PAY = "<tool_call><function=pay><parameter=sum>9</parameter><parameter=to>7</parameter></function></tool_call>"


@pytest.mark.parametrize(
    ("response", "answer", "reference", "are_equal"),
    [
        (PLAIN, "my working</think>12", "12", True),
        (PLAIN, "<think>mine</think> 12", "<think>\nanother\n</think>\n\n12", True),
        (PLAIN, "<think>12", "12", False),
        (PLAIN, "Use <think> and </think>.", "Shun <think> and </think>.", False),
        (PLAIN, '<tool_call>{"arguments":{"sum":9.0,"to":"7"},"name":"pay"}</tool_call>', PAY, True),
        (PLAIN, PAY.replace('"7"', "7"), PAY, False),
        (PLAIN, f"<think>{PAY}</think>", PAY, False),
        (XML, XML_PAY, PAY, True),
        (XML, XML_PAY.replace("9", "90"), PAY, False),
        (XML, XML_PAY, XML_PAY.replace(">9", ">\n9"), True),
        (GEMMA, '<|tool_call>call:pay{sum:9,to:<|"|>7<|"|>}<tool_call|>', PAY, True),
    ],
)
def test_by_hand(response, answer, reference, are_equal):
    assert (read_answer(answer, response).compared == read_reference(reference, response).compared) == are_equal


def test_the_fields_of_every_call_count():
    assert json_field_accuracy(PAY + PAY.replace("9", "90"), PAY + PAY) == 5 / 6


def test_the_report_shows_no_thought():
    row = {"answer": "<think>mine</think>12", "reference": "another</think>13"}
    assert (without_thought(answer_of(row)), without_thought(reference_of(row))) == ("12", "13")


def answered(**message):
    return [{"role": "user", "content": "How much?"}, {"role": "assistant", **message}]


@pytest.fixture(scope="module")
def model(tiny, reference, tmp_path_factory):
    return with_template(tiny("llama"), tmp_path_factory.mktemp("thinker"), reference, "Qwen3.5-35B-A3B", QWEN_TAGS)


def test_metrics_and_files_have_the_answer_apart_from_the_thought(model, tmp_path):
    (tmp_path / "own.py").write_text("def seen(answer, reference, reasoning):\n    return len(answer + reasoning)\n")
    messages = [{"content": "12"}, {"content": "<think>\nOther working\n</think>\n\n12"}, {"content": "13"}]
    data = write_records(tmp_path / "x.jsonl", [answered(**each) for each in messages])
    with trying(model, "my working</think>12"):
        evaluate(str(model), str(data), ["exact_match", f"{tmp_path}/own.py:seen"], output=tmp_path / "rows.jsonl")
        generate(str(model), records=data, output=tmp_path / "answers.jsonl")
    rows, expected = read_rows(tmp_path / "rows.jsonl"), [("my working", "12", each) for each in ("12", "12", "13")]
    assert [row["metrics"] for row in rows] == [{"exact_match": score, "seen": 12} for score in (1, 1, 0)]
    for each in (rows, read_rows(tmp_path / "answers.jsonl")):
        assert [(row["reasoning"], row["answer"], row["reference"]) for row in each] == expected


@pytest.mark.full
def test_a_long_thought_has_room_and_the_judge_gets_the_call_without_it(model, tmp_path, capsys):
    call = {"type": "function", "function": {"name": "pay", "arguments": {"sum": 9, "to": "7"}}}
    tools = [{"name": "pay", "parameters": {"properties": {"to": {"type": "string"}, "sum": {"type": "integer"}}}}]
    messages = answered(content="", reasoning_content="x" * 1300, tool_calls=[call])
    (data := tmp_path / "x.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))
    with (
        trying(model, f"{'y' * 1300}</think>{XML_PAY}"),
        patch("vltrain.training.evaluation.settings.open_judge"),
        patch("vltrain.training.evaluation.answer_scores.Judge") as judge,
    ):
        judge().max_length, judge().return_value = 9999, {0: 1.0}
        evaluate(str(model), str(data), ["exact_match", "reward"], reward_model="judge")
    assert json.loads(capsys.readouterr().out)["eval/exact_match"] == 1
    turn = judge().call_args.args[0][0][2]
    assert (turn.text, turn.fields) == ("", {"tool_calls": [call]})
