"""Parquet and Arrow, as the `datasets` library writes them, and its hub."""

import base64
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from vltrain.data.records.fields import NAMES
from vltrain.data.records.reading import Reading, Row, folded
from vltrain.errors import UserError

_ROWS_AT_ONCE = 64  # each may hold images


def _batches(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        start = file.read(6)
        file.seek(0)
        if start.startswith(b"PAR1"):
            yield from pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
        elif start == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


def arrow_rows(path: Path, reading: Reading) -> Iterator[Row]:
    number, features = 0, None
    answers = {*NAMES["answer"], *(folded(theirs) for ours, theirs in reading.columns if ours in NAMES["answer"])}
    try:
        for batch in _batches(path):
            features = features or datasets.Features.from_arrow_schema(batch.schema)
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                    # A null in an answer is part of its JSON.
                    plain = {key: _plain(each, features.get(key), folded(key) in answers) for key, each in row.items()}
                    yield Row(number := number + 1, json.dumps(plain, ensure_ascii=False, default=str))
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"{path} is damaged, or neither Parquet nor Arrow ({error}). Write it again.") from None


def _plain(value: Any, feature: Any, keeps_nulls: bool) -> Any:
    """As JSON would hold it: classes by name, media as data URLs, and without the nulls that pad a struct."""
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, dict):
        inner = feature if isinstance(feature, dict) else {}
        return {
            key: _plain(each, inner.get(key), keeps_nulls)
            for key, each in value.items()
            if each is not None or keeps_nulls
        }
    if isinstance(value, list):
        return [_plain(each, getattr(feature, "feature", None), keeps_nulls) for each in value]
    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int):
        return feature.names[value] if 0 <= value < len(feature.names) else None
    if isinstance(feature, datasets.Json) and isinstance(value, str):
        return json.loads(value)
    return None if isinstance(value, float) and math.isnan(value) else value


def hub_splits(name: str, config: str | None) -> dict[str, list[Path]]:
    """Downloads the dataset, and gives each split's Arrow files."""
    try:
        splits = datasets.load_dataset(name, config)
    except Exception as error:  # the hub client passes on its transport's errors as well as its own
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise UserError(
            f"there is no file or folder '{name}' in {Path.cwd()}, and the hub did not give such a dataset ({reason}). "
            "Correct the name."
        ) from None
    return {str(split): [Path(each["filename"]) for each in rows.cache_files] for split, rows in splits.items()}
