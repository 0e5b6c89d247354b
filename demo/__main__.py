"""Draw the data, train, start the exported server, and show held-out answers before and after."""

import json
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from openai import OpenAI
from rich.console import Console
from rich.table import Table
from rich.text import Text

from demo.labels import QUESTION, write_dataset
from inference.client import ask
from vltrain import Recipe

RECIPE = "recipes/demo.yaml"
TRAINING_LABELS, HELD_OUT_LABELS, SHOWN = 32, 16, 4

console = Console(highlight=False)


def train() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    console.print(f"$ deepspeed launch/train.py {RECIPE}", style="dim")
    launcher = str(Path(sys.executable).with_name("deepspeed"))
    quiet = ["--log_level=error", f"--master_port={free_port}"]
    if status := subprocess.call([launcher, *quiet, "launch/train.py", RECIPE]):
        raise SystemExit(status)


@contextmanager
def exported_server(script: Path) -> Iterator[OpenAI]:
    console.print(f"$ python {script}", style="dim")
    with subprocess.Popen([sys.executable, script, "--port=0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                console.print(Text(line.rstrip()))
                if address := re.search(r"at (http://\S+)", line):
                    yield OpenAI(base_url=address[1], api_key="none")
                    return
            raise SystemExit("The server did not start.")
        finally:
            server.terminate()


def correct_fields(answer: str, reference: str) -> float:
    """The share of the reference's fields that the answer gives, as JSON."""
    try:
        given = json.loads(answer)
    except ValueError:
        return 0.0
    wanted = json.loads(reference)
    return sum(given.get(key) == value for key, value in wanted.items()) / len(wanted) if isinstance(given, dict) else 0


def show(rows: list[dict[str, Any]], answers: dict[str, list[str]]) -> None:
    for index, row in enumerate(rows[:SHOWN]):
        console.print(f"\n{row['media'][0]}", style="bold")
        for name, answer in {"label": row["reference"], **{name: own[index] for name, own in answers.items()}}.items():
            colour = "" if name == "label" else "green" if answer == row["reference"] else "red"
            console.print(Text.assemble(f"  {name:<7}", (" ".join(answer.split()), colour)))
    table = Table("", "Exact match", "Fields correct", title=f"\n{len(rows)} held-out labels")
    for name, own in answers.items():
        pairs = [(answer.strip(), row["reference"]) for answer, row in zip(own, rows, strict=True)]
        exact = sum(answer == reference for answer, reference in pairs) / len(rows)
        table.add_row(name, f"{exact:.0%}", f"{sum(correct_fields(*pair) for pair in pairs) / len(rows):.0%}")
    console.print(table)


def main() -> None:
    recipe = Recipe.from_file(RECIPE)
    output = Path(recipe.output)
    console.rule("1. Drawing shipping labels")
    write_dataset(Path(str(recipe.data.train)), TRAINING_LABELS, seed=0)
    write_dataset(Path(str(recipe.data.validation)), HELD_OUT_LABELS, seed=1)
    console.print(
        f"{TRAINING_LABELS} to learn from and {HELD_OUT_LABELS} held out, in {Path(str(recipe.data.train)).parent}"
    )

    console.rule(f"2. Fine-tuning {recipe.model}")
    train()
    before, last = (
        [json.loads(line) for line in (output / f"generations/step-{step}.jsonl").read_text("utf-8").splitlines()]
        for step in (0, recipe.train.steps)
    )

    console.rule("3. Asking the exported server")
    with exported_server(output / "export/server.py") as client, ThreadPoolExecutor(HELD_OUT_LABELS) as pool:
        limit = int(recipe.eval.max_new_tokens)
        served = list(pool.map(lambda row: "".join(ask(client, QUESTION, [Path(row["media"][0])], limit)), last))
    show(last, {"before": [row["answer"] for row in before], "after": served})
    same = sum(answer == row["answer"] for answer, row in zip(served, last, strict=True))
    console.print(f"{same} of the server's {len(served)} answers are those that the trainer gave at its last step.")
    console.print(f"Serve it yourself: .venv/bin/python {output / 'export/server.py'}")


if __name__ == "__main__":
    main()
