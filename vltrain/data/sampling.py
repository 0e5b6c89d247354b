"""A random sample of the records of some files, which is the same every time."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
Read = Callable[[], Iterable[T]]


def in_sample_order(
    parts: Sequence[tuple[Read[T], float]], size: int, content: Callable[[T], bytes] | None = None
) -> Iterator[T]:
    """A sample of `size` items, in their own order, and then the others at random, to stand in for bad ones.

    Each part gives its weight's share, and at least one item. The others make up for a part that has too few.
    The seed is fixed, so that every run and command measures the same records. A part is read once for the sample.
    An item is drawn by its place, or else by its `content`, which outlasts the adding and sorting of items.
    """

    def turns(part: int, read: Read[T], weight: float) -> Iterator[tuple[float, int, int, T]]:
        return ((rank / weight, part, *each) for rank, each in enumerate(_shuffled(read, size, content)))

    merged = heapq.merge(*(turns(number, *part) for number, part in enumerate(parts)))
    yield from (item for *_, item in sorted(islice(merged, size), key=lambda each: each[1:3]))
    yield from (item for *_, item in merged)


def _shuffled(read: Read[T], size: int, content: Callable[[T], bytes] | None) -> Iterator[tuple[int, T]]:
    """With their places. Memory holds `size` items, and twice as many with each further reading."""

    def draw(place: int, item: T) -> bytes:
        number = place.to_bytes(8, "little")
        return hashlib.blake2b(content(item) if content else number, digest_size=16).digest() + number

    last = b""
    while True:
        drawn = ((draw(place, item), place, item) for place, item in enumerate(read()))
        batch = heapq.nsmallest(size, (each for each in drawn if each[0] > last))
        yield from (each[1:] for each in batch)
        if len(batch) < size:
            return
        last, size = batch[-1][0], 2 * size
