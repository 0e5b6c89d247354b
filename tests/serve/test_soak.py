"""Many clients at once, some of them careless, against a server in a process of its own."""

import asyncio
import json
import random
from collections import Counter

import httpx
import psutil
import pytest

from tests.support.commands import call
from tests.support.models.adapters import tuned
from tests.support.models.oracle import Oracle
from tests.support.models.tiny import conversations_for
from tests.support.samples import chat, noise
from tests.support.server import SCRIPT, Client, eventually, image_part, on_the_wire, png, server_process

pytestmark = pytest.mark.full

NAME, CLIENTS, TOKENS = "qwen2_5_vl", 64, 24
CHAT, HELLO = "/v1/chat/completions", chat(["Hello"])
MALFORMED = [
    b'{"messages": [',
    b"\xff\xfe",
    b"[" * 999,
    *(
        json.dumps({"messages": HELLO, **fields}).encode()
        for fields in (
            {"messages": chat([image_part(png(noise(50, 50))[:900])])},
            {"messages": [{"role": "user"}], "stream": True},
            {"max_tokens": 10**9},
            {"logit_bias": {"-1": 1}},
            {"model": "missing"},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}},
        )
    ),
]


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    made = tuned(tiny(NAME), tmp_path_factory.mktemp("tuned"), 0)
    flags = "--served-model-name=tiny --kv-cache-tokens=640 --max-num-seqs=16 --max-num-batched-tokens=100"
    flags += " --max-queued-requests=50 --encoder-cache-mb=1 --enable-lora --limit-mm-per-prompt image=8,video=2"
    adapters = ["--lora-modules", f"other={made.adapter}", f"own={made.adapter}"]
    with server_process(SCRIPT, *adapters, tiny(NAME), *flags.split()) as (process, url):
        yield psutil.Process(process.pid), Client(url), {"tiny": Oracle(tiny(NAME)), "own": Oracle(made.merged)}


def good_cases(oracles):
    """Each is a body, with the tokens that transformers gives."""
    questions = [each[:-1] for each in conversations_for(NAME)]
    questions += [chat([noise(40 + seed, 50, seed), f"Picture {seed}?"]) for seed in range(12)]
    for model, oracle in oracles.items():
        for messages in questions:
            yield CHAT, {"model": model, "messages": on_the_wire(messages)}, oracle.greedy(messages, TOKENS)
        for messages in questions[:2]:
            prompt = oracle.inputs(messages, prompt=True).input_ids[0].tolist()
            yield "/v1/completions", {"model": model, "prompt": prompt}, oracle.greedy(messages, TOKENS)


async def one_request(http, chance, cases, seen):
    kind = chance.choices(["good", "malformed", "abandoned"], [8, 1, 1])[0]
    path, body, expected = chance.choice(cases)
    body = {**body, "temperature": 0, "max_tokens": TOKENS, "return_token_ids": True}
    body |= {"stream": chance.random() < 0.5, "n": chance.choice([1, 1, 2]), "cache_salt": str(chance.randrange(3))}
    if kind == "abandoned":  # with a picture that the server has never seen
        messages = on_the_wire(chat([noise(64, 64, chance.randrange(10**9))]))
        body = {"messages": messages, "stream": body["stream"], "ignore_eos": True, "max_tokens": 500}
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(chance.uniform(0.01, 1)):
                while (await http.post(CHAT, json=body)).status_code in (200, 503):
                    await asyncio.sleep(0.1)
        seen[kind] += 1
        return
    request = {"url": CHAT, "content": chance.choice(MALFORMED)} if kind == "malformed" else {"url": path, "json": body}
    while (reply := await http.post(**request)).status_code == 503:
        assert "Retry-After" in reply.headers and "queue is full" in reply.text
        seen["told to wait"] += 1
        await asyncio.sleep(0.2)
    assert reply.status_code in ((400, 404) if kind == "malformed" else (200,)), reply.text
    if kind == "good":
        events = reply.text.removesuffix("data: [DONE]\n\n").split("data: ")[1:] if body["stream"] else [reply.text]
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
        for index in range(body["n"]):
            assert [token for each in choices if each["index"] == index for token in each["token_ids"]] == expected
    seen[kind] += 1


async def crowd(url, cases, seeds, seen):
    async def client(http):
        for seed in seeds:
            await one_request(http, random.Random(seed), cases, seen)

    async with httpx.AsyncClient(
        base_url=url, timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0)
    ) as http:
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))


def test_soak(served):
    (process, client, oracles), seen, memory = served, Counter(), []
    cases = list(good_cases(oracles))
    requests, rounds = 2000, 4
    for first in range(0, requests, requests // rounds):
        asyncio.run(crowd(client.url, cases, iter(range(first, first + requests // rounds)), seen))
        eventually(client.is_idle)
        memory.append(process.memory_info().rss >> 20)
    counters = {name: client.metric(f"vllm:{name}_total") for name in ("num_preemptions", "prefix_cache_hits")}
    print(f"{seen}, {counters}; MB after each round: {memory}")
    assert seen["good"] + seen["malformed"] + seen["abandoned"] == requests and all(counters.values())
    assert memory[-1] - memory[0] < 25
    assert client.http.get("/health").status_code == 200


def test_schemathesis_finds_no_server_error(served, tmp_path):
    client = served[1]
    # Most random bodies name no model that exists, so most are steered past that check.
    (tmp_path / "steer.py").write_text(
        "import schemathesis, zlib\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    if isinstance(case.body, dict) and zlib.crc32(ascii(case.body).encode()) % 4:\n"
        "        case.body.pop('model', None)\n"
    )
    effort = "--phases=coverage,fuzzing --max-examples=150"
    flags = f"--checks=not_a_server_error --seed=0 --generation-database=none --request-timeout=120 {effort}"
    steering = {"SCHEMATHESIS_HOOKS": "steer", "PYTHONPATH": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    result = call(
        "schemathesis",
        "run",
        f"{client.url}/openapi.json",
        *flags.split(),
        "--suppress-health-check=all",
        cwd=tmp_path,
        **steering,
    )
    print(result.stdout[-600:])
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    eventually(client.is_idle)
