"""A random sample of the records of some files, which is the same every time."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_sample_order(read: Callable[[], Iterable[T]], size: int) -> Iterator[T]:
    """A sample of `size` items, in their own order, and then the others at random, to stand in for bad ones.

    The seed is fixed, so that every run and command measures the same records. `read` is called once for the sample.
    """
    last = b""
    while True:
        drawn = ((_draw(place), place, item) for place, item in enumerate(read()))
        batch = heapq.nsmallest(size, (each for each in drawn if each[0] > last))
        yield from (item for *_, item in (batch if last else sorted(batch, key=lambda each: each[1])))
        if len(batch) < size:
            return
        last, size = batch[-1][0], 2 * size


def _draw(place: int) -> bytes:
    return hashlib.blake2b(place.to_bytes(8, "little"), digest_size=16).digest()
