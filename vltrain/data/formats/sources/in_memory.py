"""Records that a Python caller holds, stored as a data file."""

import base64
import hashlib
import io
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import IO, Any
from uuid import UUID

import numpy as np
from filelock import FileLock
from PIL import ExifTags, Image

from vltrain.data.formats.json import as_json
from vltrain.data.formats.splits import Wanted, chosen_split
from vltrain.data.formats.streams import IMAGE_START
from vltrain.data.records.reading import IN_MEMORY
from vltrain.errors import UserError, located
from vltrain.platform.paths import cause_and_cure, sync

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_ROWS_AT_ONCE = 64  # each may hold images
_FORMS = "Give a list of records, each a dict, or a datasets.Dataset."


def store_records(records: Any, folder: Path, purpose: str = "train") -> Path:
    """A file in that folder, whose line N is record N. Of a `DatasetDict`, the split for this `purpose` is taken.

    Its name follows from its content, so a run that is given the same records resumes, and ranks may all call this.
    """
    records = _chosen(records, purpose)
    is_table = _is_a(records, "datasets", "Dataset") and records.format["type"] != "custom"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            (partial := Path(scratch, "records")).touch(0o600)
            with partial.open("wb") as file:
                count = _write_table(records, file) if is_table else _write_lines(records, file)
            if not count:
                raise UserError(f"the data has no records. {_FORMS}")
            digest = _digest(partial)
            path = folder / f"{IN_MEMORY}{digest[:16]}.{'parquet' if is_table else 'jsonl'}"
            with FileLock(folder / ".records.lock"):  # a rank that reads the file must not see it replaced
                if not path.exists() or _digest(path) != digest:
                    sync(partial)
                    partial.replace(path)
    except OSError as error:
        raise UserError(f"the records can't be stored in {folder} {cause_and_cure(error)}.") from None
    return path


def _is_a(value: Any, library: str, *kinds: str) -> bool:
    """Without the library's slow import: nobody has its objects before that."""
    return library in sys.modules and isinstance(value, tuple(getattr(sys.modules[library], kind) for kind in kinds))


def _chosen(records: Any, purpose: str) -> Any:
    if _is_a(records, "datasets", "IterableDataset", "IterableDatasetDict"):
        raise UserError(
            "a streamed dataset may have no end, and every record is checked before it is used. Load it without "
            "streaming, or give list(dataset.take(count))."
        )
    if _is_a(records, "datasets", "DatasetDict"):
        return records[chosen_split(list(records), "the DatasetDict", Wanted(purpose))]
    if _is_a(records, "pandas", "DataFrame"):
        # Its own rows would turn a float32 of 9.4 into 9.399999618530273.
        columns = [records.iloc[:, index].array for index in range(records.shape[1])]
        return (dict(zip(records.columns, row, strict=True)) for row in zip(*columns, strict=True))
    if isinstance(records, Mapping | str | bytes) or not (isinstance(records, Iterable) or hasattr(records, "__len__")):
        raise UserError(f"the data is a {type(records).__name__}. {_FORMS}")
    return records if isinstance(records, Iterable) else map(records.__getitem__, range(len(records)))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_table(dataset: Any, file: IO[bytes]) -> int:
    """As Parquet, which keeps its classes' names, and its images as they were encoded."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not dataset.format["output_all_columns"]:
        dataset = dataset.select_columns(dataset.format["columns"])
    schema = dataset.features.arrow_schema
    try:
        with pq.ParquetWriter(file, schema) as writer:
            for batch in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
                writer.write_table(batch.select(schema.names).combine_chunks().cast(schema))
    except pa.ArrowException as error:
        raise UserError(f"the dataset can't be stored ({error}). Remove that column, or give list(dataset).") from None
    return len(dataset)


def _write_lines(records: Iterable[Any], file: IO[bytes]) -> int:
    number = 0
    for number, record in enumerate(records, 1):
        with located(f"record {number} (index {number - 1})"):
            is_conversation = isinstance(record, list) and all(isinstance(each, Mapping) for each in record)
            if not is_conversation and not isinstance(record, Mapping):
                raise UserError(f"it is a {type(record).__name__}. {_FORMS}")
            try:
                line = as_json(_plain({"messages": record} if is_conversation else record, ""))
            except RecursionError:
                raise UserError("it holds itself, or is nested too deeply. Flatten it.") from None
        file.write(line.encode(errors="surrogatepass") + b"\n")
    return number


def _plain(value: Any, key: str) -> Any:
    """As JSON can hold it, with media as data URLs."""
    if isinstance(value, Mapping):
        return {name: _plain(each, f"{key}.{name}" if key else str(name)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, key) for each in value]
    if isinstance(value, Image.Image):
        return _data_url(_encoded(value, key))
    if isinstance(value, bytes | bytearray):
        with suppress(UnicodeDecodeError):
            if not IMAGE_START.match(value) and not value.startswith(b"%PDF"):
                return value.decode()
        return _data_url(value)
    if isinstance(value, np.floating):
        return _plain(float(str(value)), key)  # the shortest decimal of its own precision
    if isinstance(value, np.generic):
        return _plain((value.astype("M8[us]") if isinstance(value, np.datetime64) else value).item(), key)
    if hasattr(value, "__array__"):
        return _plain(_of_array(value, key), key)
    if value is None or _is_a(value, "pandas.api.typing", "NAType") or value != value:
        return None
    if isinstance(value, str | int | float | Decimal):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, date | time | UUID):
        return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)
    raise UserError(
        f'"{key}" is a {type(value).__name__}. Give text, numbers, paths, bytes, PIL images, lists or dicts.'
    )


def _of_array(value: Any, key: str) -> Any:
    """Pixels become an image, or a video's frames."""
    try:
        array = np.asarray(value)
        if array.ndim in (2, 3) and array.dtype in (np.uint8, np.uint16):
            return Image.fromarray(array)
        if array.ndim < 3 or array.dtype == np.uint8:
            return list(array) if array.ndim else array[()]
    except (TypeError, RuntimeError):
        pass
    raise UserError(f'"{key}" is an array that is no image. Give a PIL image, or uint8 [height, width, 3].')


def _encoded(image: Image.Image, key: str) -> bytes:
    """Without loss, and with the EXIF tag that turns it upright."""
    try:
        image.load()
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        if image.mode not in (*_PNG_MODES, "I", "F", "CMYK", "I;16B"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        kind = "PNG" if image.mode in _PNG_MODES else "TIFF"
        image.copy().save(content := io.BytesIO(), kind, exif=exif, compress_level=1, compression="raw")
    except (OSError, ValueError, AssertionError, AttributeError) as error:
        raise UserError(
            f'the image under "{key}" can\'t be read ({error}). Keep its file open, or give its path.'
        ) from None
    return content.getvalue()


def _data_url(content: bytes | bytearray) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"
