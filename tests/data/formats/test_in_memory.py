"""Records that a Python caller holds."""

import io
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.data.formats.support import lay_out, picture, records_in, rows_in
from tests.support.samples import noise
from vltrain import UserError
from vltrain.data.formats.sources.in_memory import store_records
from vltrain.inputs.conversation import sources
from vltrain.inputs.media.images import ImageSource


def seen(path, **reading):
    """Each record's answer, and its images' pixels."""
    talks = (record.conversation(label_answers=True) for record in records_in(path, question="?", **reading))
    return [(turns[-1].text, *(each.load().tobytes() for each in sources(turns))) for turns in talks]


def test_an_image_is_the_same_in_every_form(tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, {"scans/a.png": picture(0)}))
    image = noise(8, 8, 0)
    forms = ["scans/a.png", Path("scans/a.png"), picture(0), image, np.asarray(image), [image], {"bytes": picture(0)}]
    records = [{"image": form, "answer": "A"} for form in forms]
    records.append([{"role": "user", "content": [{"type": "image", "image": image}]}, {"role": "gpt", "content": "A"}])
    assert seen(store_records(records, Path("run/data"))) == [("A", image.tobytes())] * len(records)
    under_root = store_records([{"image": "a.png", "answer": "A"}], Path("run/data"))
    assert seen(under_root, media_root="scans") == [("A", image.tobytes())]


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr", "I;16", "I", "F", "JPEG", "TIFF"])
def test_training_sees_the_pixels_that_the_engine_sees(tmp_path, mode):
    image = noise(9, 6, 1)
    if mode in ("JPEG", "TIFF"):
        (exif := Image.Exif())[0x0112] = 6
        image.save(content := io.BytesIO(), mode, exif=exif)
        image = Image.open(content)
    elif mode in ("I;16", "I", "F"):
        image = Image.fromarray(np.asarray(image)[..., 0].astype({"I;16": "u2", "I": "i4", "F": "f4"}[mode]) * 15)
    else:
        image = image.convert(mode)
    if "A" in mode:
        image.putalpha(noise(9, 6, 2).convert("L"))
    stored = seen(store_records([{"image": image, "answer": "A"}], tmp_path))
    assert stored == [("A", ImageSource(image).load().tobytes())]


def test_numpy_and_pandas_values_are_plain(tmp_path):
    cells = {"a": np.float32(9.4), "b": np.int64(7), "c": np.array([1, 2]), "d": np.str_("é"), "e": float("nan")}
    cells |= {"f": Decimal("9.40"), "g": date(2026, 1, 2), "h": np.datetime64("2026-01-02", "ns"), "i": np.bool_(1)}
    cells |= {"j": pd.NA, "k": pd.NaT}
    expected = (
        '{"a": 9.4, "b": 7, "c": [1, 2], "d": "é", "e": null, "f": 9.40, "g": "2026-01-02", "h": "2026-01-02", '
        '"i": true, "j": null, "k": null}\n'
    )
    assert store_records([cells], tmp_path).read_text("utf-8") == expected
    frame = pd.DataFrame({"question": ["Q", None], "answer": np.float32([9.4, 1.5])})
    assert rows_in(store_records(frame, tmp_path)) == [
        {"question": "Q", "answer": 9.4},
        {"question": None, "answer": 1.5},
    ]


def test_a_dataset_gives_the_rows_that_iterating_it_gives(tmp_path):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["glass", "paper", "tin"]))
    rows = {"image": [noise(4, 4, seed) for seed in range(150)], "label": [seed % 3 for seed in range(150)]}
    whole = datasets.Dataset.from_dict(rows, features)
    part = whole.shuffle(0).filter(bool, input_columns="label").select(range(5, 90))
    expected = [(features["label"].int2str(row["label"]), row["image"].tobytes()) for row in part]
    assert seen(path := store_records(part, tmp_path)) == expected
    splits = datasets.DatasetDict(train=whole, test=part.flatten_indices().with_format("numpy"))
    assert store_records(splits, tmp_path, "validation") == path
    changed = part.with_transform(lambda batch: {"image": batch["image"], "answer": ["A"] * len(batch["image"])})
    assert seen(store_records(changed, tmp_path)) == [("A", pixels) for _, pixels in expected]
    with pytest.raises(UserError, match=r"list\(dataset.take"):
        store_records(whole.to_iterable_dataset(), tmp_path)


def test_the_same_records_give_one_file_that_is_left_alone(tmp_path):
    def store(seed=0):
        return store_records([{"image": noise(8, 8, seed), "answer": "A"}], tmp_path)

    with ThreadPoolExecutor(8) as pool:
        ((path, _),) = set(pool.map(lambda _: (own := store(), own.stat().st_ino), range(16)))
    content = path.read_bytes()
    path.write_bytes(content[:20])
    assert store().read_bytes() == content and path.stat().st_mode & 0o077 == 0
    assert {each.name for each in tmp_path.iterdir()} - {".records.lock"} == {path.name} and store(1) != path


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"answer": "A"}, {"meta": {"tags": {1}}}], r'record 2 \(index 1\): "meta.tags" is a set'),
        ([{"answer": "A"}, "B"], r"record 2 .* is a str"),
        ([{"image": np.zeros((3, 8, 8), np.float32)}], r"record 1 .* no image"),
        ([{"image": np.zeros((3, 8, 8), np.uint8)}], r"record 1 .* no image"),
        ([{"image": Image.open(io.BytesIO(picture(0)[:60]))}], r"record 1 .* can't be read"),
        ({"question": ["Q"]}, "the data is a dict"),
        ([], "no records"),
    ],
)
def test_what_cannot_be_stored_is_named(tmp_path, records, message):
    with pytest.raises(UserError, match=message):
        store_records(records, tmp_path)
    assert not list(tmp_path.iterdir())
