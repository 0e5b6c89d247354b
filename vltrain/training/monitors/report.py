"""A run's report.html, made from the run folder's own results."""

import math
import time
from collections.abc import Sequence

import yaml

from vltrain.platform.paths import write_whole
from vltrain.training.callbacks import Ending
from vltrain.training.monitors.base import Watched
from vltrain.training.report.page import Column, Page, Status
from vltrain.training.report.rows import Row, shortened
from vltrain.training.report.thumbnails import Thumbnails
from vltrain.training.run.folder import METRICS, json_lines

_SECONDS_BETWEEN_WRITES = 60


class Report:
    def __init__(self, watched: Watched) -> None:
        self._watched, self._thumbnails = watched, Thumbnails(watched.validation)
        # The page that an interrupted run left says that it has ended.
        self._due = -math.inf if watched.resumed_at else time.monotonic() + _SECONDS_BETWEEN_WRITES
        self._cost = 0.0  # of the last write, in seconds of a core

    def metrics(self, metrics: Row) -> None:
        if time.monotonic() > self._due:
            began, before = time.thread_time(), self._cost
            self._write(None)
            self._cost = time.thread_time() - began
            # A long run's report takes longer, and may cost it no more than a hundredth of a core. One write that is
            # slow says nothing, since the first imports matplotlib, and one after an evaluation may shrink new images.
            self._due = time.monotonic() + max(_SECONDS_BETWEEN_WRITES, 100 * min(before, self._cost))

    def answers(self, step: int, rows: Sequence[Row]) -> None:
        """They are read from their file."""

    def close(self, ending: Ending) -> None:
        self._write(ending)

    def _write(self, ending: Ending | None) -> None:
        from vltrain.training.report.charts import charts  # matplotlib takes a moment

        folder, origin, recipe = self._watched.folder, self._watched.origin, self._watched.origin.recipe
        rows = list(json_lines(folder / METRICS))
        step = ending.step if ending else rows[-1]["step"] if rows else self._watched.resumed_at
        epoch = next((f", at epoch {row['epoch']:.3g}" for row in reversed(rows) if "epoch" in row), "")
        page = Page(
            folder.resolve().name,
            "training",
            f"{recipe['model']}, {recipe['task']}, in {origin.dtype}. Step {step} of {origin.steps}{epoch}.",
            self._columns([row for row in rows if "eval/loss" in row]),
            origin.head,
            _status(ending),
            list(charts(rows)),
            yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True),
        )
        write_whole(folder / "report.html", page.render(self._thumbnails))

    def _columns(self, evaluations: Sequence[Row]) -> list[Column]:
        """The first, the best and the last, so that the page doesn't grow with their number."""
        best = (self._watched.folder / "checkpoints" / "best").resolve().name if self._watched.recipe.eval.best else ""
        return [
            self._column(row, is_best)
            for row in evaluations
            if (is_best := f"step-{row['step']}" == best) or row is evaluations[0] or row is evaluations[-1]
        ]

    def _column(self, evaluation: Row, is_best: bool) -> Column:
        path = self._watched.folder / "generations" / f"step-{evaluation['step']}.jsonl"
        metrics = {name.removeprefix("eval/"): value for name, value in evaluation.items() if name.startswith("eval/")}
        title = f"step {evaluation['step']}{' (best)' * is_best}"
        return Column(title, metrics, list(json_lines(path)) if path.is_file() else [])


def _status(ending: Ending | None) -> Status:
    if not ending:
        now = time.strftime("%Y-%m-%d %H:%M %Z")
        return Status("running", f"The run was still training when this page was written, at {now}. Reload for more.")
    if ending.error:
        return Status("failed", f"The run failed after step {ending.step}: {shortened(ending.error)}")
    if ending.stopped_by:
        return Status("stopped", f"The run was stopped by {ending.stopped_by} after step {ending.step}.")
    return Status("finished", "Training has finished.")
