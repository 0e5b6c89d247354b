"""What the tasks that learn from a chosen and a rejected answer share."""

from typing import Any

import numpy as np

from vltrain.data.records.record import Record
from vltrain.data.records.spec import RecordSpec, Sides
from vltrain.inputs.processors.base import Processor
from vltrain.models.heads import ScoreConfig
from vltrain.training.tasks.base import Task


class Pairs(RecordSpec):
    is_pair = True

    def sides(self, record: Record, processor: Processor | None) -> Sides:
        record.refuse_masked()
        chosen, rejected, shared_turns = record.pair(processor)
        return Sides([chosen, rejected], shared_turns)


class Preference(Task):
    """Its first outputs are each pair's two rewards."""

    @classmethod
    def metric_names(cls, head: ScoreConfig | None) -> list[str]:
        return ["accuracy", "margin"]

    def metrics(self, outputs: np.ndarray, labels: np.ndarray, with_tables: bool) -> dict[str, Any]:
        chosen, rejected = outputs[:, 0], outputs[:, 1]
        return {"accuracy": np.mean(chosen > rejected), "margin": np.mean(chosen - rejected)}
