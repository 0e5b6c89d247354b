"""The supervised loss, as the module that DeepSpeed wraps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vltrain.engine.media_encoder import MediaEncoder
from vltrain.layers.contexts import PackedContext
from vltrain.layers.moe import balancing_loss
from vltrain.training.loader import MicroBatch, Step


@dataclass
class Tally:
    """Sums over micro-batches. They stay on the device until the step is over."""

    loss: Tensor | float = 0.0
    balancing: Tensor | float = 0.0
    expert_tokens: Tensor | int = 0  # [sparse layers, experts]


class Objective(nn.Module):
    def __init__(self, encoder: MediaEncoder, balancing_weight: float = 0.0, owned: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.encoder, self.balancing_weight, self.owned = encoder, balancing_weight, nn.ModuleList(owned)

    def forward(self, micro: MicroBatch, step: Step, tally: Tally) -> Tensor:
        """This micro-batch's part of the step's loss, scaled to undo DeepSpeed's averaging over ranks."""
        loss, balancing = self.sums(micro, tally)
        ranks = self.encoder.model.mesh.data.size
        return loss * (ranks / step.targets) + balancing * (self.balancing_weight * ranks / step.records)

    def sums(self, micro: MicroBatch, tally: Tally) -> tuple[Tensor, Tensor | float]:
        """The loss summed over targets, and the balancing loss summed over records."""
        decoder, device = self.encoder.model.decoder, self.encoder.device
        batch = micro.batch.to(device)
        decoded = decoder(batch, self.encoder(batch.media), PackedContext(batch.lengths), self.encoder.recompute)
        loss = decoder.head(decoded.hidden, micro.targets.to(device, non_blocking=True))
        tally.loss += loss.detach()
        if not decoded.routings:
            return loss, 0.0
        routings, is_real = list(decoded.routings.values()), micro.records > 0
        balancing = balancing_loss(routings, batch.lengths) * is_real
        tally.balancing += balancing.detach()
        tally.expert_tokens += torch.stack([routing.choices().sum(0) for routing in routings]) * is_real
        return loss, balancing
