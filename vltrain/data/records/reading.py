"""How a file's rows are to be understood, and one such row."""

import io
from dataclasses import dataclass
from typing import NamedTuple

from vltrain.errors import UserError


@dataclass(frozen=True)
class Reading:
    columns: tuple[tuple[str, str], ...] = ()  # our name for a field, and the file's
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
        later += f", media_root={self.media_root!r}" if self.media_root else ""
        first = f"columns={self.columns!r}, tags={self.tags!r}, question={self.question!r}, boxes={self.boxes!r}"
        return f"Reading({first}{later})"


class Row(NamedTuple):
    line: int  # in a file without lines, the row's number
    text: str  # JSON
    entry: int = 0  # its number in a JSON array, where a line may hold many
    fault: str | None = None  # of a row that could not be read at all


def folded(name: str) -> str:
    """`Image Path`, `image-path` and `image_path` are one name."""
    return "_".join(name.lower().replace("-", " ").split())


def known_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise UserError(f"'{name}' is no text encoding. Give Python's name for it, such as cp1252 or gbk") from None
    return name
