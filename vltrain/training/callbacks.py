"""What the training loop tells the rest of a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vltrain.training.evaluation.evaluator import Evaluation
from vltrain.training.run.checkpoints import Checkpoint, Progress


@dataclass(frozen=True)
class Ending:
    """How the loop ended. With neither text, it ran all its steps."""

    step: int  # the last one that was finished
    stopped_by: str | None = None  # such as "eval.patience" or "SIGTERM"
    error: str | None = None


class Callback:
    """Its methods run on rank 0, inside the loop, so the other ranks wait for a slow one."""

    def on_step(self, metrics: Mapping[str, Any], progress: Progress) -> None:
        """After an update. The metrics are the step's object in metrics.jsonl."""

    def on_save(self, checkpoint: Checkpoint) -> None:
        """The checkpoint is whole. If its step is evaluated, that comes next."""

    def on_evaluation(self, step: int, evaluation: Evaluation) -> None:
        """Step 0 is the model before training."""

    def on_end(self, ending: Ending) -> None:
        """The loop is over, whether it finished, was stopped or failed."""


def evaluation_object(step: int, evaluation: Evaluation) -> dict[str, Any]:
    """As it stands in metrics.jsonl."""
    return {"step": step, **{f"eval/{name}": value for name, value in evaluation.metrics.items()}}


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Without tables, and without metrics that have no value."""
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
