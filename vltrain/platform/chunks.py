"""Cutting a list into runs of a bounded size."""

from collections.abc import Sequence


def fill_in_order(lengths: Sequence[int], capacity: int) -> list[slice]:
    """Runs of neighbours that fit the capacity together. An item over it goes alone."""
    starts, used = [0], 0
    for item, length in enumerate(lengths):
        if used and used + length > capacity:
            starts.append(item)
            used = 0
        used += length
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=True)]
