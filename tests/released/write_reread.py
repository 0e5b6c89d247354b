"""Writes `reread.tar.xz` again: `python -m tests.released.write_reread`.

It has runs of release 0.1.0 on files that are now read otherwise. They use the model of `files.tar.xz`.
"""

import json
import shutil
import sys
from pathlib import Path

REREAD = Path(__file__).resolve().with_name("reread.tar.xz")
TRAIN = {"steps": 10, "batch_size": 4, "lr": 0.02, "dtype": "float32", "save_every": 2}
DATA = {
    "stop": {"train": "parts", "validation": "checked.jsonl"},
    "skip": {"train": [{"path": "mixed.jsonl", "weight": 2}, "sizes.tsv", "prices.parquet"], "on_error": "skip"},
    "choices": {"train": "quiz.jsonl", "validation": "quiz.jsonl", "columns": {"question": "question"}},
}


def write_inputs():
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tests.support.data import said
    from tests.support.samples import noise, write_records

    plain = [said(f"{number}?", f"no. {number}") for number in range(3)]
    disliked, imageless = said("Sum?", "wrong", label=False), said("<image>Total?", "9", image=None)
    pictured = [said("<image>What?", "x" * number, images=[noise(16, 16, number)]) for number in (1, 2, 3)]
    boxed = said("<image>Where?", '{"bbox_2d": [1, 2, 9, 9]}', images=[noise(16, 16, 4)])
    Path("parts").mkdir()
    records = [pictured[0], imageless, {**pictured[1], "label": False}, *plain, boxed, pictured[2]]
    write_records(Path("parts/train_ticket_train.jsonl"), records)
    write_records(Path("parts/train_ticket_test.jsonl"), [said("Held out?", "yes"), said("Too?", "yes")])
    write_records(Path("checked.jsonl"), [plain[0], disliked])

    newer = {"messages": [{"role": "user", "content": [{"type": "text", "value": "New?"}]}, plain[0]["messages"][1]]}
    write_records(Path("mixed.jsonl"), [plain[0], newer, disliked, "{", *plain[1:]])
    Path("sizes.tsv").write_text('question\tanswer\nA?\ta\nSign?\t"\nB?\tb\nSize?\t5"\nC?\tc\n')
    quiz = [
        {"question": f"{n}?", "choices": ["red", "blue"], "answer": ["red", "blue", "neither"][n]} for n in range(3)
    ]
    write_records(Path("quiz.jsonl"), quiz)
    prices = pa.array([9.4, 0.1], pa.float32())
    pq.write_table(pa.table({"question": ["Price?", "Tax?"], "answer": prices}), "prices.parquet")


def write_results():
    import yaml
    from vltrain.training.preparation import open_model, prepare  # the release's

    from tests.support.runs import train_before
    from vltrain import Recipe, train

    steps = {}
    for name, data in DATA.items():
        whole = {"model": "model", "output": name, "data": data, "train": TRAIN, "tune": {"lora": {"rank": 1}}}
        whole |= {"log": {"report": False}, "export": {"check": False}, "eval": {"metrics": []}}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(whole))
        train_before(3, recipe := Recipe.from_file(f"{name}.yaml"))
        dataset = prepare(recipe, open_model(recipe)).train
        plan = dataset.plan(recipe.train.batch_size, recipe.train.seed)
        steps[name] = {step: [dataset.record(each).where for each in plan.records_of(step)] for step in range(3, 11)}
    steps["losses"] = [each.get("loss") for each in train(Recipe.from_file("choices.yaml", ["output=whole"])).metrics]
    shutil.rmtree("whole")
    Path("steps.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    if sys.argv[1:]:
        write_inputs()
        write_results()
    else:
        from tests.released.write import ARCHIVE, pack

        pack(__file__, REREAD, ARCHIVE)
