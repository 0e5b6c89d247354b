"""Each prompt of a call, and each choice of a prompt, draws from a stream of its own."""

import pytest

from tests.support.samples import chat, read_rows, write_records
from tests.support.server import running
from vltrain import Engine
from vltrain.cli.generate import generate

QUESTION, SEEDED = chat(["Say something."]), {"temperature": 1, "seed": 7, "max_tokens": 12}


@pytest.fixture(scope="module")
def server(tiny):
    with running(tiny("llama")) as client:
        yield client


@pytest.fixture(scope="module")
def answers(tiny):
    with Engine(tiny("llama")) as engine:
        return engine.chat([QUESTION] * 4, **SEEDED)


def test_equal_prompts_get_their_own_answers_whatever_the_batch(tiny, server, answers):
    assert len(set(answers)) == 4
    with Engine(tiny("llama"), max_num_seqs=1) as engine:
        assert engine.chat([QUESTION] * 5, **SEEDED)[:4] == answers
        assert "".join(engine.stream(QUESTION, **SEEDED)) == answers[0]
    assert server.chat(QUESTION, **SEEDED).json()["choices"][0]["message"]["content"] == answers[0]


def test_no_two_choices_of_a_list_of_prompts_share_a_stream(server):
    def texts(prompt, **fields):
        return [each["text"] for each in server.post("/v1/completions", prompt=prompt, **fields).json()["choices"]]

    found = texts(["Once"] * 3, n=3, **SEEDED)
    assert len(set(found)) == 9 and found == texts(["Once"] * 3, n=3, **SEEDED)
    assert found[:3] == [texts("Once", **SEEDED | {"seed": 7 + choice})[0] for choice in range(3)]


def test_a_resumed_file_has_the_answers_of_an_unbroken_one(tiny, tmp_path, answers):
    source, target = write_records(tmp_path / "in.jsonl", [chat(["Say something."], "No.")] * 4), tmp_path / "out.jsonl"
    for kept in (0, 2):
        target.write_bytes(b"".join(target.read_bytes().splitlines(keepends=True)[:kept]) if kept else b"")
        generate(str(tiny("llama")), records=source, output=target, **SEEDED)
        found = [row["answer"] for row in read_rows(target)]
        assert found == answers and len(set(found)) == 4
