"""Turn labelled images into preference pairs: `python recipes/label_pairs.py SOURCE TARGET`.

Each image's own label is chosen, and that of a random image of another class is rejected. `shuffled.jsonl` has the
validation pairs with their images mixed up: a judge that looks at the image is near chance on it.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any


def pairs_from(path: Path, chance: random.Random) -> list[dict[str, Any]]:
    records = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    return [
        {
            "prompt": record["messages"][:1],
            "chosen": record["label"],
            "rejected": chance.choice([other["label"] for other in records if other["label"] != record["label"]]),
            "images": [str(path.parent.resolve() / image) for image in record["images"]],
        }
        for record in records
    ]


def write_pairs(source: Path, target: Path) -> None:
    chance = random.Random(0)
    splits = {name: pairs_from(source / f"{name}.jsonl", chance) for name in ("train", "validation")}
    held_out = splits["validation"]
    others = chance.sample(held_out, len(held_out))
    splits["shuffled"] = [{**pair, "images": other["images"]} for pair, other in zip(held_out, others, strict=True)]
    target.mkdir(parents=True, exist_ok=True)
    for name, pairs in splits.items():
        (target / f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs), "utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    write_pairs(Path(sys.argv[1]), Path(sys.argv[2]))
