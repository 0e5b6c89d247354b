"""The trainer's evaluation beside transformers' `generate`: `python -m benchmarks.evaluation recipe.yaml`.

Both answer the first validation records greedily, in the recipe's dtype and with its limit on new tokens. transformers
takes batches of eight. The trainer's clock also covers the validation loss, which the peer doesn't compute. The records
are divided among the rounds, each image with all of its questions, and each round starts with empty caches.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.support.ceilings import ceilings, seconds_of
from benchmarks.support.ratios import ratio_of
from vltrain import Recipe
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.models.media_encoder import FeatureCache
from vltrain.platform.device import DTYPES, choose_dtype, claim_device
from vltrain.platform.host import reuse_freed_memory
from vltrain.training.distributed.world import ONE_PROCESS
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.starting.preparation import prepare
from vltrain.training.tasks.sft import Supervised

BATCH = 8
Record = dict[str, Any]


def divided(path: Path, count: int, rounds: int) -> list[list[Record]]:
    """Whole images' questions, `count` in all, in the file's order within each round."""
    records = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    by_image = defaultdict(list)
    for index, record in enumerate(records):
        record["images"] = [str(path.parent.resolve() / record["images"][0])]
        by_image[record["images"][0]].append(index)
    kept = [index for indices in by_image.values() for index in indices][:count]
    round_of = {image: number % rounds for number, image in enumerate(by_image)}
    return [[records[i] for i in sorted(kept) if round_of[records[i]["images"][0]] == own] for own in range(rounds)]


def transformers_side(recipe: Recipe, dtype: torch.dtype) -> Callable[[list[Record]], list[str]]:
    if recipe.media.max_image_tokens != 64:
        raise SystemExit("The transformers side is set up only for SmolVLM with max_image_tokens: 64.")
    if recipe.eval.max_new_tokens == "auto":
        raise SystemExit("Both sides need the same limit on an answer: set eval.max_new_tokens.")
    model = AutoModelForImageTextToText.from_pretrained(recipe.model, dtype=dtype).to(claim_device())
    processor = AutoProcessor.from_pretrained(recipe.model, do_image_splitting=False, size={"longest_edge": 512})
    processor.tokenizer.padding_side = "left"

    def question(record: Record) -> list[Record]:
        text = record["messages"][0]["content"].removeprefix("<image>")
        return [
            {
                "role": "user",
                "content": [{"type": "image", "image": record["images"][0]}, {"type": "text", "text": text}],
            }
        ]

    def answers(records: list[Record]) -> list[str]:
        texts = []
        for start in range(0, len(records), BATCH):
            inputs = processor.apply_chat_template(
                list(map(question, records[start : start + BATCH])),
                **dict.fromkeys(("add_generation_prompt", "tokenize", "return_dict"), True),
                return_tensors="pt",
                processor_kwargs={"padding": True},
            ).to(model.device, dtype)
            output = model.generate(**inputs, max_new_tokens=recipe.eval.max_new_tokens, do_sample=False)
            texts += processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return texts

    return answers


def our_side(recipe: Recipe, dtype: torch.dtype, scratch: Path) -> Callable[[list[Record]], list[str]]:
    folder = ModelFolder(recipe.model)
    model = Weights(folder).load(dtype, claim_device())

    def answers(records: list[Record]) -> list[str]:
        (path := scratch / "records.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records), "utf-8")
        recipe.data.train = recipe.data.validation = str(path)
        held_out = prepare(recipe, folder).validation
        assert held_out and len(held_out) == len(records)
        evaluation = Evaluator(held_out, recipe, ONE_PROCESS, FeatureCache())(model, Supervised())
        return [row["answer"] for row in evaluation.rows]

    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--records", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    recipe = Recipe.from_file(options.recipe, options.overrides)
    dtype = choose_dtype(recipe.train.dtype, torch.bfloat16, claim_device()).name
    reuse_freed_memory()  # as the trainer does; here the peer gains from it too
    rounds = divided(Path(str(recipe.data.validation)), options.records, options.rounds)
    with tempfile.TemporaryDirectory() as scratch:
        sides = transformers_side(recipe, DTYPES[dtype]), our_side(recipe, DTYPES[dtype], Path(scratch))
        answers: tuple[list[str], ...] = ([], [])
        rates: tuple[list[float], ...] = ([], [])

        def answer(side: int, records: list[Record]) -> None:
            answers[side].extend(text.strip() for text in sides[side](records))

        for side in sides:
            side(rounds[0][:1])  # warms up
        for records in rounds:
            for number in (0, 1):
                rates[number].append(len(records) / seconds_of(partial(answer, number, records)))
            print(
                f"{len(records)} questions: transformers {rates[0][-1]:.2f} a second, vltrain {rates[1][-1]:.2f}",
                flush=True,
            )
    equal = sum(map(str.__eq__, *answers))
    print(
        f"{dtype}: {ratio_of(rates[1], rates[0])}; {equal} of {len(answers[0])} answers equal. Ceilings: {ceilings()}"
    )


if __name__ == "__main__":
    main()
