from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from vltrain import Recipe, UserError
from vltrain.training.recipe.kinds import Kind
from vltrain.training.recipe.other_tools import RENAMED
from vltrain.training.starting.preparation import open_model

LEAST = "model: m\noutput: o\ndata:\n  train: t.jsonl\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "recipe.yaml"

    def read(text, *overrides, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return Recipe.from_file(path, overrides)

    return read


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[3].glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_are_valid(path):
    assert Recipe.from_file(path).output == f"runs/{path.stem}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_mean_what_was_typed(read, encoding):
    recipe = read("model: 007\r\noutput: 2026-01-02\r\ndata: {train: no}\r\ntrain: {lr: 1e-4}\r\n", encoding=encoding)
    assert (recipe.model, recipe.output, recipe.data.train, recipe.train.lr) == ("007", "2026-01-02", "no", 1e-4)


def test_overrides(read):
    recipe = read(LEAST, "train.lr={language: 3e-4}", "tune.lora.targets=[mlp]", "output=a=b")
    assert (recipe.learning_rates(), recipe.tune.lora.targets, recipe.output) == ({"language": 3e-4}, ["mlp"], "a=b")


def test_the_default_rate_follows_the_mode(read):
    assert read(LEAST, "tune.connector=full").learning_rates() == {"connector": 2e-5, "language": 2e-4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST + "train:\n  epocs: 2\n", r"recipe.yaml:6: unknown key 'train.epocs'. Did you mean 'epochs'\?"),
        (LEAST + "eval: {steps: 2}\n", r"'eval.steps'. vltrain's key is 'eval.every'"),
        (LEAST + "lr: 1\nseed: 1\nodd: 1\n", r"\n  seed: Did you mean 'train.seed'\?\n  odd: It is unknown too"),
        (LEAST + "lr: 1e-4\n", r"recipe.yaml:5: .* Did you mean 'train.lr'\?"),
        (LEAST + "train:\n  batch_size: 0\n", r"recipe.yaml:6: 0 .*'train.batch_size'.*greater than 0"),
        (LEAST + "train:\n  lr: fast\n", r"recipe.yaml:6: 'fast' .*'train.lr'"),
        (LEAST + "train:\n  lr: .nan\n", r"recipe.yaml:6: nan .*'train.lr'"),
        (LEAST + "tune: {vision: thawed}\n", r"recipe.yaml:5: .*'frozen', 'lora' or 'full'"),
        (LEAST + "output: p\n", r"recipe.yaml:5: 'output' is set twice, first at .*recipe.yaml:2"),
        (LEAST + "train: [1\n", r"recipe.yaml:\d: not valid YAML"),
        (LEAST + "train: !!python/object/apply:os.getcwd []\n", r"recipe.yaml:5: "),
        (LEAST + "parallel: 2\n", r"recipe.yaml:5: 'parallel' is 2, but must hold keys"),
        (LEAST + "  validation: [a, {path: b, wieght: 2}]\n", r"recipe.yaml:5: .*Did you mean 'weight'"),
        (LEAST + "  validation: {path: b, weight: 0}\n", r"recipe.yaml:5: 0 .*'data.validation.weight'"),
        (LEAST + "  columns: {ask: question}\n", r"recipe.yaml:5: .*Did you mean {question: ask}"),
        (LEAST + "eval: {metrics: [rouge]}\n", r"recipe.yaml:5: .*Did you mean 'rouge_l'"),
        (LEAST + "log: {wandb: {projet: x}}\n", r"recipe.yaml:5: .*Did you mean 'project'"),
        ("model: m\noutput: o\n", r"'data.train' is required"),
        ("", r"recipe.yaml:1: a recipe is a set of keys"),
    ],
)
def test_a_fault_names_its_line_and_cure(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_bad_override_is_named(read):
    with pytest.raises(UserError, match=r"the argument 'train.steps=many'"):
        read(LEAST, "train.steps=many")


def test_an_unknown_model_names_its_line(read, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match=r"recipe.yaml:1: .*'gpt2' is not supported. Use a model of type .*llama"):
        open_model(read(LEAST.replace("model: m", f"model: {tmp_path}")))
    with pytest.raises(UserError, match=r"recipe.yaml:1: there is no folder '/no/such/model'"):
        open_model(read(LEAST.replace("model: m", "model: /no/such/model")))


KEYS = st.sampled_from(["train", "lr", "data", "tune", "lora", "rank", "eval", "metrics", "model", "x"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_yaml_gives_a_recipe_or_a_message(read, extra):
    try:
        recipe = read(yaml.safe_dump({**yaml.safe_load(LEAST), **extra}))
    except UserError as error:
        assert "recipe.yaml" in str(error)
    else:
        assert read(yaml.safe_dump(recipe.filled_in())).filled_in() == recipe.filled_in()


def test_another_tools_keys_are_answered_with_ours(read):
    with pytest.raises(UserError) as caught:
        read(LEAST + "train:\n  learning_rate: 1e-4\n  gradient_accumulation_steps: 4\nlora_rank: 8\n")
    first, *others = str(caught.value).splitlines()
    assert first.endswith("recipe.yaml:6: unknown key 'train.learning_rate'. vltrain's key is 'train.lr'.")
    assert "train.batch_size" in others[0] and others[1] == "  lora_rank: vltrain's key is 'tune.lora.rank'."


def test_each_key_that_is_offered_for_another_tools_exists():
    assert [key for key in RENAMED if not Kind.of(Recipe).follow(key)[1].types] == []
