"""What a person sees while a run goes on: a bar on a terminal, plain lines in a log."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.table import Column

from vltrain.platform.terminal import ProgressBar, activity
from vltrain.training.callbacks import Callback, Ending, numbers
from vltrain.training.evaluation.coverage import COUNTS, coverage

_SECONDS_AVERAGED = 3600  # for the time left; it must span several of the longest steps


class ProgressDisplay(Callback):
    def __init__(self, done_before: int, steps: int, visible: bool = True) -> None:
        self._done_before, self._steps, self._status = done_before, steps, ""
        self._shown: set[str] = set()
        # On a narrow terminal the numbers wrap, and none is cut.
        status = TextColumn("{task.description}", table_column=Column(overflow="fold"), markup=False)
        columns = ("Training", BarColumn(15), MofNCompleteColumn(), status)
        self._bar = ProgressBar(*columns, visible=visible, speed_estimate_period=_SECONDS_AVERAGED)
        self._task = self._bar.add_task("", total=steps)
        self._start_timing()
        self._bar.start()

    def _start_timing(self) -> None:
        self._bar.reset(self._task, completed=self._done_before)
        self._bar.advance(self._task, 0)  # so that the first step has a speed

    @contextmanager
    def showing(self, work: str) -> Iterator[None]:
        self._bar.update(self._task, description=f"{self._status}  {work.lower()}".strip(), refresh=True)
        with activity(work, is_routine=work in self._shown) if self._bar.disable else nullcontext():
            yield
        self._shown.add(work)
        self._bar.update(self._task, description=self._status)

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        self._bar.update(self._task, completed=step)
        parts = [
            *(f"loss {metrics['loss']:.4f}", f"lr {metrics['lr']:.2e}", f"grad norm {metrics['grad_norm']:.3g}"),
            *(f"epoch {metrics['epoch']:.2f}", f"{metrics['tokens_per_s']:,.0f} tokens/s"),
            *([f"MFU {metrics['mfu']:.0%}"] if "mfu" in metrics else []),
            f"memory {metrics['memory_gb']:.1f} GB",
        ]
        if (seconds := self._bar.tasks[0].time_remaining) is not None:
            parts.append(f"{timedelta(seconds=seconds)} left")
        self._status = "  ".join(parts)
        self._bar.update(self._task, description=self._status)
        self._bar.tell_log(f"step {step}/{self._steps}  {self._status}")

    def on_save(self, checkpoint: Path) -> None:
        self._bar.console.print(f"Saved the checkpoint {checkpoint}.")

    def on_evaluation(self, metrics: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> None:
        values = {name.removeprefix("eval/"): value for name, value in numbers(metrics).items()}
        if (step := values.pop("step")) == self._done_before:  # or its time would count as the first step's
            self._start_timing()
        scores = "  ".join(f"{name} {value:.4f}" for name, value in values.items() if name not in COUNTS)
        notes = ", ".join(coverage(values))
        self._bar.console.print(f"evaluation at step {step}:  {scores}" + (f"  ({notes})" if notes else ""))

    def on_end(self, ending: Ending) -> None:
        self._bar.stop()
