"""The shipped recipes on real weights and data, from training to the exported server."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from openai import OpenAI
from PIL import Image

from inference.client import ask
from tests.support.models.oracle import Oracle
from tests.support.runs import column
from tests.support.samples import chat, read_rows
from tests.support.server import serving
from vltrain import Recipe, train

RECIPES = Path(__file__).parents[3] / "recipes"


def assert_served_as_evaluated(finished, max_tokens):
    rows = read_rows(finished.folder / f"generations/step-{finished.metrics[-1]['step']}.jsonl")
    questions = [(row["prompt"][0]["content"].removeprefix("<image>"), row["media"][0]) for row in rows]
    with serving(finished.export / "server.py") as url, ThreadPoolExecutor(16) as pool:
        client = OpenAI(base_url=url, api_key="none")
        served = list(pool.map(lambda asked: "".join(ask(client, asked[0], [Path(asked[1])], max_tokens)), questions))
    assert served == [row["answer"] for row in rows]

    oracle = Oracle(finished.export)
    for (question, image), answer in zip(questions[:8], served, strict=False):
        tokens = oracle.greedy(chat([Image.open(image).convert("RGB"), question]), max_tokens)
        assert oracle.tokenizer.decode(tokens, skip_special_tokens=True).strip() == answer.strip()


@pytest.mark.full
@pytest.mark.usefixtures("all_cores")
@pytest.mark.parametrize(
    ("name", "changes", "least"),
    [("trashnet", [], 0.76), ("trashnet", ["tune.quantize=nf4"], 0.765), ("receipts", [], 0.20)],
)
def test_a_recipe_learns_its_task(reference, tmp_path, name, changes, least):
    overrides = [f"data.{split}={reference}/data/{name}/{split}.jsonl" for split in ("train", "validation")]
    recipe = Recipe.from_file(
        RECIPES / f"{name}.yaml", [*overrides, *changes, f"output={tmp_path}", "train.dtype=float32"]
    )
    finished = train(recipe)
    assert column(finished, "eval/exact_match")[-1] >= least
    assert_served_as_evaluated(finished, recipe.eval.max_new_tokens)
