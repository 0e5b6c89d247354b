"""What every monitor is given, and what it is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vltrain.data.dataset import Dataset
from vltrain.training.callbacks import Ending
from vltrain.training.recipe.schema import Recipe
from vltrain.training.report.rows import Row
from vltrain.training.run.checkpoints import Origin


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
