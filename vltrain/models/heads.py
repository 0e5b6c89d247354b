"""What turns the decoder's hidden states into an output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vltrain.ops.cross_entropy import linear_cross_entropy
from vltrain.parallel.collectives import sum_gradients
from vltrain.parallel.shards import Shard, Split


class LanguageHead(nn.Module):
    def __init__(self, vocabulary: Split, width: int, scale: float) -> None:
        super().__init__()
        self.vocabulary, self.scale = vocabulary, scale
        self.weight = nn.Parameter(torch.empty(vocabulary.local, width))
        self.shards = {"weight": Shard(-2, {"": vocabulary})}

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """The summed loss on `targets`; without them, float32 logits over the whole vocabulary."""
        if targets is None:
            return self.vocabulary.gather(F.linear(hidden, self.weight), -1).float() * self.scale
        hidden = sum_gradients(hidden, self.vocabulary.group)
        return linear_cross_entropy(hidden, self.weight, targets, self.vocabulary, self.scale)
