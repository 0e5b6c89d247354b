"""Other people's clients, unchanged, against real weights."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch

from tests.support.commands import call
from tests.support.models.oracle import Oracle
from tests.support.samples import chat
from tests.support.server import running

pytestmark = pytest.mark.download
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
ASK = {"model": "tiny", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}


class Capital(pydantic.BaseModel):
    city: Literal["Lyon", "Paris", "Nice"]
    is_large: bool


@pytest.fixture(scope="module")
def real():
    with running(MODEL, dtype="float32") as client:
        yield client


@pytest.fixture(scope="module")
def oracle():
    return Oracle(MODEL)


def test_chat_and_stream(real, oracle):
    expected = oracle.tokenizer.decode(oracle.greedy(chat([QUESTION]), 12), skip_special_tokens=True)
    assert real.openai.chat.completions.create(**ASK, max_completion_tokens=12).choices[0].message.content == expected
    with real.openai.chat.completions.stream(**ASK, max_tokens=12) as stream:
        assert stream.get_final_completion().choices[0].message.content == expected
    assert "Paris" in expected


def test_parse(real):
    assert (
        real.openai.chat.completions.parse(**ASK, response_format=Capital, max_tokens=60).choices[0].message.parsed.city
        == "Paris"
    )


def test_tools(real):
    tools = {"tools": [openai.pydantic_function_tool(Capital)], "parallel_tool_calls": False, "max_tokens": 80}
    with real.openai.chat.completions.stream(**ASK, **tools, tool_choice="required") as stream:
        choice = stream.get_final_completion().choices[0]
    (made,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and isinstance(made.function.parsed_arguments, Capital)
    messages = [*ASK["messages"], choice.message, {"role": "tool", "tool_call_id": made.id, "content": "Noted."}]
    reply = real.openai.chat.completions.create(
        **{**ASK, **tools, "messages": messages, "max_tokens": 4}, tool_choice="none"
    )
    assert reply.choices[0].message.content and reply.usage.prompt_tokens_details.cached_tokens > 64


def test_embeddings(real, oracle):
    (vector,) = real.openai.embeddings.create(model="tiny", input=QUESTION).data
    hidden = oracle.model.model(torch.tensor([oracle.tokenizer.encode(QUESTION)])).last_hidden_state[0, -1]
    assert vector.embedding == pytest.approx((hidden / hidden.norm()).tolist(), abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("tokenizer", ["remote", "huggingface"])
def test_lm_evaluation_harness_scores_as_it_does_with_transformers(real, tmp_path, tokenizer):
    rows = [
        {"question": f"The capital of {country} is", "label": n, "answer": city}
        for n, (country, city) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "capitals.jsonl")},
        "test_split": "train",
    }
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": [*CAPITALS.values()], "doc_to_target": "label"},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": [*".,\n!?;"], "max_gen_toks": 8},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "question", **common, **task}))

    def responses(kind, arguments):
        flags = [
            "--tasks=pick,write",
            f"--include_path={tmp_path}",
            "--log_samples",
            f"--output_path={tmp_path / kind}",
        ]
        result = call(
            "lm_eval",
            f"--model={kind}",
            f"--model_args={arguments}",
            "--batch_size=4",
            "--device=cpu",
            *flags,
            NO_PROXY="127.0.0.1",
        )
        assert result.returncode == 0, result.stderr[-3000:]
        files = (next((tmp_path / kind).rglob(f"samples_{name}_*")) for name in tasks)
        return [
            [each for line in file.read_text().splitlines() for each in json.loads(line)["filtered_resps"]]
            for file in files
        ]

    own = f"model=tiny,base_url={real.url}/v1/completions,tokenizer_backend={tokenizer},tokenizer={MODEL}"
    (picked, written), (expected, expected_text) = (
        responses("local-completions", own),
        responses("hf", f"pretrained={MODEL},dtype=float32"),
    )
    assert [float(value) for value, _ in picked] == pytest.approx([float(value) for value, _ in expected], abs=1e-3)
    assert [is_greedy for _, is_greedy in picked] == [is_greedy for _, is_greedy in expected]
    assert written == expected_text and len(picked) == 16
