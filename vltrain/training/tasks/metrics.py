"""What a pair's rewards and a classifier's logits say of a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vltrain.models.heads import ScoreConfig

MAX_MATRIX_CLASSES = 200
COUNTS = ("records", "records_total", "cut_answers", "failed_answers")
"""What an evaluation says beside its scores."""


class Result(NamedTuple):
    """Of one record."""

    outputs: np.ndarray
    label: np.ndarray


def coverage(metrics: Mapping[str, Any]) -> list[str]:
    """An evaluation's counts, in words."""
    records, total, cut, failed = (int(metrics.get(name, 0)) for name in COUNTS)
    phrases = {
        f"{records} of {total} records": total,
        f"{cut} answer(s) cut at the length limit": cut,
        f"{failed} answer(s) lost to an error, such as an overflow": failed,
    }
    return [phrase for phrase, count in phrases.items() if count]


def metric_names(head: ScoreConfig | None) -> list[str]:
    """For a classifier's head, or else for pairs."""
    if not head or head.problem == "reward":
        return ["accuracy", "margin"]
    return ["mse", "correlation"] if head.problem == "regression" else ["accuracy", "macro_f1", "confusion_matrix"]


def measure(head: ScoreConfig | None, results: Mapping[int, Result], with_matrix: bool = False) -> dict[str, Any]:
    if not results:
        return {}
    outputs, labels = (
        np.array(column, np.float64) for column in zip(*(results[i] for i in sorted(results)), strict=True)
    )
    if not np.isfinite(outputs).all():  # an accuracy would still look like one
        return dict.fromkeys(metric_names(head)[:2])
    if not head or head.problem == "reward":
        values: list[Any] = [np.mean(outputs[:, 0] > outputs[:, 1]), np.mean(outputs[:, 0] - outputs[:, 1])]
    elif head.problem == "regression":
        values = [np.mean((outputs - labels) ** 2), _correlation(outputs, labels)]
    else:
        values = _classification(head, outputs, labels > 0, with_matrix)
    return {name: np.array(value).tolist() for name, value in zip(metric_names(head), values, strict=False)}


def _correlation(outputs: np.ndarray, labels: np.ndarray) -> float | None:
    """Pearson's, averaged over the outputs. It has no value when a side is constant."""
    outputs, labels = outputs - outputs.mean(0), labels - labels.mean(0)
    spread = np.sqrt((outputs**2).sum(0) * (labels**2).sum(0))
    return float(np.mean((outputs * labels).sum(0) / spread)) if spread.all() else None


def _classification(head: ScoreConfig, logits: np.ndarray, truth: np.ndarray, with_matrix: bool) -> list[Any]:
    is_single, classes = head.problem == "single_label", len(head.labels)
    found = logits.argmax(1)[:, None] == np.arange(classes) if is_single else logits > 0
    hits, mentions = (found & truth).sum(0), found.sum(0) + truth.sum(0)
    macro_f1 = np.mean(2 * hits[mentions > 0] / mentions[mentions > 0]) if mentions.any() else 1.0
    accuracy = np.mean((found == truth).all(1))
    if not with_matrix or (is_single and classes > MAX_MATRIX_CLASSES):
        return [accuracy, macro_f1]
    if is_single:
        confusion: np.ndarray = np.zeros((classes, classes), np.int64)
        np.add.at(confusion, (truth.argmax(1), logits.argmax(1)), 1)
    else:
        cells = [((truth == row) & (found == column)).sum(0) for row in (False, True) for column in (False, True)]
        confusion = np.stack(cells, 1).reshape(classes, 2, 2)
    return [accuracy, macro_f1, confusion]
