"""A record as tokens and media, ready to be packed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vltrain.data.dataset import Dataset
from vltrain.data.items import Item
from vltrain.data.packing import NOTHING, Segment, branches
from vltrain.errors import located
from vltrain.inputs.processors.base import Processor
from vltrain.models.batch import Media


@dataclass(frozen=True)
class Example:
    index: int
    item: Item
    segments: Sequence[Segment]
    targets: np.ndarray  # the token after each wanted row, unless the rows are pooled
    weights: np.ndarray | None = None  # of the targets, unless all are 1

    @property
    def media(self) -> list[Media]:
        return [item for segment in self.segments for item in segment.media]

    @property
    def learns_from_media(self) -> bool:
        pairs = zip(self.item.sequences, self.item.rows, strict=True)
        return any(span.start <= rows[-1] for encoded, rows in pairs for span in encoded.spans)


def load_example(dataset: Dataset, index: int, step: int | None = None) -> Example:
    """Its media are not decoded yet. Only for a `step` is it transformed."""
    item = dataset.transform.item(dataset, index, step) if dataset.transform and step else dataset.item(index)
    with located(dataset.record(index).where):
        example = example_of(index, item, dataset.pipeline.processor)
    return replace(example, targets=NOTHING.rows) if dataset.reader.spec.is_scored else example


def example_of(index: int, item: Item, processor: Processor) -> Example:
    own = [processor.media(layout) for layout in item.layouts]
    count = len(item.sequences[0].layouts)
    by_side = own[:count], own[: item.shared_media] + own[count:]  # a pair has its first media in common
    media = [by_side[side][: len(each.layouts)] for side, each in zip(item.sides, item.sequences, strict=True)]
    targets = [encoded.tokens[encoded.trained] for encoded in item.sequences]
    weights = [None if each.weights is None else each.weights[each.trained] for each in item.sequences]
    segments = branches(item.sequences, media, item.shared, item.rows)
    return Example(index, item, segments, np.concatenate(targets), joined_weights(weights, targets))


def joined_weights(weights: Sequence[np.ndarray | None], targets: Sequence[np.ndarray]) -> np.ndarray | None:
    if all(each is None for each in weights):
        return None
    pairs = zip(weights, targets, strict=True)
    return np.concatenate([np.ones(len(own), np.float32) if each is None else each for each, own in pairs])
