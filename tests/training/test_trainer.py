"""Components, learning rates, the feature cache and the run folder."""

import json
import weakref
from unittest.mock import patch

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import get_scheduler

from tests.support.models.ours import Ours, example, pipeline_of
from tests.support.models.tiny import edited_copy
from tests.support.runs import LORA, column, recipe_for, run, snapshot
from tests.support.samples import chat, conversations, noise, write_records
from vltrain import Recipe, UserError
from vltrain.models.media_encoder import MediaEncoder
from vltrain.models.model import Model
from vltrain.training.recipe.sections.train import Train
from vltrain.training.tuning.schedule import learning_rate_factor

PREFIXES = {"vision": "model.vision_model", "connector": "model.connector", "language": "model.text_model"}


@pytest.fixture
def recipe(tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", conversations(with_images=True))
    return lambda output="run", **sections: recipe_for(tiny("idefics3"), data, tmp_path / output, **sections)


def changed_components(base, finished):
    before, after = (load_file(folder / "model.safetensors") for folder in (base, finished.export))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    return {component for component, prefix in PREFIXES.items() if any(name.startswith(prefix) for name in changed)}


@pytest.mark.full_except("vision-lora", "connector-full", "language-lora")
@pytest.mark.parametrize("mode", ["lora", "full"])
@pytest.mark.parametrize("component", PREFIXES)
def test_only_the_chosen_component_learns(recipe, tiny, component, mode):
    """Under activation checkpointing."""
    finished = run(recipe(tune={"language": "frozen", component: mode}, train={"activation_checkpointing": True}))
    assert changed_components(tiny("idefics3"), finished) == {component}
    assert min(column(finished, f"grad_norm/{component}")) > 0


def test_each_component_has_its_own_learning_rate(recipe, tiny):
    finished = run(recipe(tune=LORA, train={"lr": {"vision": 0.01, "connector": 0, "language": 0.02}}))
    assert changed_components(tiny("idefics3"), finished) == {"vision", "language"}
    assert column(finished, "lr/vision") == [0.01, 0.01]


def test_a_tower_that_gets_no_gradient_stops_the_run(tiny, tmp_path):
    """No answer follows the image."""
    data = write_records(tmp_path / "train.jsonl", [[*chat(["Hi"], "Hello"), *chat([noise(20, 20), "See?"])]])
    with pytest.raises(UserError, match="vision got no gradient in any step"):
        run(recipe_for(tiny("idefics3"), data, tmp_path / "run", tune={"vision": "lora"}))


def test_a_frozen_tower_keeps_no_activations(tiny):
    ours, saved = Ours(tiny("idefics3")), []
    ours.model.connector.requires_grad_(True)
    media = ours.pipeline.media(example(ours.pipeline, chat([noise(64, 64), "What?"], "noise")))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        features = MediaEncoder(ours.model, ours.cache, frozen_stages=1)(media)
    assert features.requires_grad
    assert saved == [(media[0].tokens, 4 * 24)]  # the connector's input alone


@pytest.mark.parametrize("connector", ["frozen", "full"])
def test_the_feature_cache_is_used_and_changes_nothing(recipe, connector):
    cached, uncached = (
        run(
            recipe(
                str(size),
                tune={"connector": connector},
                media={"feature_cache_mb": size},
                train={"steps": 6, "batch_size": 1, "seed": 1},
            )
        )
        for size in (64, 0)
    )
    assert column(cached, "feature_cache_hits")[-1] > 0 == column(uncached, "feature_cache_hits")[-1]
    assert column(cached, "loss") == pytest.approx(column(uncached, "loss"), abs=1e-5)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_decay_is_that_of_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = get_scheduler(schedule, optimizer, num_warmup_steps=3, num_training_steps=20).lr_lambdas[0]
    ours = [learning_rate_factor(Train(schedule=schedule), step, 20) for step in range(1, 21)]
    assert ours == pytest.approx([1 / 3, 2 / 3, 1, *map(theirs, range(3, 20))])


def test_a_share_of_the_steps_warms_up():
    factors = [learning_rate_factor(Train(warmup_ratio=0.1, schedule="constant"), step, 41) for step in range(1, 7)]
    assert factors == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1])
    with pytest.raises(ValueError, match="Keep one"):
        Train(warmup_ratio=0.1, warmup_steps=3)  # the default's value
    assert Train(**Train(warmup_ratio=0.1).model_dump()).warmup_ratio == 0.1


def test_the_run_folder(recipe):
    finished = run(recipe(train={"steps": None, "epochs": 2, "batch_size": 3}))
    assert column(finished, "step") == [1, 2, 3, 4]
    assert all({"loss", "grad_norm", "lr", "tokens_per_s", "seconds"} <= row.keys() for row in finished.metrics)
    facts = json.loads((finished.folder / "run.json").read_text())
    assert facts["ranks"] == 1
    exported = sum(each.nbytes for each in load_file(finished.export / "model.safetensors").values())
    assert facts["weight_bytes"] == exported + 2 * (336 - 331) * 48 * 4  # the embedding's and the head's padding
    filled_in = yaml.safe_load((finished.folder / "recipe.yaml").read_text())
    assert filled_in["data"]["max_length"] == 2048
    assert Recipe.from_file(finished.folder / "recipe.yaml").filled_in() == filled_in


