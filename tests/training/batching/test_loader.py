"""The loader gives each record once, holds few pixels, and leaves out a record whose image turns out damaged."""

import weakref
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.ranks import run_ranks
from tests.support.runs import LORA, assert_same_update, outcome, recipe_for, run
from tests.support.samples import chat, noise, write_records
from vltrain import UserError, train
from vltrain.inputs.media.images import ImageSource
from vltrain.models.media_encoder import FeatureCache
from vltrain.training.batching.loader import MICRO_BATCHES_AHEAD, Loader
from vltrain.training.batching.source import DatasetSource
from vltrain.training.distributed.world import ONE_PROCESS
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.starting.preparation import open_model, prepare
from vltrain.training.tasks.sft import Supervised

RECORDS = [chat([noise(24, 24 + 8 * (number % 3), number), "What?"], "x" * (1 + number)) for number in range(12)]


@pytest.fixture(scope="module")
def loader(tiny, tmp_path_factory):
    data = write_records(tmp_path_factory.mktemp("data") / "train.jsonl", RECORDS)

    def recipe(**train):
        return recipe_for(tiny("qwen2_vl"), data, "unused", train=train)

    dataset = prepare(recipe(), folder := open_model(recipe())).train

    def loader(batch_size, tokens):
        execution = ExecutionPlan(
            recipe(micro_batch_tokens=tokens), folder, 1, ONE_PROCESS.device, torch.bfloat16, dataset
        )
        draw = dataset.plan(batch_size, 0).records_of
        source = DatasetSource(dataset, draw, execution.recipe, ONE_PROCESS.mesh.data)
        return Loader(execution, FeatureCache(0), ONE_PROCESS), source

    return loader


@settings(max_examples=12)
@given(st.integers(1, 12), st.integers(1, 300), st.sets(st.integers(1, 3)))
def test_each_step_has_its_records_once_even_when_it_is_started_again(loader, batch_size, tokens, repeated):
    own, source = loader(batch_size, tokens)
    for step in own.steps(source, Supervised(), 1, 3):
        if step.number in repeated:
            next(own.micro_batches(step))
            step = own.again(step)
        micro_batches = list(own.micro_batches(step))
        assert sorted(index for micro in micro_batches for index in micro.indices) == sorted(step.indices)
        assert step.indices == source.records_of(step.number)
        assert step.weight == sum(len(micro.targets) for micro in micro_batches)


def test_pixels_are_held_in_the_training_dtype_for_a_few_micro_batches(loader):
    (own, source), real, alive, most = loader(12, 1), Loader._decode, weakref.WeakValueDictionary(), []

    def decode(self, item):
        real(self, item)
        alive[id(item.values)] = item.values
        most.append(len(alive))

    with patch.object(Loader, "_decode", decode):
        for step in own.steps(source, Supervised(), 1, 2):
            for micro in own.micro_batches(step):
                assert [item.values.dtype for item in micro.batch.media] == [torch.bfloat16]
                del micro
                own._packer.submit(own._workers.submit, int).result().result()  # until it has got as far as it may
    assert len(most) == 24 and 1 < max(most) <= 1 + MICRO_BATCHES_AHEAD


def train_with_damage(recipe):
    real = ImageSource.load

    def load(image):
        if str(image).endswith("bad.png"):
            raise UserError("the image is damaged.")
        return real(image)

    with patch.object(ImageSource, "load", load):
        return train(recipe)


@pytest.mark.parametrize("layout", [{"zero": 2}, pytest.param({"tensor": 2}, marks=pytest.mark.full)], ids=str)
def test_damage_that_shows_late_gives_the_update_of_the_other_records(tiny, tmp_path, layout):
    """Two records share the image, so that its blank features in the cache would hide the second."""
    noise(40, 40, 99).save(bad := tmp_path / "bad.png")
    damaged = [chat([{"type": "image", "image": str(bad)}, "And?"], answer) for answer in ("no", "not at all")]

    def recipe(name, records, **parallel):
        data, tune = write_records(tmp_path / f"{name}.jsonl", records), {"lora": LORA["lora"]}
        sections = {"data": {"on_error": "skip"}, "train": {"micro_batch_tokens": 1}, "parallel": parallel}
        return recipe_for(tiny("qwen2_vl"), data, tmp_path / name, tune=tune, export={"check": False}, **sections)

    finished = run_ranks(2, train_with_damage, recipe("some", [*RECORDS[:5], *damaged], **layout))[0]
    assert_same_update(finished, tiny("qwen2_vl"), outcome(run(recipe("good", RECORDS[:5]))))
    listed = sorted(line.split(": ")[0] for line in (finished.folder / "skipped.txt").read_text().splitlines())
    assert listed == [f"{tmp_path}/some.jsonl:{line}" for line in (6, 7)]
