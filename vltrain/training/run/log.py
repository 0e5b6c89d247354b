"""The callback that writes a run's metrics, answers and skipped records to its folder."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from vltrain.data.dataset import Dataset
from vltrain.training.callbacks import Callback, Ending, evaluation_object
from vltrain.training.evaluation.evaluator import Evaluation
from vltrain.training.run.checkpoints import Progress
from vltrain.training.run.folder import METRICS, RunFolder

logger = logging.getLogger(__name__)


class RunLog(Callback):
    def __init__(self, folder: RunFolder, datasets: Sequence[Dataset]) -> None:
        self._folder, self._datasets = folder, datasets
        self._reported: set[str] = set()
        self._report_skipped()

    def on_step(self, metrics: Mapping[str, Any], progress: Progress) -> None:
        self._report_skipped()
        self._folder.append(METRICS, metrics)

    def on_evaluation(self, step: int, evaluation: Evaluation) -> None:
        self._folder.append(METRICS, evaluation_object(step, evaluation))
        if evaluation.rows:
            self._folder.write_generations(step, evaluation.rows)
        self._report_skipped()

    def on_end(self, ending: Ending) -> None:
        self._report_skipped()  # a step that lost all its records has no event

    def _report_skipped(self) -> None:
        faults = list({fault: None for dataset in self._datasets for fault in dataset.skipped})
        if len(faults) > len(self._reported):
            self._folder.note_faults(fault for fault in faults if fault not in self._reported)
            path = self._folder.write_skipped(faults)
            logger.warning("Skipped %d record(s), listed in %s. The first: %s", len(faults), path, faults[0])
            self._reported.update(faults)
