"""What a person sees while a run goes on: a bar on a terminal, plain lines in a log."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from vltrain.training.evaluation.coverage import COUNTS, coverage

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    def __init__(self, done: int, steps: int, visible: bool) -> None:
        self._done_before = done
        self._steps, self._step_seconds, self._last_line = steps, 0.0, -float("inf")
        self._console = Console(stderr=True, quiet=not visible, highlight=False, markup=False, soft_wrap=True)
        columns = (TextColumn("Training"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=self._console, disable=not (visible and self._console.is_terminal))
        self._task = self._bar.add_task("", total=steps, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def step(self, metrics: Mapping[str, Any]) -> None:
        step, seconds = metrics["step"], metrics["seconds"]
        # Recent steps count most, since steps get faster as the feature cache fills.
        self._step_seconds += (seconds - self._step_seconds) / min(step - self._done_before, 10)
        left = timedelta(seconds=round(self._step_seconds * (self._steps - step)))
        speed = f"{metrics['tokens_per_s']:,.0f} tokens/s" + (f"  MFU {metrics['mfu']:.0%}" if "mfu" in metrics else "")
        status = f"loss {metrics['loss']:.4f}  {speed}  {metrics['memory_gb']:.1f} GB  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable and (step == self._steps or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            self._console.print(f"step {step}/{self._steps}  {status}")

    def status(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._bar.update(self._task, description="")
        scores = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name not in COUNTS)
        notes = ", ".join(coverage(metrics))
        self._console.print(f"evaluation at step {step}:  {scores}" + f"  ({notes})" * bool(notes))
