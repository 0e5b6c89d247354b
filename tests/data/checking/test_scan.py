"""Which records are checked, and where. The result must be that of one process with an empty cache."""

import os
import shutil
from collections import Counter
from contextlib import closing
from itertools import count
from unittest.mock import patch

import pytest
import torch
from PIL import Image

from tests.support.data import dataset_of, on_cores, said
from tests.support.models.ours import pipeline_of
from tests.support.ranks import run_ranks
from tests.support.runs import recipe_for
from tests.support.samples import noise, write_records
from vltrain import UserError, train
from vltrain.data.checking.finding import Checker
from vltrain.data.index import ROW


@pytest.fixture(scope="module")
def pipeline(tiny):
    return pipeline_of(tiny("qwen2_5_vl"))


@pytest.fixture(autouse=True)
def _small_batches():
    with (
        patch("vltrain.data.checking.scan._BATCH", 2),
        patch("vltrain.data.checking.writing._RECORDS_AT_ONCE", 12),
        patch("vltrain.data.estimates.EXACT_RECORDS", 4),
    ):
        yield


@pytest.fixture
def checked(tmp_path):
    """Gives the process and the text of each record that was checked since the last call."""
    real, log = Checker.check, tmp_path / "checked.txt"

    def check(self, record, may_estimate):
        with log.open("a") as file:
            file.write(f"{os.getpid()} {record.text}\n")
        return real(self, record, may_estimate)

    def taken():
        lines = log.read_text().splitlines() if log.exists() else []
        log.write_text("")
        return [line.split(" ", 1) for line in lines]

    with patch.object(Checker, "check", check):
        yield taken


@pytest.fixture
def path(tmp_path):
    """Every third record has an image."""
    for number in range(0, 18, 3):
        noise(30 + 8 * number, 40, number).save(tmp_path / f"{number}.bmp")
    records = [
        said("Why? " * number, f"No. {number}", id=number) if number % 3 else said("What?", "x", image=f"{number}.bmp")
        for number in range(18)
    ]
    return write_records(tmp_path / "x.jsonl", records)


@pytest.fixture
def result(pipeline, path, tmp_path):
    numbers = count()

    def result(afresh=False):
        cache = tmp_path / f"cache-{next(numbers) if afresh else 'kept'}"
        with (
            patch.dict(os.environ, VLTRAIN_DATA_CACHE=str(cache)),
            closing(dataset_of(pipeline, path, skip=True)) as data,
        ):
            columns = {name: data.column(name).tolist() for name in ROW.names}
            return data.facts.model_dump(exclude={"sizes"}), columns, list(data.listing())

    return result


def splice(path, start, end, *lines):
    old = path.read_text().splitlines()
    path.write_text("\n".join([*old[:start], *lines, *old[end:]]))


def test_the_number_of_workers_changes_nothing(pipeline, path, result, checked):
    splice(path, 9, 9, '{"question": "No answer"}')
    splice(path, 7, 7, "{")
    with on_cores(1):
        alone = result(afresh=True)
    assert {pid for pid, _ in checked()} == {str(os.getpid())} and alone[0]["estimated"] == 14
    with on_cores(3):
        assert result(afresh=True) == alone
        assert len({pid for pid, _ in checked()} - {str(os.getpid())}) == 3
        with pytest.raises(UserError, match=r"x.jsonl:8: not valid JSON"):
            dataset_of(pipeline, path)


def same_size_and_time(image):
    status = image.stat()
    noise(*Image.open(image).size, 1).save(image)
    assert image.stat().st_size == status.st_size
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "nothing": (lambda path, image: None, 0),
    "chmod of the file": (lambda path, image: path.chmod(0o600), 0),
    "chmod of an image": (lambda path, image: image.chmod(0o600), 1),
    "same size and time": (lambda path, image: same_size_and_time(image), 1),
    "a larger image": (lambda path, image: noise(200, 100).save(image), 1),
    "a damaged image": (lambda path, image: image.write_bytes(b"?"), 1),
    "a mended image": (lambda path, image: noise(20, 20).save(image), 1),
    "an edited line": (lambda path, image: splice(path, 1, 2, '{"prompt": "é", "answer": "x"}'), 1),
    "an added line": (lambda path, image: splice(path, 8, 8, '{"prompt": "a", "answer": "b"}'), 1),
    "a removed line": (lambda path, image: splice(path, 5, 6), 0),
}


