"""An evaluation's metrics as functions of sums over its records."""

from collections.abc import Callable, Sequence

import numpy as np

from vltrain.training.compare.intervals import Statistic
from vltrain.training.compare.pairing import Pair
from vltrain.training.evaluation.metrics.rows import fraction
from vltrain.training.report.marking import regression_targets, reported_names, scores_of
from vltrain.training.report.rows import Row

Terms = Callable[[Row], Sequence[float] | None]


def statistics_of(pairs: Sequence[Pair]) -> dict[str, Statistic]:
    """Each metric that both sides have, over the records where both have it."""
    rows = [row for pair in pairs for row in pair[:2]]
    scores = {id(row): scores_of(row) for row in rows}

    def mean_terms(name: str) -> Terms:
        def terms(row: Row) -> Sequence[float] | None:
            if name not in scores[id(row)]:
                return None
            weight = row.get("tokens", 1) if name == "loss" else 1
            return fraction(row, name) or (scores[id(row)][name] * weight, weight)

        return terms

    found = {name: _statistic(pairs, mean_terms(name), _ratio) for name in reported_names(rows)}
    found["macro_f1"] = found.get("macro_f1") or _statistic(pairs, _class_terms(rows), _macro_f1)
    found["correlation"] = found.get("correlation") or _statistic(pairs, _moments, _correlation)
    return {name: each for name, each in found.items() if each}


def _statistic(pairs: Sequence[Pair], terms: Terms, of_sums: Callable[[np.ndarray], np.ndarray]) -> Statistic | None:
    both = {place: (a, b) for place, pair in enumerate(pairs) if (a := terms(pair.a)) and (b := terms(pair.b))}
    if not both:
        return None
    given = np.array(list(both.values()), np.float64)
    table = np.zeros((len(pairs), *given.shape[1:]))
    table[list(both)] = given
    return Statistic(table[:, 0], table[:, 1], of_sums, len(both))


def _ratio(sums: np.ndarray) -> np.ndarray:
    return sums[..., 0] / sums[..., 1]


def _class_terms(rows: Sequence[Row]) -> Terms:
    """Each class's hits, and then how often it is true or found."""
    classified = [row for row in rows if "reference_labels" in row]
    classes = sorted({name for row in classified for name in (*row["labels"], *row["reference_labels"])})

    def terms(row: Row) -> Sequence[float] | None:
        if "reference_labels" not in row:
            return None
        mentions = [(name in row["labels"]) + (name in row["reference_labels"]) for name in classes]
        return [*(each == 2 for each in mentions), *mentions]

    return terms


def _macro_f1(sums: np.ndarray) -> np.ndarray:
    hits, mentions = np.split(sums, 2, axis=-1)
    seen = (mentions > 0).sum(-1)
    return np.where(seen, (2 * hits / np.maximum(mentions, 1)).sum(-1) / seen, 1.0)


def _moments(row: Row) -> Sequence[float] | None:
    if not (targets := regression_targets(row)):
        return None
    return [term for x, y in zip(row["logits"], targets, strict=True) for term in (1, x, y, x * x, y * y, x * y)]


def _correlation(sums: np.ndarray) -> np.ndarray:
    """Pearson's, averaged over the outputs."""
    n, x, y, xx, yy, xy = np.moveaxis(sums.reshape(*sums.shape[:-1], -1, 6), -1, 0)
    spreads = np.stack([n * xx - x * x, n * yy - y * y])
    is_constant = (spreads <= 1e-12 * np.stack([n * xx, n * yy])).any(0)
    return np.asarray(np.where(is_constant, np.nan, (n * xy - x * y) / np.sqrt(spreads.prod(0))).mean(-1))
