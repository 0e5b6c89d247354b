"""JSON, patterns and tool calls. Random weights write nothing well formed unless they are held to it."""

import json
import re
import shutil

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.support.samples import chat, turn
from tests.support.server import refusal, running

HELLO = chat(["Hello"])
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["°C", "°F"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2},
        "note": {"type": "string", "maxLength": 5},
    },
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
    "required": ["unit", "days", "note"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "For some days", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '<tool_call>\n{"name": "time", "arguments": {"zone": "</tool_call>"}}\n</tool_call>'


def choices(server, **fields):
    return server.chat(HELLO, **{"temperature": 1, "seed": 0, "n": 6, "max_tokens": 400, **fields}).json()["choices"]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def test_a_schema_holds(server):
    answers = [choice["message"]["content"] for choice in choices(server, **with_schema(SCHEMA))]
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) > 1


def test_json_mode_ends_even_if_the_model_likes_white_space(server):
    ids = server.service.catalog.base.pipeline.vocabulary.ids_of
    bias = {ids(text)[0]: weight for text, weight in {" ": 60, "\n": 60, "}": 30}.items()}
    for choice in choices(server, response_format={"type": "json_object"}, logit_bias=bias):
        assert json.loads(choice["message"]["content"]) == {} and choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"json": '{"enum": [7]}'}, "7"),
        ({"choice": list(map(str, range(5000)))}, "[0-9]{1,4}"),
        ({"regex": r"\d{2}/[a-c]"}, "[0-9]{2}/[a-c]"),
        ({"choice": ['é"', "🙂"]}, 'é"|🙂'),
    ],
)
def test_patterns_and_choices(server, form, pattern):
    assert all(
        re.fullmatch(pattern, choice["message"]["content"]) for choice in choices(server, structured_outputs=form)
    )


def test_logprobs_are_those_before_the_mask(server):
    (free,), (held,) = (
        choices(server, n=1, top_logprobs=3, max_tokens=1, **form) for form in ({}, with_schema(SCHEMA))
    )
    tops = [[entry["bytes"] for entry in each["logprobs"]["content"][0]["top_logprobs"]] for each in (free, held)]
    assert tops[0] == tops[1] and held["logprobs"]["content"][0]["logprob"] < -1


@pytest.mark.parametrize(
    "fields",
    [
        with_schema({"type": "array", "uniqueItems": True}),
        with_schema({"$ref": "other.json"}),
        with_schema({"$ref": "#"}),
        with_schema({"type": "string", "minLength": 3, "maxLength": 1}),
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {"regex": "a?" * 100_000}},
        with_schema({"items": {"pattern": "a?" * 100_000}}),
        with_schema({"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}}),
    ],
)
def test_what_cannot_be_enforced_is_refused(server, fields):
    assert "can't be enforced" in refusal(server.chat(HELLO, stream=True, **fields))


@pytest.fixture(scope="module")
def qwen(tiny, reference, tmp_path_factory):
    """With Qwen2.5's published template, and its tags as tokens of their own."""
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("tools") / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    published = json.loads((reference / "published/Qwen2.5-0.5B-Instruct/tokenizer_config.json").read_text())
    tokenizer.chat_template = published["chat_template"]
    tokenizer.save_pretrained(folder)
    with running(folder) as client:
        client.tokenizer = tokenizer
        yield client


@pytest.mark.parametrize("which", ["server", "qwen"])
@pytest.mark.parametrize("choice", ["required", TOOLS[0]])
def test_a_forced_call_is_valid(request, which, choice):
    names = set()
    for reply in choices(request.getfixturevalue(which), tools=TOOLS, tool_choice=choice, parallel_tool_calls=False):
        (call,) = (each["function"] for each in reply["message"]["tool_calls"])
        jsonschema.validate(
            json.loads(call["arguments"]), SCHEMA if call["name"] == "weather" else {"maxProperties": 0}
        )
        assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
        names.add(call["name"])
    assert names == ({"weather", "time"} if choice == "required" else {"weather"})


def test_a_strict_function_is_held_to_its_schema_once_it_is_called(qwen):
    tools = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    eager = {qwen.tokenizer.convert_tokens_to_ids("<tool_call>"): 4}
    replies = choices(qwen, tools=tools, logit_bias=eager, parallel_tool_calls=False)
    calls = [call for reply in replies for call in reply["message"].get("tool_calls", ())]
    assert calls and any(reply["message"]["content"] for reply in replies)
    for call in calls:
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def test_beside_a_strict_function_added_tokens_are_free_and_a_spelled_tag_counts(qwen):
    served, ids = qwen.service.catalog.base, qwen.tokenizer.convert_tokens_to_ids
    grammar = served.compile(
        served.sampling({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]})
    )
    constraint = served.grammars.compiler.compile(grammar).copy()
    for token in ids(["a", "<|box_start|>", *"<tool_call>"]):
        assert not constraint.banned[token]
        constraint.advance(token)
    assert qwen.tokenizer.decode((~constraint.banned).nonzero()[:, 0]) == "\n"