def test_only_what_has_changed_is_checked_again(path, result, checked):
    before = result()
    assert len(checked()) == 18
    for name, (change, records) in CHANGES.items():
        change(path, path.with_name("6.bmp"))
        after = result()
        assert len(checked()) == records, name
        assert (after == before) == (name == "nothing" or "chmod" in name), name
        assert after == before or after == result(afresh=True), name
        before, _ = after, checked()


def test_a_changed_image_costs_no_reading_and_leaves_a_running_job_alone(pipeline, path):
    with closing(dataset_of(pipeline, path)) as running:
        before = list(running.listing()), running.column("tokens").tolist()
        noise(200, 100).save(path.with_name("6.bmp"))
        with patch.object(type(running.files[0]), "records", side_effect=AssertionError):
            later = dataset_of(pipeline, path)
        assert later.lengths[6] == later.item(6).tokens != running.lengths[6]
        assert (list(running.listing()), running.column("tokens").tolist()) == before


def test_a_check_goes_on_from_where_it_stopped(pipeline, path, checked):
    real, calls = Checker.check, count()

    def interrupted(*arguments):
        if next(calls) == 6:
            raise KeyboardInterrupt
        return real(*arguments)

    path.with_name("9.bmp").rename(path.with_name("aside"))
    with patch.object(Checker, "check", interrupted), pytest.raises(KeyboardInterrupt):
        dataset_of(pipeline, path)
    for expected in (6 + 4, 2):  # the second time, only the batch that the bad record begins
        with pytest.raises(UserError, match=r"x.jsonl:10: .*9.bmp does not exist"):
            dataset_of(pipeline, path)
        assert len(checked()) == expected
    path.with_name("aside").rename(path.with_name("9.bmp"))
    assert len(dataset_of(pipeline, path)) == 18 and len(checked()) == 8


def test_a_bad_record_is_reported_before_a_later_fault_of_its_file(pipeline, tmp_path):
    (path := tmp_path / "x.json").write_text('[{"prompt": "a", "answer": "b"},\n{"prompt": "a"},\n{"prompt"]')
    with pytest.raises(UserError, match=r"x.json:2 \(record 2\)"):
        dataset_of(pipeline, path)


def test_one_worker_takes_all_records_of_a_video(pipeline, tmp_path, checked):
    """They are refused, since the files are absent, but that is found where they would be indexed."""
    records = [said(f"<video>{number}?", "x", videos=[f"{number % 3}.MP4"]) for number in range(36)]
    with on_cores(3):
        dataset_of(pipeline, write_records(tmp_path / "x.jsonl", [*records, said("Hi", "x")]), skip=True)
    takers = Counter((text[-8], pid) for pid, text in checked() if "MP4" in text)
    assert sorted(video for video, _ in takers) == ["0", "1", "2"] and len({pid for _, pid in takers}) == 3


def test_the_fields_that_are_not_used_are_counted(pipeline, tmp_path):
    records = [said("Hi", "x", id=number, **{f"note {number}": 1}) for number in range(5)]
    records.append(said("Hi", "x", id=9, chat_template_kwargs={"mood": "calm"}))
    path = write_records(tmp_path / "x.jsonl", records)
    expected = {"id": 6, **{f"note {number}": 1 for number in range(5)}, "chat_template_kwargs.mood": 1}
    assert dataset_of(pipeline, path).facts.unused == expected
    with patch("vltrain.data.checking.writing._MOST_UNUSED_FIELDS", 2):
        few = dataset_of(pipeline, shutil.copy(path, tmp_path / "y.jsonl")).facts.unused
    assert few == {"id": 6, "(other fields)": 5, "note 0": 1}


def _train_with_workers(recipe):
    """Gives the number of forks. The tokenizer and torch have used their threads, as has the watchdog."""
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    with on_cores(2), patch("vltrain.data.checking.scan._BATCH", 2), patch("os.fork", wraps=os.fork) as fork:
        train(recipe)
    return fork.call_count


@pytest.mark.full
@pytest.mark.gpus(2)
def test_one_rank_s_workers_check_for_all_ranks(tiny, path, tmp_path):
    recipe = recipe_for(tiny("qwen2_5_vl"), path, tmp_path / "run", data={"validation": path}, eval={"metrics": []})
    assert sum(run_ranks(2, _train_with_workers, recipe)) == 2 * 2  # for the training and the validation data
