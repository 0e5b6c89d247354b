"""Examples, packed for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from vltrain.data.packing import NOTHING, pack
from vltrain.models.batch import Batch
from vltrain.platform.transfer import send
from vltrain.training.batching.example import Example, joined_weights


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    targets: Tensor
    labels: Tensor  # the records', end to end
    indices: Sequence[int]  # none in a batch that only keeps this rank in step with the others
    record_lengths: Sequence[int]
    row_counts: Sequence[int]  # of each conversation
    weights: Tensor | None = None  # of the targets, unless all are 1
    dropout_seed: str | None = None  # of the step, if LoRA has dropout

    @property
    def records(self) -> int:
        return len(self.indices)

    @staticmethod
    def of(examples: Sequence[Example]) -> "MicroBatch":
        segments = [segment for example in examples for segment in example.segments] or [NOTHING]
        targets = [example.targets for example in examples]
        weights = joined_weights([example.weights for example in examples], targets)
        return MicroBatch(
            pack(segments),
            torch.from_numpy(np.concatenate([NOTHING.rows, *targets])),
            torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *(example.item.label for example in examples)])),
            [example.index for example in examples],
            [example.item.tokens for example in examples] or [len(NOTHING.tokens)],
            [count for example in examples for count in example.item.row_counts],
            None if weights is None else torch.from_numpy(weights),
        )

    def to(self, device: torch.device) -> "MicroBatch":
        targets, labels = (send(tensor, device) for tensor in (self.targets, self.labels))
        weights = None if self.weights is None else send(self.weights, device)
        return replace(self, batch=self.batch.to(device), targets=targets, labels=labels, weights=weights)
