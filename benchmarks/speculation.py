"""What `--speculative ngram` gains and costs for one client: `python -m benchmarks.speculation MODEL`.

The clock covers the whole call, prefill included.
"""

import argparse
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.quantisation import RECORDS, read_pairs
from benchmarks.support.ratios import ratio_of
from vltrain import Engine


def race(title: str, plain: Engine, drafting: Engine, questions: Sequence[str], **sampling: Any) -> None:
    rates: dict[Engine, list[float]] = {plain: [], drafting: []}
    stats, chance, tokens, alike = drafting._service.engine.stats, random.Random(0), 0, 0
    before = stats()
    for question in questions:
        answers = {}
        for engine in chance.sample(list(rates), 2):
            began = time.perf_counter()
            (answers[engine],) = engine.chat([[{"role": "user", "content": question}]], **sampling)
            rates[engine].append(len(answers[engine].token_ids) / (time.perf_counter() - began))
        tokens, alike = tokens + len(answers[drafting].token_ids), alike + (answers[plain] == answers[drafting])
    drafted, accepted = stats().draft_tokens - before.draft_tokens, stats().accepted_tokens - before.accepted_tokens
    print(
        f"{title}: {ratio_of(rates[drafting], rates[plain])}. {tokens} tokens, {drafted} draft tokens, "
        f"{accepted} accepted; {alike} of {len(questions)} answers are the same",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--records", type=Path, default=RECORDS, help="Pairs with prompt and chosen.")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    pairs = read_pairs(options.records, 250)
    texts = [text for each in pairs if 400 < len(text := each["chosen"][0]["content"]) < 800][: options.rounds]
    questions = [each["prompt"][0]["content"] for each in pairs[: 2 * options.rounds]]
    copies = [f"Repeat the following text exactly, word for word.\n\n{' '.join(text.split())}" for text in texts]
    settings = {"kv_cache_tokens": 2048, "enable_prefix_caching": False}
    with Engine(options.model, **settings) as plain, Engine(options.model, speculative="ngram", **settings) as drafting:
        race("Warming up", plain, drafting, copies[:1], max_tokens=64, temperature=0)
        race("Copying", plain, drafting, copies, max_tokens=192, temperature=0)
        race("Open questions", plain, drafting, questions, max_tokens=64, temperature=0)
        # The penalty keeps any run of tokens from recurring.
        race("Nothing matches", plain, drafting, questions, max_tokens=48, temperature=0, repetition_penalty=2)


if __name__ == "__main__":
    main()
