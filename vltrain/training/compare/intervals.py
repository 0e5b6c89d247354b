"""How far a difference between two models may be chance: a paired bootstrap and a permutation test, by cluster.

Every metric is a function of sums over records, so a resample is one product of matrices.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
_RESAMPLES, _FEWEST_RESAMPLES, _DRAWS, _DRAWS_AT_ONCE = 10_000, 2_000, 50_000_000, 2_000_000
_ROUNDING = 1e-12


class Statistic(NamedTuple):
    a: np.ndarray  # [records, terms]
    b: np.ndarray
    of_sums: Callable[[np.ndarray], np.ndarray]  # [..., terms] to [...]
    records: int  # to which it applies; the others' terms are 0


class Estimate(NamedTuple):
    a: float
    b: float
    interval: tuple[float, float] | None  # of b - a
    p_value: float | None


def _chunks(clusters: int) -> Iterator[int]:
    total, size = min(_RESAMPLES, max(_FEWEST_RESAMPLES, _DRAWS // clusters)), max(1, _DRAWS_AT_ONCE // clusters)
    return (min(size, total - start) for start in range(0, total, size))


@np.errstate(all="ignore")  # a resample may hold no record to which a metric applies
def estimate(statistics: Mapping[str, Statistic], clusters: Sequence[int], seed: int) -> dict[str, Estimate]:
    count, rng = max(clusters) + 1, np.random.default_rng(seed)
    sums = {name: [_by_cluster(own, clusters, count) for own in (each.a, each.b)] for name, each in statistics.items()}
    resampled, permuted = ({name: list[np.ndarray]() for name in sums} for _ in range(2))
    for size in _chunks(count):
        drawn = rng.multinomial(count, np.full(count, 1 / count), size).astype(np.float64)
        swapped = rng.integers(0, 2, (size, count)).astype(np.float64)
        for name, (a, b) in sums.items():
            value, moved = statistics[name].of_sums, swapped @ (b - a)
            resampled[name].append(value(drawn @ b) - value(drawn @ a))
            permuted[name].append(value(b.sum(0) - moved) - value(a.sum(0) + moved))
    estimates = {}
    for name, (a, b) in sums.items():
        first, second = (float(statistics[name].of_sums(own.sum(0))) for own in (a, b))
        differences, by_chance = np.concatenate(resampled[name]), np.concatenate(permuted[name])
        if np.count_nonzero(a.any(1) | b.any(1)) < 2 or not np.isfinite(second - first):
            estimates[name] = Estimate(first, second, None, None)
            continue
        low, high = np.quantile(differences[np.isfinite(differences)], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        as_large = np.count_nonzero(~(np.abs(by_chance) < abs(second - first) - _ROUNDING))
        estimates[name] = Estimate(
            first, second, (float(low), float(high)), float((as_large + 1) / (len(by_chance) + 1))
        )
    return estimates


def _by_cluster(terms: np.ndarray, clusters: Sequence[int], count: int) -> np.ndarray:
    sums = np.zeros((count, terms.shape[1]))
    np.add.at(sums, np.array(clusters), terms)
    return sums
