"""Checkpoints: resuming, keeping, refusing, and what survives a fault."""

import logging
import resource
import shutil
from datetime import datetime
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models.tiny import edited_copy
from tests.support.models.tokenizers import IDEFICS
from tests.support.ranks import run_ranks
from tests.support.runs import (
    FULL,
    LORA,
    assert_same_update,
    column,
    outcome,
    recipe_for,
    refusal,
    run,
    scoring,
    snapshot,
    train_before,
    without_probes,
)
from tests.support.samples import chat, noise, write_records
from vltrain import Run, UserError, train
from vltrain.data.plan import Plan
from vltrain.inputs.media.images import ImageSource

RECORDS = [chat([noise(20, 20 + number, number), "Which?"], "x" * number + "!") for number in range(10)]


@pytest.fixture
def recipe(tiny, tmp_path):
    data = write_records(tmp_path / "train.jsonl", RECORDS)

    def recipe(output="run", model=None, train=(), **sections):
        settings = {"steps": 6, "batch_size": 4, "save_every": 2, "schedule": "linear", **dict(train)}
        return recipe_for(model or tiny("idefics3"), data, tmp_path / output, train=settings, **sections)

    return recipe


def kept(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.full_except("one rank")
@pytest.mark.parametrize(
    "others",
    [[(1, {"zero": 1})], [(3, {"zero": 3}), (2, {"zero": 2, "offload": True})]],
    ids=["one rank", "several"],
)
def test_saved_on_two_ranks_and_resumed_on_others(recipe, tiny, tmp_path, others):
    expected = outcome(run(recipe("unbroken", tune=FULL)))
    run_ranks(2, train_before, 4, recipe(tune=FULL, parallel={"tensor": 2}))
    for ranks, layout in others:
        shutil.copytree(tmp_path / "run", tmp_path / str(ranks))
        finished = run(recipe(str(ranks), tune=FULL, parallel=layout, train={"micro_batch_tokens": 50}), ranks)
        assert finished.metrics[:2] == Run(tmp_path / "run").metrics[:2]
        assert_same_update(finished, tiny("idefics3"), expected)


def test_resuming_within_an_epoch_repeats_nothing_and_decodes_nothing_skipped(recipe):
    """Ten records, three epochs, and a stop halfway through the second."""
    settings = {"train": {"steps": None, "epochs": 3, "batch_size": 2, "save_every": 1}, "tune": LORA}

    def decoded_in(action):
        with patch.object(ImageSource, "load", autospec=True, side_effect=ImageSource.load) as load, without_probes():
            action()
        return [str(call.args[0]) for call in load.call_args_list]

    unbroken = decoded_in(lambda: train(recipe("unbroken", **settings)))
    train_before(8, recipe(**settings))
    resumed = decoded_in(lambda: train(recipe(**settings)))
    assert len(unbroken) == 30 and sorted(resumed) == sorted(unbroken[14:])
    assert column(run(recipe(**settings)), "loss") == pytest.approx(column(run(recipe("unbroken", **settings)), "loss"))


@pytest.mark.full_except("bfloat16-3")
@pytest.mark.parametrize(("dtype", "zero"), [("bfloat16", 2), ("bfloat16", 3), ("float16", 1)])
def test_sixteen_bits_resume_from_their_float32_weights(recipe, dtype, zero):
    settings = {"train": {"dtype": dtype, "steps": 4}, "tune": FULL, "parallel": {"zero": zero}}
    train_before(4, recipe(**settings))
    resumed, unbroken = (run(recipe(output, **settings)) for output in ("run", "unbroken"))
    for key in ("loss", "grad_norm", "loss_scale"):
        assert column(resumed, key) == pytest.approx(
            column(unbroken, key), rel=1e-2 if torch.cuda.is_available() else 0, abs=0
        )


def test_results_are_cut_back_to_the_checkpoint(recipe, tmp_path):
    settings = {"data": {"validation": tmp_path / "train.jsonl"}}
    evaluation = {"max_records": 1, "max_new_tokens": 2, "at_start": True}
    train_before(4, recipe(**settings, eval={**evaluation, "every": 1}))
    shutil.rmtree(tmp_path / "run/checkpoints/step-3")  # saved for its evaluation
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    finished = run(recipe(**settings, eval={**evaluation, "every": 5, "max_records": 2}))
    assert [row["step"] for row in finished.metrics if "loss" in row] == [1, 2, 3, 4, 5, 6]
    assert [row["step"] for row in finished.metrics if "eval/loss" in row] == [0, 1, 2, 5, 6]
    assert sorted(path.stem[5:] for path in finished.folder.glob("generations/*")) == list("01256")


def test_a_finished_run_may_grow_but_not_shrink(recipe, tiny):
    run(recipe(train={"steps": 3, "schedule": "constant"}))
    grown = run(recipe(train={"steps": None, "epochs": 2, "schedule": "constant"}))
    assert_same_update(grown, tiny("idefics3"), outcome(run(recipe("unbroken", train={"schedule": "constant"}))))
    with pytest.raises(UserError, match="it had 6 steps"):
        run(recipe(train={"steps": 5, "schedule": "constant"}))


def test_a_finished_run_needs_no_checkpoints_but_cannot_grow_without(recipe):
    folder = run(recipe()).folder
    shutil.rmtree(folder / "checkpoints")
    before = snapshot(folder)
    run(recipe())
    with pytest.raises(UserError, match="no checkpoint"):
        run(recipe(train={"steps": 7}))
    assert snapshot(folder) == before


def test_the_last_and_the_best_are_kept(recipe, tmp_path):
    losses = [3.0, 2.0, 1.0, 1.5, 1.0, 4.0]
    settings = {"data": {"validation": tmp_path / "train.jsonl"}, "eval": {"every": 1, "best": "loss"}}
    settings["eval"] |= {"metrics": [], "max_records": 1}
    with scoring(*losses):
        train_before(6, recipe(train={"keep_last": 2}, **settings))
        shutil.copytree(tmp_path / "run", tmp_path / "copy")  # which turns the link into a folder
        finished = run(recipe("copy", train={"keep_last": 2}, **settings))
    assert kept(finished.folder) == ["best", "step-3", "step-4", "step-6"]
    assert (finished.folder / "checkpoints/best").resolve().name == "step-3"


def test_the_template_s_date_stays_that_of_the_first_day(recipe, tmp_path):
    dated = recipe()
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + IDEFICS)
    dated.chat_template = tmp_path / "dated.jinja"
    with patch("vltrain.training.job.datetime", wraps=datetime) as clock:
        clock.now.return_value = datetime(2001, 2, 3)
        train_before(4, dated)
    assert "2001-02-03" in (run(dated).export / "chat_template.jinja").read_text()


