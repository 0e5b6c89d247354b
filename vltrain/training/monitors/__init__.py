"""Where a run can be watched: its report, TensorBoard, and Weights & Biases. None of them can stop it."""

import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from vltrain.training.callbacks import Callback, Ending
from vltrain.training.monitors.base import Monitor, Watched
from vltrain.training.monitors.loggers import TensorBoard, WeightsAndBiases
from vltrain.training.monitors.report import Report
from vltrain.training.recipe.schema import Recipe

logger = logging.getLogger(__name__)

SECONDS_TO_FINISH = 120
_KINDS: dict[str, Callable[[Watched], Monitor]] = {
    "report": Report,
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}
_FAILURES_IN_A_ROW = 3


def usable_monitors(recipe: Recipe) -> list[str]:
    """Warns of each one that is asked for and not installed."""
    wanted = [key for key in _KINDS if getattr(recipe.log, key)]
    missing = [key for key in wanted if key != "report" and not find_spec(key)]
    for key in missing:
        where = recipe.where(f"log.{key}")
        logger.warning("%s: %s is not installed, so nothing is logged to it. Run: pip install %s", where, key, key)
    return [key for key in wanted if key not in missing]


class _Worker:
    """A thread for each monitor, so that a slow network delays neither a step nor another monitor."""

    def __init__(self, key: str, watched: Watched) -> None:
        self.key, self.events = key, queue.SimpleQueue[tuple[Any, ...]]()
        self.thread = threading.Thread(target=self._run, args=(watched,), name=f"vltrain-{key}", daemon=True)
        self.thread.start()

    def _run(self, watched: Watched) -> None:
        monitor, failures, method = None, 0, ""
        try:
            monitor = _KINDS[self.key](watched)
        except Exception as error:  # a library's, of any class
            logger.warning("log.%s can't start (%s). Training goes on without it.", self.key, error)
        while method != "close":
            method, *arguments = self.events.get()
            try:
                if monitor and (failures < _FAILURES_IN_A_ROW or method == "close"):
                    getattr(monitor, method)(*arguments)
                    failures = 0
            except Exception as error:
                failures += 1
                without = " without it" if failures >= _FAILURES_IN_A_ROW else ""
                logger.warning("log.%s failed (%s). Training goes on%s.", self.key, error, without)


class Monitors(Callback):
    """The one callback that feeds them all."""

    def __init__(self, watched: Watched, keys: Sequence[str] | None = None) -> None:
        self._workers = [_Worker(key, watched) for key in keys or usable_monitors(watched.recipe)]

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        self._send("metrics", dict(metrics))

    def on_evaluation(self, metrics: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> None:
        self._send("metrics", metrics)
        if records:
            self._send("answers", metrics["step"], records)

    def on_end(self, ending: Ending) -> None:
        self._send("close", ending)
        for worker in self._workers:
            worker.thread.join(SECONDS_TO_FINISH)
            if worker.thread.is_alive():
                logger.warning("log.%s has not finished in %d seconds, and is left.", worker.key, SECONDS_TO_FINISH)

    def _send(self, *event: Any) -> None:
        for worker in self._workers:
            worker.events.put(event)


def report_failure(watched: Watched, ending: Ending) -> None:
    """One that comes after the loop, when the report already says that training has finished."""
    if watched.recipe.log.report:
        Monitors(watched, ["report"]).on_end(ending)
