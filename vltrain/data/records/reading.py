"""How a file's rows are to be understood, and one such row."""

import io
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from vltrain.errors import UserError
from vltrain.platform.paths import typed_path

IN_MEMORY = "in-memory-"  # begins the name of a file that stores a Python caller's records
Column = tuple[str, str | tuple[str, ...]]
"""Our name for a field, and the file's column, or the several columns that make it up."""


@dataclass(frozen=True)
class Reading:
    columns: tuple[Column, ...] = ()
    tags: tuple[tuple[str, str], ...] = ()  # LLaMA-Factory's names for a message's keys and roles
    question: str | None = None  # for records that have none
    boxes: str | None = None  # "pixels" if those in the text are to be converted
    system: str | None = None  # for records that have none
    asks_in_messages: bool = False  # the question also goes to conversations that show only media, as when served
    encoding: str | None = None  # of text files that are not Unicode
    media_root: str | None = None  # where relative media paths start, in place of the file's folder

    def __repr__(self) -> str:
        """Answer files store a digest of this, so the later fields show only when they are set."""
        later = f", {self.system!r}, {self.asks_in_messages}" if self.system or self.asks_in_messages else ""
        later += f", encoding={self.encoding!r}" if self.encoding else ""
        later += f", media_root={str(typed_path(self.media_root).absolute())!r}" if self.media_root else ""
        first = f"columns={self.columns!r}, tags={self.tags!r}, question={self.question!r}, boxes={self.boxes!r}"
        return f"Reading({first}{later})"


class Row(NamedTuple):
    line: int  # in a file without lines, the row's number
    text: str  # JSON
    entry: int = 0  # its number in a JSON array, where a line may hold many
    fault: str | None = None  # of a row that could not be read at all


@lru_cache(maxsize=256)
def media_folder(file: Path, root: str | None) -> Path:
    """Where the relative paths in its rows start. The rows of an image folder are ours, and name its own files."""
    if file.is_dir():
        return file
    return typed_path(root) if root else Path() if re.match(f"{IN_MEMORY}[0-9a-f]{{16}}", file.name) else file.parent


def folded(name: str) -> str:
    """`Image Path`, `image-path` and `image_path` are one name."""
    return "_".join(name.lower().replace("-", " ").split())


def known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise UserError(f"'{name}' is no text encoding. Give Python's name for it, such as cp1252 or gbk") from None
    return name
