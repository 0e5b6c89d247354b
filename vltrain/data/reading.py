"""How a file's rows are to be understood, and one such row."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Reading:
    columns: tuple[tuple[str, str], ...] = ()  # our name for a field, and the file's
    tags: tuple[tuple[str, str], ...] = ()  # LLaMA-Factory's names for a message's keys and roles
    question: str | None = None  # for records that have none
    boxes: str | None = None  # "pixels" if those in the text are to be converted


class Row(NamedTuple):
    line: int  # in a file without lines, the row's number
    text: str  # JSON
    entry: int = 0  # its number in a JSON array, where a line may hold many
    fault: str | None = None  # of a row that could not be read at all


def folded(name: str) -> str:
    """`Image Path`, `image-path` and `image_path` are one name."""
    return "_".join(name.lower().replace("-", " ").split())
