"""What the training loop tells the rest of a run, and what they may ask of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from signal import Signals
from typing import Any

from vltrain.training.distributed.stopping import Stopped


@dataclass(frozen=True)
class Ending:
    """How a run ended. With neither text, it ran all its steps."""

    step: int  # the last one that was finished
    stopped_by: str | None = None  # such as "eval.patience" or "SIGTERM"
    error: str | None = None

    def after(self, error: BaseException | None) -> "Ending":
        if isinstance(error, Stopped):
            return Ending(self.step, Signals(error.signal).name)
        return replace(self, error=str(error) or repr(error)) if error else self


class Callback:
    """Its methods run on rank 0, inside the loop, so the other ranks wait for a slow one. See docs/python.md."""

    save_requested = False
    stop_requested = False

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        """After an update. The metrics are the step's object in metrics.jsonl."""

    def on_save(self, checkpoint: Path) -> None:
        """The checkpoint's folder is whole. If its step is evaluated, that comes next."""

    def on_evaluation(self, metrics: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> None:
        """The evaluation's object in metrics.jsonl, and the lines of its generations file."""

    def on_end(self, ending: Ending) -> None:
        """The run has finished, was stopped or has failed."""

    def request_save(self) -> None:
        """Keep a checkpoint of this step."""
        self.save_requested = True

    def request_stop(self) -> None:
        """Save this step, stop training and export the model."""
        self.stop_requested = True


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Without tables, and without metrics that have no value."""
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
