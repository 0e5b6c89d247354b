"""Which records are held out for validation: whole groups, and none that an earlier run has trained on.

A record has keys: the digests of its images and videos, or of its question if it has no media. Records that share a
key, directly or through others, are a group.
"""

import base64
import hashlib
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from vltrain.errors import UserError

_LEAST_BITS, _BITS_PER_KEY = 1 << 22, 4
_NO_KEYS = np.zeros(0, np.int64)


class Keys(NamedTuple):
    """Each record has at least one, unless it only keeps its place."""

    records: np.ndarray
    values: np.ndarray  # int64


@dataclass(frozen=True)
class SplitHistory:
    """What the runs so far have held out, and what they have trained on.

    A run folder has lists of both. That of the trained keys is a Bloom filter with one hash, which may take a new key
    for a trained one, whose record is then merely not held out. A model that has left its run has only the seed and
    the cut-off, which tell nothing of private records.
    """

    seed: int  # the first run's
    cut_off: float = 1.0  # no key that draws less was trained on
    listed_below: float = 1.0  # a key that draws more may have been trained on without being listed
    held_out: np.ndarray | None = None  # unless only the cut-off is known
    trained: np.ndarray = field(default_factory=lambda: np.zeros(1, bool))  # its length is a power of two

    @classmethod
    def first(cls, seed: int) -> Self:
        return cls(seed, held_out=_NO_KEYS)

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        with suppress(ValueError, LookupError, TypeError, zlib.error):
            seed, cut_off = int(stored["seed"]), float(stored["cut_off"])
            if "trained" not in stored:
                return cls(seed, cut_off, cut_off)
            held_out = np.frombuffer(base64.b64decode(stored["held_out"]), "<i8")
            bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(stored["trained"])), np.uint8))
            if len(bits).bit_count() == 1:
                return cls(seed, cut_off, float(stored["listed_below"]), held_out, bits.view(bool))
        raise UserError("what the earlier run stored of its validation split is damaged. Restore its split.json.")

    def handed_on(self) -> dict[str, Any]:
        return {"seed": self.seed, "cut_off": self.cut_off}

    def stored(self) -> dict[str, Any]:
        assert self.held_out is not None
        lists = self.held_out.astype("<i8").tobytes(), zlib.compress(np.packbits(self.trained).tobytes())
        held_out, trained = (base64.b64encode(each).decode() for each in lists)
        return self.handed_on() | {"listed_below": self.listed_below, "held_out": held_out, "trained": trained}

    @property
    def has_held_out(self) -> bool:
        return self.held_out is None or bool(len(self.held_out))

    def after(self, trained: np.ndarray, held_out: np.ndarray) -> "SplitHistory":
        """Once a further run has trained on and held out these keys."""
        size = max(len(self.trained), _LEAST_BITS, 1 << (_BITS_PER_KEY * len(trained)).bit_length())
        bits = np.tile(self.trained, size // len(self.trained))
        bits[trained % size] = True
        held_out = np.union1d(_NO_KEYS if self.held_out is None else self.held_out, held_out)
        held_out = np.setdiff1d(held_out, trained[among(trained, held_out)])
        least, draws = float(self.draws(trained).min(initial=1)), self.draws(held_out)
        cut_off = _round_number_between(float(draws[draws < least].max(initial=0)), least)
        return SplitHistory(
            self.seed, self.cut_off if self.cut_off <= least else cut_off, self.listed_below, held_out, bits
        )

    def draws(self, keys: np.ndarray) -> np.ndarray:
        """From 0 to 1, by SplitMix64's mixing. Cut-offs are stored, so it must not change."""
        salt = np.frombuffer(hashlib.blake2b(str(self.seed).encode(), digest_size=8).digest(), "<u8")
        values = keys.view(np.uint64) ^ salt
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
        return np.asarray((values >> np.uint64(11)) / 2**53)

    def were_held_out(self, keys: np.ndarray) -> np.ndarray:
        return self.draws(keys) < self.cut_off if self.held_out is None else among(keys, self.held_out)

    def were_trained(self, keys: np.ndarray) -> np.ndarray:
        """Or may have been."""
        is_trained = self.trained[keys % len(self.trained)] | (self.draws(keys) >= self.listed_below)
        return np.asarray(is_trained & ~self.were_held_out(keys))


def _round_number_between(low: float, high: float) -> float:
    """With all its digits, a record's draw would tell whether a given record is that one."""
    return next((each for digits in range(17) if low < (each := round((low + high) / 2, digits)) <= high), high)


def among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each key is known. For millions of them it is many times quicker than `np.isin`."""
    known = np.sort(known)
    return np.asarray(np.searchsorted(known, keys) != np.searchsorted(known, keys, side="right"))


def groups_of(keys: Keys, records: int) -> np.ndarray:
    """For each record, its group's number, from 0."""
    _, first, inverse = np.unique(keys.values, return_index=True, return_inverse=True)
    links, root = np.stack([keys.records, keys.records[first][inverse]]), np.arange(records)
    while (links := links[:, root[links[0]] != root[links[1]]]).size:
        ends = root[links]
        np.minimum.at(root, ends.max(0), ends.min(0))
        while not np.array_equal(root, higher := root[root]):
            root = higher
    return np.unique(root, return_inverse=True)[1]


def hold_out(keys: Keys, parts: np.ndarray, wanted: int, earlier: SplitHistory) -> np.ndarray:
    """Whether each record is held out. `parts` has each one's part of a mixture, all of which keep some to train on.

    Groups that were held out stay so, unless a new record ties them to a trained one. New groups then bring the
    count as near to `wanted` as they can, and above 0 if they can.
    """
    groups = groups_of(keys, len(parts))
    sizes, of_key = np.bincount(groups), groups[keys.records]
    is_trained, is_kept = np.zeros((2, len(sizes)), bool)
    is_trained[of_key[earlier.were_trained(keys.values)]] = True
    is_kept[of_key[earlier.were_held_out(keys.values)]] = True
    is_kept &= ~is_trained
    kept = int(sizes[is_kept].sum())
    if not wanted:
        return np.asarray(is_kept[groups])

    least_keys = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(least_keys, of_key, keys.values)
    order = np.argsort(earlier.draws(least_keys))
    free = order[~(is_trained | is_kept)[order]]
    while True:
        is_held = is_kept.copy()
        is_held[free[_nearest(sizes[free], wanted - kept, 0 if kept else 1, len(parts) - kept - 1)]] = True
        is_emptied = np.bincount(parts, ~is_held[groups]) == 0
        if not len(own := free[among(free, groups[is_emptied[parts]])]):
            return np.asarray(is_held[groups])
        free = free[free != own[sizes[own].argmax()]]


def _nearest(sizes: np.ndarray, wanted: int, least: int, most: int) -> np.ndarray:
    """Which of these sizes give the sum that is nearest to `wanted`, within the bounds. Earlier ones are preferred.

    It is the subset-sum problem, with the sums that can be reached as the bits of a number. A million records have
    at most 1,400 different sizes.
    """
    chosen = np.zeros(len(sizes), bool)
    if wanted <= 0 or not len(sizes) or (limit := min(most, max(2 * wanted, int(sizes.min()))) + 1) <= 0:
        return chosen
    kinds, counts = (each.tolist() for each in np.unique(sizes, return_counts=True))
    reached = [1]  # with the first so many kinds
    for size, count in zip(kinds, counts, strict=True):
        sums, step = reached[-1], 1
        while count and size < limit:
            sums |= (sums << (size * min(step, count))) & ((1 << limit) - 1)
            count, step = count - min(step, count), 2 * step
        reached.append(sums)

    if not len(totals := least + np.flatnonzero(_bits(reached.pop(), limit)[least:])):
        return chosen
    left, first = int(totals[np.abs(totals - wanted).argmin()]), sizes[np.cumsum(sizes) <= wanted]
    for size in reversed(kinds):
        own = np.flatnonzero(sizes == size)
        possible = np.flatnonzero(_bits(reached.pop(), limit)[left::-size][: len(own) + 1])
        count = int(possible[np.abs(possible - np.count_nonzero(first == size)).argmin()])
        chosen[own[:count]] = True
        left -= count * size
    return chosen


def _bits(number: int, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(number.to_bytes(count // 8 + 1, "little"), np.uint8), bitorder="little")
