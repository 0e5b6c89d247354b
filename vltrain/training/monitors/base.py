"""What every monitor is given, and how it shows a validation record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from vltrain.data.dataset import Dataset
from vltrain.engine.frontend.response_parser import parse_whole
from vltrain.errors import UserError
from vltrain.inputs.conversation import sources
from vltrain.inputs.media.images import ImageSource
from vltrain.inputs.media.videos import FrameList, VideoFile
from vltrain.inputs.response_format import ResponseFormat
from vltrain.training.callbacks import Ending
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Origin

Row = Mapping[str, Any]
Place = tuple[str, int, int]

SHOWN_RECORDS, _SHOWN_MEDIA, _SIDE = 200, 4, 384


class Monitor(Protocol):
    def metrics(self, metrics: Row) -> None:
        """An object of metrics.jsonl."""

    def answers(self, step: int, rows: Sequence[Row]) -> None:
        """The lines of a generations file."""

    def close(self, ending: Ending) -> None: ...


@dataclass(frozen=True)
class Watched:
    recipe: Recipe
    origin: Origin
    validation: Dataset | None
    folder: Path
    resumed_at: int

    @cached_property
    def _indices(self) -> dict[Place, int]:
        records = map(self.validation.record, range(len(self.validation))) if self.validation else ()
        return {(str(record.file), record.line, record.entry): index for index, record in enumerate(records)}

    def thumbnails(self, place: Place) -> list[Image.Image]:
        """Of a validation record's images, and of its videos' first frames."""
        if not self.validation or (index := self._indices.get(place)) is None:
            return []
        try:
            media = sources(self.validation.reader.as_written(self.validation.record(index)))[:_SHOWN_MEDIA]
            images = [
                each.load() if isinstance(each, ImageSource) else next(each.frames([0]))
                for each in media
                if isinstance(each, ImageSource | VideoFile | FrameList)
            ]
        except UserError:  # they have moved since
            return []
        for image in images:
            image.thumbnail((_SIDE, _SIDE))
        return images


def place_of(row: Row) -> Place:
    """Rows are matched by this, since a record may be skipped in one evaluation and not in the next."""
    return row["file"], row["line"], row.get("record", 0)


def is_cut(row: Row) -> bool:
    return row.get("finish_reason") == "length"


def prompt_of(row: Row) -> str:
    turns = row["prompt"]
    return "\n".join(turn["content"] if len(turns) == 1 else f"{turn['role']}: {turn['content']}" for turn in turns)


def reference_of(row: Row) -> str:
    if "chosen" in row:
        return f"Chosen: {row['chosen']['answer']}\nRejected: {row['rejected']['answer']}"
    reference = row.get("reference", "")
    return ", ".join(map(str, reference)) if isinstance(reference, list) else _without_thought(str(reference))


def answer_of(row: Row) -> str:
    """What the model wrote, or how it scored."""
    if "chosen" in row:
        return f"{row['chosen']['score']:.3f} for the chosen, {row['rejected']['score']:.3f} for the rejected"
    if "logits" not in row:
        return _without_thought(row["answer"])
    if row.get("probs"):
        return ", ".join(row["labels"])
    return ", ".join(f"{logit:.3f}" for logit in row["logits"])


def _without_thought(text: str) -> str:
    """A line still has it where the template knows of no thoughts."""
    return parse_whole(text, ResponseFormat()).text
