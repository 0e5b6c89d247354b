"""`vltrain serve` beside any OpenAI-compatible server: `python -m benchmarks.serving MODEL RECORDS --peer URL`.

Start the peer yourself, on the same model. Flags that this script doesn't know go to `vltrain serve`. Each client asks
its next question when its last is answered. In a round both servers get the same questions, which neither has seen,
and write the same number of greedy tokens. The rate is output tokens per second, prefill included.
"""

import argparse
import asyncio
import base64
import json
import mimetypes
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import httpx

from benchmarks.support.ceilings import ceilings
from benchmarks.support.ratios import ratio_of

Messages = list[dict[str, Any]]


class Round(NamedTuple):
    rate: float
    prompt_tokens: float  # for each question


def questions(path: Path) -> Iterator[Messages]:
    """The records' prompts. Of those about one image, only the first."""
    seen = set()
    for record in map(json.loads, path.read_text("utf-8").splitlines()):
        if "images" not in record:
            yield record.get("prompt") or record["messages"][:-1]
        elif (name := record["images"][0]) not in seen:
            seen.add(name)
            content = base64.b64encode((path.parent / name).read_bytes()).decode()
            url = f"data:{mimetypes.guess_type(name)[0]};base64,{content}"
            text = record["messages"][0]["content"].removeprefix("<image>")
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
            yield [{"role": "user", "content": parts}]


async def race(url: str, work: Sequence[Messages], clients: int, tokens: int) -> Round:
    waiting, usages = list(reversed(work)), []
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        model = (await http.get("/models")).raise_for_status().json()["data"][0]["id"]
        settings = {"model": model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}

        async def client() -> None:
            while waiting:
                reply = await http.post("/chat/completions", json={"messages": waiting.pop(), **settings})
                usages.append(reply.raise_for_status().json()["usage"])

        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        seconds = time.perf_counter() - began
    if any(usage["completion_tokens"] != tokens for usage in usages):
        raise SystemExit(f"{url} wrote other than {tokens} tokens, so the work differs. Does it take ignore_eos?")
    return Round(len(work) * tokens / seconds, sum(usage["prompt_tokens"] for usage in usages) / len(work))


@contextmanager
def our_server(model: str, flags: Sequence[str]) -> Iterator[str]:
    """Gives the API's base URL, once it answers."""
    command = [sys.executable, "-m", "vltrain.cli", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            log = ""
            while not (found := re.search(r"at (http://\S+/v1)", log)):
                if not (line := process.stderr.readline()):
                    raise SystemExit(f"The server did not start:\n{log}")
                log += line
            threading.Thread(target=process.stderr.read, daemon=True).start()  # a full pipe would stall it
            httpx.get(f"{found[1]}/models", trust_env=False).raise_for_status()
            yield found[1]
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("records", type=Path, help="JSON Lines, as for training")
    parser.add_argument("--peer", action="append", default=[], help="a base URL that ends in /v1; may be repeated")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    unasked = questions(options.records)

    def take(count: int) -> list[Messages]:
        if len(work := list(islice(unasked, count))) < count:
            raise SystemExit(f"{options.records} has too few questions. Ask for fewer rounds or clients.")
        return work

    with our_server(options.model, flags) as ours:
        sides, warm_up = [*options.peer, ours], take(1)
        for url in sides:
            asyncio.run(race(url, warm_up, 1, 4))
        for clients in options.clients:
            rounds: dict[str, list[Round]] = {url: [] for url in sides}
            for number in range(options.rounds):
                work = take(max(4, clients))
                for url in sides[:: -1 if number % 2 else 1]:  # taking turns evens out a machine's changing speed
                    rounds[url].append(asyncio.run(race(url, work, clients, options.tokens)))
            for url, own in rounds.items():
                rate, prompt = median(each.rate for each in own), fmean(each.prompt_tokens for each in own)
                line = f"{rate:.1f} tokens/s, {prompt:.0f} tokens in a prompt"
                if url != ours:
                    line += f"; vltrain: {ratio_of([each.rate for each in rounds[ours]], [each.rate for each in own])}"
                print(f"{clients:>3} client(s), {'vltrain' if url == ours else url}: {line}", flush=True)
    print(f"Ceilings: {ceilings()}")


if __name__ == "__main__":
    main()
