"""Rectangular parts of a tensor, which is all that any layout cuts a parameter into."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    start: tuple[int, ...]
    size: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        return math.prod(self.size)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.size, strict=True))

    def overlap(self, other: "Box") -> "Box":
        """It has no elements if they don't meet."""
        starts = tuple(map(max, self.start, other.start))
        stops = (min(ours.stop, theirs.stop) for ours, theirs in zip(self.slices, other.slices, strict=True))
        return Box(starts, tuple(max(0, stop - start) for start, stop in zip(starts, stops, strict=True)))

    def within(self, outer: "Box", moved_to: "Box | None" = None) -> "Box":
        """Counted from the corner of `outer`, or as it would lie if `outer` were at `moved_to`."""
        corner = moved_to.start if moved_to else (0,) * len(self.start)
        starts = zip(self.start, outer.start, corner, strict=True)
        return Box(tuple(start - old + new for start, old, new in starts), self.size)


def boxes_of_range(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Elements `start:stop` of a flattened tensor, as boxes that follow one another in memory."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        corner = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min(shape[dim] - corner[dim], (stop - start) // strides[dim])
        yield Box(corner, (*(1,) * dim, count, *shape[dim + 1 :]))
        start += count * strides[dim]
