"""The scores in a row of an answer file, and their totals over many rows. Nothing here runs a metric.

A row has `metrics`, a score or None by name, where `name/key` is a field of a JSON answer or a key of a custom metric's
mapping. It may have `metric_weights`, the reference's length for an error rate, and `lower_is_better`, a list of names.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MAX_PARTS = 50  # of one metric, since a JSON answer's keys may be data, such as the names of the goods on a receipt


def whole_of(name: str) -> str:
    """The metric that `name/key` is a part of."""
    return name.partition("/")[0]


def without_fields(scores: Mapping[str, float]) -> dict[str, float]:
    """A metric stands for its parts. A custom metric's mapping has only its keys, which stay."""
    return {name: score for name, score in scores.items() if "/" not in name or whole_of(name) not in scores}


def question_in(row: Mapping[str, Any]) -> str:
    return next((turn["content"] for turn in reversed(row.get("prompt", ())) if turn["role"] == "user"), "")


def lower_is_better(rows: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    """Each of the names holds for its parts too."""
    return frozenset(name for row in rows for name in row.get("lower_is_better", ()))


def fraction(row: Mapping[str, Any], name: str) -> tuple[float, float] | None:
    """What the row adds to the numerator and the denominator of the total. None if it is left out."""
    if (score := row.get("metrics", {}).get(name)) is None:
        return None
    weight = row.get("metric_weights", {}).get(name, 1)
    return score * (weight or 1), weight  # edits count also where the reference is empty


def aggregate(rows: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """Each metric over the rows to which it applies, and then its most common parts. One that failed has no value."""
    parts = defaultdict[str, Counter[str]](Counter)
    for name in (name for row in rows for name in row.get("metrics", ())):
        parts[whole_of(name)].update([name] if "/" in name else [])
    totals: dict[str, float | None] = {}
    for whole, counts in parts.items():
        overall = _total(rows, whole)
        if overall is not None or not counts:  # a mapping has only its parts
            totals[whole] = overall
        if overall is None or math.isfinite(overall):
            totals |= {name: _total(rows, name) for name, _ in counts.most_common(MAX_PARTS)}
    return {name: finite(total) for name, total in totals.items()}


def _total(rows: Sequence[Mapping[str, Any]], name: str) -> float | None:
    if not (fractions := [each for row in rows if (each := fraction(row, name))]):
        return None
    above, below = map(math.fsum, zip(*fractions, strict=True))
    return above / (below or 1)


def finite(score: float | None) -> float | None:
    """JSON has no NaN."""
    return score if score is not None and math.isfinite(score) else None
