"""What a person sees while a run goes on: a bar on a terminal, plain lines in a log."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn

from vltrain.platform.terminal import ProgressBar
from vltrain.training.callbacks import Callback, Ending, numbers
from vltrain.training.evaluation.coverage import COUNTS, coverage
from vltrain.training.evaluation.evaluator import Evaluation
from vltrain.training.run.checkpoints import Checkpoint, Progress

_SECONDS_AVERAGED = 3600  # for the time left; it must span several of the longest steps


class ProgressDisplay(Callback):
    def __init__(self, progress: Progress, steps: int) -> None:
        self._done_before, self._steps = progress.step, steps
        columns = ("Training", BarColumn(), MofNCompleteColumn(), "{task.description}")
        self._bar = ProgressBar(*columns, speed_estimate_period=_SECONDS_AVERAGED)
        self._task = self._bar.add_task("evaluating" if progress.awaits_evaluation else "", total=steps)
        self._start_timing()
        self._bar.start()

    def _start_timing(self) -> None:
        self._bar.reset(self._task, completed=self._done_before)
        self._bar.advance(self._task, 0)  # so that the first step has a speed

    def on_step(self, metrics: Mapping[str, Any], progress: Progress) -> None:
        step = metrics["step"]
        self._bar.update(self._task, completed=step)
        parts = [f"loss {metrics['loss']:.4f}", f"{metrics['tokens_per_s']:,.0f} tokens/s"]
        if "mfu" in metrics:
            parts.append(f"MFU {metrics['mfu']:.0%}")
        parts.append(f"{metrics['memory_gb']:.1f} GB")
        if (seconds := self._bar.tasks[0].time_remaining) is not None:
            parts.append(f"{timedelta(seconds=seconds)} left")
        status = "  ".join(parts)
        self._bar.update(self._task, description="saving" if progress.is_saved else status)
        self._bar.tell_log(f"step {step}/{self._steps}  {status}")

    def on_save(self, checkpoint: Checkpoint) -> None:
        is_evaluated = checkpoint.manifest.progress.awaits_evaluation
        self._bar.update(self._task, description="evaluating" if is_evaluated else "")

    def on_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self._bar.update(self._task, description="")
        if step == self._done_before:  # or its time would count as the first step's, in the time left
            self._start_timing()
        metrics = numbers(evaluation.metrics)
        scores = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name not in COUNTS)
        notes = ", ".join(coverage(metrics))
        self._bar.console.print(f"evaluation at step {step}:  {scores}" + (f"  ({notes})" if notes else ""))

    def on_end(self, ending: Ending) -> None:
        self._bar.stop()
