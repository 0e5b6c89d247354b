"""Which records make up each step, and how ranks and micro-batches divide them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np


class Portion(NamedTuple):
    """A mixture's part: so many records in a row."""

    records: int
    weight: float


class Position(NamedTuple):
    """How far a run has come."""

    step: int = 0
    drawn: int = 0  # records, over all epochs


@dataclass(frozen=True)
class Plan:
    """A step's records depend on the seed and the step alone."""

    records: int
    batch_size: int
    seed: int
    mixture: tuple[Portion, ...] = ()  # each part fills its weight's share of an epoch
    start: Position = Position()  # of a run that goes on from another's checkpoint  # noqa: RUF009 (a tuple)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.records // self.batch_size)

    def drawn_after(self, step: int) -> int:
        """Steps count from 1. An epoch's last batch is short."""
        epoch, offset = divmod(self.start.drawn, self.records)
        steps, in_first = step - self.start.step, -((offset - self.records) // self.batch_size)
        if steps < in_first:
            return self.start.drawn + steps * self.batch_size
        epochs, steps = divmod(steps - in_first, self.steps_per_epoch)
        return (epoch + 1 + epochs) * self.records + steps * self.batch_size

    def epochs_after(self, step: int) -> float:
        return self.drawn_after(step) / self.records

    def last_step(self, epochs: float) -> int:
        """As in transformers, a part of an epoch is that share of its steps, rounded up."""
        whole, steps = divmod(share_of(epochs, self.steps_per_epoch), self.steps_per_epoch)
        wanted, first = whole * self.records + steps * self.batch_size, self.start.step
        return first + bisect_left(range(first, first + wanted + 1), wanted, key=self.drawn_after)

    def records_of(self, step: int) -> list[int]:
        epoch, offset = divmod(self.drawn_after(step - 1), self.records)
        order = _mixed(self.mixture, self.seed, epoch) if self.mixture else _order(self.records, self.seed, epoch)
        return order[offset:][: self.batch_size].tolist()


def share_of(share: float, count: int) -> int:
    """Rounded up, and in decimal, so that 0.1 of 30 is 3."""
    return math.ceil(Fraction(str(share)) * count)


@lru_cache(maxsize=2)
def _order(records: int, seed: int, *rounds: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy versions, unlike Generator's.
    return np.random.RandomState([seed % 2**32, seed >> 32, *rounds]).permutation(records)


@lru_cache(maxsize=2)
def _mixed(mixture: tuple[Portion, ...], seed: int, epoch: int) -> np.ndarray:
    """A part repeats no record before it has given all, and goes on where the last epoch left it."""
    total, drawn, first = sum(each.records for each in mixture), [], 0
    shares = np.array([each.weight for each in mixture]) / sum(each.weight for each in mixture)
    ends = np.rint(np.cumsum(shares) * (total - len(mixture))).astype(int)
    for part, (quota, (records, _)) in enumerate(zip((np.diff(ends, prepend=0) + 1).tolist(), mixture, strict=True)):
        start = epoch * quota
        rounds = range(start // records, -(-(start + quota) // records))
        stream = np.concatenate([_order(records, seed, each, part, 1) for each in rounds])
        drawn.append(first + stream[start % records :][:quota])
        first += records
    return np.concatenate(drawn)[_order(total, seed, epoch)]


def share_out(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's items. The costliest item left goes to the rank with the least work so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        rank = loads.index(min(loads))
        shares[rank].append(item)
        loads[rank] += costs[item]
    return shares


def fill_bins(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """First fit, longest first. An item over the capacity goes alone."""
    bins: list[list[int]] = []
    room: list[int] = []
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        index = next((index for index, left in enumerate(room) if lengths[item] <= left), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(capacity)
        bins[index].append(item)
        room[index] -= lengths[item]
    return bins
