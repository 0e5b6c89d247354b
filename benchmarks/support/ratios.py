"""How two sides' rounds are compared."""

from collections.abc import Sequence
from statistics import median


def ratio_of(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Round by round, since a shared machine's speed drifts."""
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
