"""`vltrain.train` as a notebook calls it."""

import datasets
import pytest

from tests.support.commands import write_recipe
from tests.support.runs import column, recipe_for, snapshot
from tests.support.samples import chat, noise, write_records
from vltrain import Recipe, Run, UserError, train

ROWS = [{"image": noise(24, 20, number), "question": "Which?", "answer": "x" * number + "!"} for number in range(4)]


def test_a_path_a_list_and_a_dataset_train_alike(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_records(tmp_path / "x.jsonl", [chat([row["image"], "Which?"], row["answer"]) for row in ROWS])
    write_recipe(recipe_for(tiny("idefics3"), data, "runs/a"), tmp_path / "a.yaml")
    train("a.yaml", overrides={"train.lr": 0.01})
    expected = column(Run("runs/a"), "loss")
    assert column(Run("runs/a"), "lr") == [0.01, 0.01]

    without_data = {"output": "runs/b", "data.train": None, "train": {"lr": 0.01}}
    run = train(tmp_path / "a.yaml", without_data, data=ROWS)
    assert column(run, "loss") == expected
    before = snapshot(run.folder)
    assert train("a.yaml", without_data, data=ROWS) == run and snapshot(run.folder) == before

    table = datasets.Dataset.from_list(ROWS)
    keys = Recipe.from_file("a.yaml", without_data | {"output": "runs/c", "data.train": "."}).model_dump()
    keys["data"]["validation_split"] = 1  # the given records replace it
    run = train(keys, data=table, validation=table.select([1, 2]))
    assert column(run, "loss") == expected and column(run, "eval/records") == [2]


def test_overrides_change_only_their_keys_and_leave_the_recipe_alone():
    recipe = Recipe(model="m", output="o", data={"train": "t"}, train={"steps": 3, "lr": {"language": 0.1}})
    changed = Recipe.of(recipe, {"train": {"lr": {"vision": 0.2}}, "tune.lora": {"rank": 2}}, ["train.seed=4"])
    assert changed.train.model_dump(exclude_unset=True) == {"steps": 3, "lr": {"vision": 0.2}, "seed": 4}
    assert (changed.tune.lora.rank, recipe.tune.lora.rank, recipe.train.lr) == (2, 16, {"language": 0.1})
    assert Recipe.of(recipe, {"train.resume_from": Run("runs/a")}).train.resume_from == "runs/a"
    with pytest.raises(UserError, match=r"the override train\.rate: unknown key"):
        train(recipe, {"train.rate": 1})
    with pytest.raises(UserError, match="Records are given as data="):
        train(recipe, ROWS)
    with pytest.raises(UserError, match="a recipe is a path"):
        train([recipe])
    with pytest.raises(UserError, match="Name a run's folder"):
        _ = Run("nowhere").metrics
