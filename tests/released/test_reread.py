"""A run of release 0.1.0 goes on with its steps' records, though some are now refused or read otherwise."""

import json
import logging
import os
import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.released.write import ARCHIVE, PLACE, empty_place
from tests.released.write_reread import REREAD
from tests.support.runs import column, refusal, run, train_before
from tests.support.samples import noise
from vltrain import Recipe, evaluate
from vltrain.training.batching.source import DatasetSource
from vltrain.training.preflight.check import Hardware, check

TRAIN, TEST = (f"parts/train_ticket_{split}.jsonl" for split in ("train", "test"))
LOST = {"stop": {f"{TEST}:1", f"{TEST}:2", f"{TRAIN}:2", f"{TRAIN}:3"}, "skip": {"mixed.jsonl:3"}}
ALSO_LISTED = {"stop": {"checked.jsonl:2"}, "skip": {"mixed.jsonl:2", "mixed.jsonl:4", "sizes.tsv:4", "sizes.tsv:5"}}


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """The records of each later step, as the release would have drawn them."""
    with empty_place():
        for path in (ARCHIVE, REREAD):
            with tarfile.open(path) as archive:
                archive.extractall(PLACE, filter="data")
        monkeypatch.chdir(PLACE)
        yield json.loads(Path("steps.json").read_text())


@pytest.fixture
def trained():
    real, steps = DatasetSource.examples, {}

    def examples(source, step, *arguments):
        found = real(source, step, *arguments)
        if source.dataset.files[0].path.name != "checked.jsonl":
            steps[str(step)] = sorted(source.where(example.index) for example in found[0])
        return found

    with patch.object(DatasetSource, "examples", examples):
        yield steps


def without(lost, steps):
    assert lost <= {where for own in steps.values() for where in own}
    return {step: sorted(where for where in own if where not in lost) for step, own in steps.items()}


def listed(name):
    return sorted(line.partition(": ")[0] for line in Path(name, "skipped.txt").read_text().splitlines())


@pytest.mark.full_except("False-stop")
@pytest.mark.parametrize("name", ["stop", "skip"])
@pytest.mark.parametrize("breaks_again", [False, True])
def test_refused_records_leave_gaps_in_the_steps_that_the_release_would_have_taken(
    planned, trained, caplog, name, breaks_again
):
    recipe = Recipe.from_file(f"{name}.yaml")
    if breaks_again:
        check(recipe, Hardware(), False, False)
        train_before(7, recipe)
    with caplog.at_level(logging.WARNING, "vltrain"):
        finished = run(recipe)
    assert trained == without(LOST[name], planned[name])
    assert listed(name) == sorted(LOST[name] | ALSO_LISTED[name])
    assert f"Skipped {len(listed(name))} record(s)" in caplog.text
    assert run(recipe).metrics == finished.metrics


def test_its_media_must_still_be_unchanged():
    recipe, image = Recipe.from_file("stop.yaml"), Path("parts/train_ticket_train-0.png")
    noise(16, 16, 9).save(image)
    assert f"the media of file {TRAIN} changed" in refusal(recipe)
    image.unlink()
    assert f"{image} does not exist" in refusal(recipe)


@pytest.mark.full
def test_a_file_that_is_no_longer_read_must_still_be_unchanged():
    Path(TEST).write_text(Path(TEST).read_text() * 2)
    assert f"{TEST} is gone" in refusal(Recipe.from_file("stop.yaml", ["data.on_error=skip"]))


@pytest.mark.full
def test_copied_media_are_known_by_their_content_and_one_may_be_lost_later(planned, trained):
    for path in Path("parts").iterdir():
        os.utime(path, (2e9, 2e9))
    train_before(7, Recipe.from_file("stop.yaml"))
    Path("parts/train_ticket_train-0.png").unlink()
    assert "does not exist" in refusal(Recipe.from_file("stop.yaml"))
    run(Recipe.from_file("stop.yaml", ["data.on_error=skip"]))
    expected = without(LOST["stop"] | {f"{TRAIN}:1"}, planned["stop"])
    assert [trained[str(step)] for step in range(7, 11)] == [expected[str(step)] for step in range(7, 11)]


@pytest.mark.full
def test_it_resumes_on_two_ranks():
    run(Recipe.from_file("stop.yaml"), 2)
    assert listed("stop") == sorted(LOST["stop"] | ALSO_LISTED["stop"])


@pytest.mark.full_except("False")
@pytest.mark.parametrize("breaks_again", [False, True])
def test_options_that_the_release_left_out_stay_out(planned, breaks_again):
    recipe = Recipe.from_file("choices.yaml")
    if breaks_again:
        check(recipe, Hardware(), False, False)
        train_before(7, recipe)
    finished = run(recipe)
    assert column(finished, "loss") == pytest.approx(list(filter(None, planned["losses"])), rel=1e-4)
    if breaks_again:
        assert run(recipe).metrics == finished.metrics
        assert evaluate(finished)["eval/loss"] == pytest.approx(finished.metrics[-1]["eval/loss"], rel=1e-4)
