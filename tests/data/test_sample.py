"""The sample of validation records, and a cache that users share."""

import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import dataset_of, said
from tests.support.models.ours import pipeline_of
from tests.support.samples import write_records
from vltrain.data.dataset import Dataset
from vltrain.data.formats.files import DataFile
from vltrain.data.index import Scope
from vltrain.data.items import ItemReader
from vltrain.data.records.spec import RecordSpec


@pytest.fixture(scope="module")
def pipeline(tiny):
    return pipeline_of(tiny("llama"))


@given(st.integers(0, 200), st.integers(1, 50))
def test_every_item_comes_once_and_a_larger_sample_holds_a_smaller(count, size):
    from vltrain.data.sampling import in_sample_order

    order, larger = (list(in_sample_order([(lambda: range(count), 1.0)], each)) for each in (size, size + 7))
    assert sorted(order) == list(range(count)) and order[:size] == sorted(order[:size])
    assert set(order[:size]) <= set(larger[: size + 7])


def test_a_sample_draws_on_all_files_and_replaces_bad_records(pipeline, tmp_path):
    files = [
        DataFile(write_records(tmp_path / name, [said(f"{n}?", name) if n % 10 else "{" for n in range(200)]))
        for name in ("a.jsonl", "b.jsonl")
    ]
    with closing(Dataset(files, ItemReader(RecordSpec(), pipeline, 99, False), True, Scope(200))) as data:
        places = [(record.file.name, record.line) for record in map(data.record, range(len(data)))]
        assert 80 < sum(name == "a.jsonl" for name, _ in places) < 120
        assert len(set(places)) == 200 and places == sorted(places) and data.total == 400


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as two users")
@pytest.mark.parametrize("mode", [0o1777, 0o755])
def test_two_users_share_a_cache(pipeline, monkeypatch, request, mode):
    request.addfinalizer(lambda: shutil.rmtree(folder))
    (folder := Path(tempfile.mkdtemp())).chmod(0o755)
    (folder / "cache").mkdir()
    (folder / "cache").chmod(mode)
    monkeypatch.setenv("VLTRAIN_DATA_CACHE", str(folder / "cache"))
    (path := write_records(folder / "x.jsonl", [said("Hi", "Hello")])).chmod(0o644)
    umask = os.umask(0)
    try:
        dataset_of(pipeline, path).close()
        os.seteuid(12345)
        assert dataset_of(pipeline, path).record(0).given == said("Hi", "Hello")
    finally:
        os.seteuid(0)
        os.umask(umask)
