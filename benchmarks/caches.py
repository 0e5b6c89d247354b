"""What the prefix cache gains on a hit, and costs on a miss: `python -m benchmarks.caches`.

Both go through the public engine, so the clock covers templating and reading the image too.
"""

import argparse
import io
import random
import time
from statistics import median, stdev
from typing import Any

import numpy as np
from PIL import Image

from vltrain import Engine

_WORDS = "river stone market winter engine garden letter bridge music harbour and the".split()
_QUESTIONS = ("What colours do you see in this picture?", "Is there any text in it, and if so, where?")


def prompts(count: int) -> list[list[dict[str, str]]]:
    chance = random.Random(0)
    words = (" ".join(chance.choices(_WORDS, k=chance.randrange(20, 200))) for _ in range(count))
    return [[{"role": "user", "content": f"Write a story with these words: {own}"}] for own in words]


def photo(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((1024, 768), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def seconds_to_first_token(engine: Engine, image: bytes, question: str) -> float:
    parts: list[dict[str, Any]] = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    began = time.perf_counter()
    engine.chat([[{"role": "user", "content": parts}]], max_tokens=1, temperature=0)
    return time.perf_counter() - began


def hits(model: str, image_tokens: int | None, rounds: int) -> None:
    with Engine(model, max_image_tokens=image_tokens) as engine:
        seconds_to_first_token(engine, photo(0), _QUESTIONS[0])  # warms up
        images = map(photo, range(1, rounds + 1))
        times = [[seconds_to_first_token(engine, image, question) for question in _QUESTIONS] for image in images]
    first, second = map(median, zip(*times, strict=True))
    print(
        f"max_image_tokens {image_tokens or 'as published'}: first question {first:.3f} s, second {second:.3f} s "
        f"({first / second:.1f} times sooner; medians of {rounds} images)"
    )


def misses(model: str, rounds: int, clients: int, tokens: int) -> None:
    pool = {"kv_cache_tokens": 4096}  # soon full, so that evicting is part of the cost
    with Engine(model, **pool) as cached, Engine(model, enable_prefix_caching=False, **pool) as plain:
        ratios, chance = [], random.Random(0)
        for number, question in enumerate(prompts(rounds + 1)):
            # A system turn of its own, so that no two prompts begin alike.
            group = [[{"role": "system", "content": f"{client} {number}"}, *question] for client in range(clients)]
            seconds = {}
            for engine in chance.sample([cached, plain], 2):
                began = time.perf_counter()
                answers = engine.chat(group, max_tokens=tokens, temperature=0, ignore_eos=True)
                seconds[engine] = time.perf_counter() - began
                assert not any(answer.cached_tokens for answer in answers)
            ratios += [seconds[cached] / seconds[plain]] if number else []  # the first round warms up
    print(
        f"nothing hits: the cache costs {median(ratios) - 1:+.2%} (median of {rounds} paired rounds; standard error "
        f"{stdev(ratios) / len(ratios) ** 0.5:.2%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--text-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=150)
    options = parser.parse_args()
    hits(options.vision_model, 64, rounds=7)
    hits(options.vision_model, None, rounds=3)
    misses(options.text_model, options.rounds, clients=2, tokens=16)


if __name__ == "__main__":
    main()