def test_a_step_reports_its_memory_and_on_a_known_device_its_mfu(tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", chats := [chat(["Hi"], "Hello"), chat(["More?"], "Far more")])
    with patch("vltrain.training.trainer.peak_flops", return_value=1e12):
        known = run(recipe_for(tiny("llama"), data, tmp_path / "known", train={"micro_batch_tokens": 1}))
    row, lengths = known.metrics[0], [len(example(pipeline_of(tiny("llama")), messages)) for messages in chats]
    # Four operations for a frozen weight, and six for each pair of a query and an earlier key in each channel.
    weights, targets = 2 * 48 * (2 * 48 + 2 * 24 + 3 * 70), len("Hello") + len("Far more") + 2
    by_hand = 4 * (weights * sum(lengths) + 48 * 331 * targets) + 6 * 2 * 48 * sum(each**2 for each in lengths)
    assert row["mfu"] * row["seconds"] * 1e12 == pytest.approx(by_hand, rel=0.02)
    assert 0.9 * psutil.Process().memory_info().rss < row["memory_gb"] * 1e9 < psutil.virtual_memory().total


def test_the_steps_to_profile_leave_a_trace_and_may_change_on_a_resume(recipe):
    finished = run(recipe(train={"profile": [2]}))
    assert "mfu" not in finished.metrics[0] or torch.cuda.is_available()
    run(recipe(train={"steps": 4, "profile": 4}))
    traces = sorted((finished.folder / "profile").iterdir())
    assert [path.name for path in traces] == ["step-2.json", "step-4.json"]
    names = {event.get("name") for event in json.loads(traces[0].read_text())["traceEvents"]}
    assert {"aten::embedding", "Optimizer.step#AdamW.step"} <= names


def test_a_finished_run_is_never_overwritten(recipe, tmp_path):
    before = snapshot(run(recipe()).folder)
    with pytest.raises(UserError, match=r"different recipe \(train.seed was 0, and is now 1\)"):
        run(recipe(train={"seed": 1}))
    run(recipe())
    write_records(tmp_path / "train.jsonl", [chat(["Other"], "data")])
    with pytest.raises(UserError, match="on different data"):
        run(recipe())
    assert snapshot(tmp_path / "run") == before


def test_a_folder_of_something_else_is_left_alone(recipe, tmp_path):
    (tmp_path / "run/export").mkdir(parents=True)
    with pytest.raises(UserError, match="is not a run"):
        run(recipe())
    assert (tmp_path / "run/export").exists()


def test_skipped_records_are_listed(tiny, tmp_path):
    records = [chat(["Hi"], "Hello"), "{broken", chat([{"type": "image", "image": "gone.png"}], "x")]
    data = write_records(tmp_path / "train.jsonl", records)
    finished = run(recipe_for(tiny("idefics3"), data, tmp_path / "run", data={"on_error": "skip"}))
    assert [line.split(": ")[0] for line in (finished.folder / "skipped.txt").read_text().splitlines()] == [
        f"{data}:2",
        f"{data}:3",
    ]


def test_dropout_is_refused_for_training_only(tiny, tmp_path):
    model = edited_copy(tiny("llama"), tmp_path / "model", attention_dropout=0.1)
    assert Ours(model).model
    with pytest.raises(UserError, match=r"attention_dropout = 0\.1 is not implemented"):
        run(recipe_for(model, write_records(tmp_path / "train.jsonl", [chat(["Hi"], "Hello")]), tmp_path / "run"))


@pytest.mark.full_except("0")
@pytest.mark.parametrize("seed", [0, 1])
def test_an_image_after_the_last_answer_does_not_stop_a_run_that_has_others(tiny, tmp_path, seed):
    records = [[*chat(["Hi"], "Hello"), *chat([noise(20, 20), "See?"])], chat([noise(20, 20), "What?"], "noise")]
    settings = {"tune": {"connector": "full"}, "train": {"batch_size": 1, "seed": seed}}
    finished = run(
        recipe_for(tiny("idefics3"), write_records(tmp_path / "train.jsonl", records), tmp_path / "run", **settings)
    )
    assert sorted(norm > 0 for norm in column(finished, "grad_norm/connector")) == [False, True]


@pytest.mark.full_except("3")
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_finished_run_holds_no_weights(recipe, zero):
    made, real = [], Model.set_parameter

    def remembered(*arguments):
        made.append(weakref.ref(parameter := real(*arguments)))
        return parameter

    with patch.object(Model, "set_parameter", remembered):
        run(recipe(tune=LORA, parallel={"zero": zero}))
    assert made and all(each() is None for each in made)


def test_zero_3_leaves_torch_as_it_was(recipe):
    run(recipe(parallel={"zero": 3}))
    assert torch.nn.functional.linear is torch._C._nn.linear