def test_a_change_is_refused_by_name(recipe, tiny, tmp_path):
    model, data = shutil.copytree(tiny("idefics3"), tmp_path / "model"), tmp_path / "train.jsonl"
    train_before(4, recipe(model=model))
    before = snapshot(tmp_path / "run")

    def refused(message, path=None, change=None, **sections):
        original = path and path.read_bytes()
        change and change(path)
        with pytest.raises(UserError, match=message):
            run(recipe(**{"model": model, **sections}))
        path and path.write_bytes(original)

    def nudge(path):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        tensors["model.text_model.layers.1.mlp.up_proj.weight"][7, 7] += 1e-3
        save_file(tensors, path, {"format": "pt"})

    refused("train.lr was 0.02, and is now 0.03", train={"lr": 0.03})
    refused("train.batch_size was 4", train={"batch_size": 5})
    refused(
        f"data.train file {data} changed", data, lambda path: path.write_text(path.read_text().replace("!", "?", 1))
    )
    refused("train-3.png has changed", tmp_path / "train-3.png", noise(20, 23, 99).save)
    refused("model file model.safetensors changed", model / "model.safetensors", nudge)
    refused("model file config.json changed", model / "config.json", lambda _: edited_copy(model, model, note=1))
    assert snapshot(tmp_path / "run") == before


def test_a_run_that_stopped_at_a_damaged_image_goes_on_by_skipping_it(recipe, tmp_path):
    real, damaged = ImageSource.load, f"train-{Plan(10, 4, 0).records_of(3)[0]}.png"

    def load(image):
        if str(image).endswith(damaged):
            raise UserError("the image is damaged.")
        return real(image)

    with patch.object(ImageSource, "load", load):
        assert "set data.on_error to skip" in refusal(recipe())
        first_steps = Run(tmp_path / "run").metrics
        finished = run(recipe(data={"on_error": "skip"}))
    assert finished.metrics[:2] == first_steps and (finished.folder / "skipped.txt").read_text().count("\n") == 1


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda folder: flip_a_bit(folder / "state-00000.safetensors"),
    "a missing shard": lambda folder: (folder / "state-00000.safetensors").unlink(),
    "a cut manifest": lambda folder: (folder / "checkpoint.json").write_text('{"format": 1, "or'),
    "an edited manifest": lambda folder: edited_copy(folder, folder, "checkpoint.json", progress={"step": 5}),
}


@pytest.mark.full_except("a flipped bit")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside(recipe, tmp_path, caplog, monkeypatch, damage):
    monkeypatch.setattr(logging.getLogger("vltrain"), "propagate", True)
    train_before(6, recipe())
    losses, earlier = column(Run(tmp_path / "run"), "loss"), snapshot(tmp_path / "run/checkpoints/step-2")
    DAMAGE[damage](tmp_path / "run/checkpoints/step-4")
    finished = run(recipe())
    assert "damaged" in caplog.text and "step-4" in caplog.text and "Going back to step-2" in caplog.text
    assert column(finished, "loss")[:5] == pytest.approx(losses, rel=1e-5)
    assert kept(finished.folder) == ["damaged-step-4-1", "step-2", "step-4", "step-6"]
    assert snapshot(tmp_path / "run/checkpoints/step-2") == earlier


@pytest.mark.parametrize(
    ("changes", "message"), [({"files": {}}, "every checkpoint is damaged"), ({"format": 2}, "Upgrade")]
)
def test_checkpoints_that_cannot_be_used_are_left_alone(recipe, tmp_path, changes, message):
    train_before(4, recipe())
    edited_copy(*[tmp_path / "run/checkpoints/step-2"] * 2, "checkpoint.json", **changes)
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match=message):
        run(recipe())
    assert snapshot(tmp_path / "run") == before


def train_with_no_room_on_one_rank(recipe):
    if torch.distributed.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    return refusal(recipe)


def test_a_checkpoint_that_cannot_be_written_costs_no_earlier_one(recipe, tmp_path):
    settings = {"tune": FULL, "train": {"keep_last": 1}}
    train_before(4, recipe(**settings))
    earlier = snapshot(tmp_path / "run/checkpoints")
    for message in run_ranks(2, train_with_no_room_on_one_rank, recipe(**settings)):
        assert "step-4 can't be written (File too large)" in message and "resumes from step-2" in message
    assert kept(tmp_path / "run") == ["step-2"] and snapshot(tmp_path / "run/checkpoints") == earlier
    assert column(run(recipe(**settings)), "step") == [1, 2, 3, 4, 5, 6]
