"""The callback that writes a run's metrics, answers and skipped records to its folder."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from vltrain.data.dataset import Dataset
from vltrain.training.callbacks import Callback, Ending
from vltrain.training.run.folder import METRICS, RunFolder

logger = logging.getLogger(__name__)


class RunLog(Callback):
    def __init__(self, folder: RunFolder, datasets: Sequence[Dataset]) -> None:
        self._folder, self._datasets = folder, datasets
        self._reported: set[str] = set()
        self._report_skipped()

    def on_step(self, metrics: Mapping[str, Any]) -> None:
        self._report_skipped()
        self._folder.append(METRICS, metrics)

    def on_evaluation(self, metrics: Mapping[str, Any], records: Sequence[Mapping[str, Any]]) -> None:
        self._folder.append(METRICS, metrics)
        if records:
            self._folder.write_generations(metrics["step"], records)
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
