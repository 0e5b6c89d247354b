"""What a run needs of each record, and of all together, as a folder of the cache holds it.

`index` has a `ROW` for each good record, and `records` its text and then its media's paths. `stamps` has the digests of
those media, and `keys` those by which records are grouped for a validation split.
`media` has, for each record with media files: its row, unless it is bad or of a sample; its number among all records;
and the states of those files.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from vltrain.errors import UserError

FILES = ("index", "records", "stamps", "keys", "media")
STAMP_BYTES, KEY_BYTES = 32, 8
# `offset`, `stamps` and `keys` are places in those files, and `size` and `paths` count the bytes from `offset` on.
_LONG_COLUMNS = ("offset", "stamps", "keys", "question")
COLUMNS = (
    *("size", "paths", "key_count", "file", "line", "entry"),
    *("tokens", "targets", "patches", "media_tokens", "handling"),
)
ROW = np.dtype([*((name, "<i8") for name in _LONG_COLUMNS), *((name, "<i4") for name in COLUMNS)])

Place = tuple[int, int, int]
"""A record's file by its number, since the sheets of a workbook have one name, and its line and entry."""


class Facts(BaseModel):
    """Of all records together."""

    counts: list[int]  # of good records, for each file
    total: int = 0  # with the bad ones, and those that a sample left out
    digests: list[str] = []  # of each file, as it was read
    media_fingerprints: list[str] = []  # for each file
    fingerprint: str = ""
    shapes: dict[str, int] = {}
    faults: list[str] = []
    notes: dict[str, tuple[int, str]] = {}  # how many records each holds for, and the first
    unused: dict[str, int] = {}  # how many records have each field that nothing reads
    label_sum: list[float] = []
    estimated: int = 0
    has_video: bool = False
    has_thought: bool = False
    sizes: list[int] = []  # of its `FILES`


@dataclass(frozen=True)
class Scope:
    """Which records are taken, and how closely they are looked at."""

    sample: int | None = None  # so many, drawn from all files
    decode: bool = False  # all media are decoded, and no length is estimated
    only: Collection[str] | None = None  # as `Record.where` names them
    first: int | None = None  # so many, without reading the rest
    places: Collection[Place] | None = None  # as if the files held no other records


class BadRecord(UserError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault} To leave out such records, set data.on_error to skip.")
        self.fault = fault


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