def test_a_schema_beyond_the_grammar_binds_only_a_strict_function(server):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "string", "pattern": "^(?!x)"}}}}
    for strict, status in ((False, 200), (True, 400)):
        tools = [{"type": "function", "function": {**function, "strict": strict}}]
        assert server.chat(HELLO, tools=tools, tool_choice="required").status_code == status


def test_calls_whole_and_streamed(server, saying):
    create = {"model": "tiny", "messages": HELLO, "tools": TOOLS}
    with saying(f"One moment.\n{CALL}\n{CALL}"):
        whole = server.openai.chat.completions.create(**create).choices[0]
        deltas = [chunk.choices[0].delta for chunk in server.openai.chat.completions.create(**create, stream=True)]
        single = server.openai.chat.completions.create(**create, parallel_tool_calls=False).choices[0]
        as_text = server.openai.chat.completions.create(**create, tool_choice="none").choices[0]
    streamed = [call for delta in deltas for call in delta.tool_calls or ()]
    for calls in (whole.message.tool_calls, streamed):
        assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
            ("time", {"zone": "</tool_call>"})
        ] * 2
        assert len({call.id for call in calls}) == 2
    assert [call.index for call in streamed] == [0, 1]
    assert whole.message.content == "".join(delta.content or "" for delta in deltas) == "One moment."
    assert (whole.finish_reason, len(single.message.tool_calls)) == ("tool_calls", 1)
    assert (as_text.finish_reason, as_text.message.tool_calls) == ("stop", None)


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": arguments}}
    replies = [{"role": "tool", "tool_call_id": "1", "content": text} for text in ("9:00", "10:00")]
    return [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": None, "tool_calls": [call] * 2},
        *replies,
    ]


def test_a_template_with_tools_renders_them_as_transformers_does(qwen):
    tokens = qwen.post("/tokenize", messages=history('{"zone": "é"}'), tools=TOOLS).json()["tokens"]
    expected = qwen.tokenizer.apply_chat_template(history({"zone": "é"}), TOOLS, add_generation_prompt=True)
    assert tokens == expected["input_ids"]


def test_a_template_without_tools_gets_the_same_turns(server, qwen):
    def rendered(client):
        tokens = client.post(
            "/tokenize", messages=[turn("system", "Be brief."), *history('{"zone": "é"}')], tools=TOOLS
        )
        return client.post("/detokenize", tokens=tokens.json()["tokens"]).json()["prompt"].partition("<|im_start|>user")

    (system, _, turns), (qwen_system, _, qwen_turns) = rendered(server), rendered(qwen)
    listing = re.compile("<tools>\n.*</tools>", re.DOTALL)
    assert turns == qwen_turns and listing.search(system)[0] == listing.search(qwen_system)[0]
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
