"""Greedy generation in vltrain's engine and in transformers: `python -m benchmarks.generation`.

Both get the same seeded prompts of uneven length, in groups of as many as there are clients, and write a fixed
number of tokens for each. The clock covers templating, prefill and decoding.
"""

import argparse
import random
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from vltrain import Engine
from vltrain.platform.device import DTYPES, choose_dtype, claim_device, dtype_name

Messages = list[dict[str, str]]
Generate = Callable[[list[Messages]], list[list[int]]]

_WORDS = (
    "river",
    "stone",
    "market",
    "winter",
    "engine",
    "garden",
    "letter",
    "bridge",
    "music",
    "harbour",
    "and",
    "the",
)


def prompts(count: int) -> list[Messages]:
    chance = random.Random(0)
    words = (" ".join(chance.choices(_WORDS, k=chance.randrange(20, 200))) for _ in range(count))
    return [[{"role": "user", "content": f"Write a story with these words: {own}"}] for own in words]


def transformers_side(name: str, dtype: torch.dtype, device: torch.device, tokens: int) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")

    def generate(group: list[Messages]) -> list[list[int]]:
        inputs = tokenizer.apply_chat_template(group, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**inputs.to(device), max_new_tokens=tokens, do_sample=False, eos_token_id=None)
        return output[:, inputs["input_ids"].shape[1] :].tolist()

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    device = claim_device()
    dtype = DTYPES[choose_dtype("auto", torch.bfloat16, device).name]
    peer = transformers_side(options.model, dtype, device, options.tokens)
    with Engine(options.model, dtype=dtype_name(dtype)) as engine:

        def ours(group: list[Messages]) -> list[list[int]]:
            answers = engine.chat(group, max_tokens=options.tokens, temperature=0, ignore_eos=True)
            return [answer.token_ids for answer in answers]

        for generate in (peer, ours):
            generate(prompts(1))  # warms up
        for clients in options.clients:
            work = prompts(max(4, 2 * clients))
            seconds, answers = [0.0, 0.0], list[list[list[int]]]([[], []])
            for start in range(0, len(work), clients):  # alternating evens out a machine's changing speed
                for side, generate in enumerate((peer, ours)):
                    began = time.perf_counter()
                    answers[side] += generate(work[start : start + clients])
                    seconds[side] += time.perf_counter() - began
            theirs, our = (sum(map(len, own)) / spent for own, spent in zip(answers, seconds, strict=True))
            print(
                f"{clients:>3} client(s), {dtype_name(dtype)}: transformers {theirs:.1f} tokens/s, vltrain {our:.1f} "
                f"({our / theirs:.2f} times); {sum(map(list.__eq__, *answers))} of {len(work)} answers equal"
            )


if __name__ == "__main__":
    main()
