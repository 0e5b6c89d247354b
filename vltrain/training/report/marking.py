"""Whether a record is right, from its scores. The report and `vltrain compare` both ask here."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

from vltrain.training.evaluation.coverage import JUDGE_METRIC, LOWER_IS_BETTER
from vltrain.training.evaluation.metrics.rows import aggregate, lower_is_better, whole_of, without_fields
from vltrain.training.report.rows import Row, has_failed

# What a right answer reaches. No box is ever exact, and an IoU of a half is what counts as found.
_TARGETS = {"box_iou": 0.5, "cer": 0.0, "wer": 0.0}
_UNBOUNDED = ("loss", "margin", "mse", JUDGE_METRIC)
_ROUNDING = 1e-9


def regression_targets(row: Row) -> list[float] | None:
    if "logits" not in row or row.get("probs") or "reference_labels" in row:
        return None
    given: list[Any] = row["reference"] if isinstance(row.get("reference"), list) else [row.get("reference")]
    return given if len(given) == len(row["logits"]) and all(type(each) in (int, float) for each in given) else None


def scores_of(row: Row) -> dict[str, float]:
    """The record's own part in the evaluation's metrics, under their names. Classes must have their names."""
    scores = {**row.get("metrics", {}), **{name: row[name] for name in (JUDGE_METRIC, "loss") if name in row}}
    if "chosen" in row:
        margin = row["chosen"]["score"] - row["rejected"]["score"]
        scores |= {"accuracy": float(margin > 0), "margin": margin}
    elif "reference_labels" in row:
        scores["accuracy"] = float(set(row["labels"]) == set(row["reference_labels"]))
    elif targets := regression_targets(row):
        scores["mse"] = fmean((found - true) ** 2 for found, true in zip(row["logits"], targets, strict=True))
    return {name: score for name, score in scores.items() if score is not None and math.isfinite(score)}


def reported_names(rows: Sequence[Row]) -> list[str]:
    """Of the rows' scores, with only the fields that are common enough to be reported."""
    reported, names = aggregate(rows), dict.fromkeys(name for row in rows for name in scores_of(row))
    return [name for name in names if name in reported or "/" not in name]


def _among(row: Row, metrics: Collection[str] | None) -> list[tuple[str, float]]:
    return [(name, score) for name, score in scores_of(row).items() if metrics is None or name in metrics]


class Marking:
    """For all the rows that are set side by side, since a user's own metric shows its range only by its values."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._lower, values = LOWER_IS_BETTER | lower_is_better(rows), defaultdict(list)
        for row in rows:
            for name, score in scores_of(row).items():
                values[name].append(score)
        self.names = list(values)
        self.targets = {name: target for name, own in values.items() if (target := self._target(name, own)) is not None}
        """The score that is right, for each metric that has one."""

    def _target(self, name: str, values: Sequence[float]) -> float | None:
        if name in _UNBOUNDED:
            return None
        if name in _TARGETS and (_TARGETS[name] or self.sign(name) < 0):  # a user's own cer may not say that it is ours
            return _TARGETS[name]
        is_share = min(values) >= 0 and max(values) <= 1 + _ROUNDING
        if self.sign(name) < 0:
            return 0.0 if is_share or min(values) == 0 else None
        return 1.0 if is_share else None

    def sign(self, name: str) -> int:
        """-1 where lower is better."""
        return -1 if whole_of(name) in self._lower else 1

    def reaches(self, name: str, score: float) -> bool | None:
        return self.sign(name) * (score - self.targets[name]) >= -_ROUNDING if name in self.targets else None

    def is_right(self, row: Row, metrics: Collection[str] | None = None) -> bool | None:
        """By these metrics, or else by all. None if no score says, as a loss or a regression's error doesn't."""
        if has_failed(row):
            return False
        marks = {self.reaches(name, score) for name, score in _among(row, metrics)}
        return False if False in marks else True if True in marks else None

    def merit(self, row: Row, metrics: Collection[str] | None = None) -> tuple[float, ...]:
        """Orders records from the worst to the best. The loss only breaks ties, since it doesn't score the answer."""
        scores = {name: self.sign(name) * score for name, score in _among(row, metrics)}
        loss = scores.pop("loss", 0.0)
        wholes = without_fields(scores)
        marked = [
            score - self.sign(name) * self.targets[name] for name, score in wholes.items() if name in self.targets
        ]
        others = [score for name, score in wholes.items() if name not in self.targets]
        rank = -1 if has_failed(row) else {False: 0, None: 1, True: 2}[self.is_right(row, metrics)]
        return rank, fmean(marked or [0]), sum(others), loss

    def count(self, rows: Iterable[Row], metrics: Collection[str] | None = None) -> tuple[int, int]:
        """How many are wrong, and how many are marked at all."""
        marks = [self.is_right(row, metrics) for row in rows]
        return marks.count(False), len(marks) - marks.count(None)
