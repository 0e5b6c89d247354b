"""A task's loss, as the module that DeepSpeed wraps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from vltrain.layers.contexts import PackedContext
from vltrain.layers.dropout import DropoutKeys
from vltrain.layers.moe import balance
from vltrain.models.decoder import Decoded
from vltrain.models.media_encoder import MediaEncoder
from vltrain.training.batching.loader import Step
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.tasks.base import Result, Task


@dataclass
class Totals:
    """Over micro-batches. It stays on the device until the step is over."""

    loss: Tensor | float = 0.0
    balancing: Tensor | float = 0.0
    expert_tokens: Tensor | int = 0  # [sparse layers, experts]
    outputs: list[tuple[Sequence[int], Tensor, Tensor]] = field(default_factory=list)  # with indices and labels

    def results(self) -> dict[int, Result]:
        return {
            index: Result(*own)
            for indices, outputs, labels in self.outputs
            for index, *own in zip(indices, outputs.cpu().numpy(), labels.cpu().numpy(), strict=True)
        }


class Objective(nn.Module):
    def __init__(self, encoder: MediaEncoder, balancing_weight: float = 0.0, owned: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.encoder, self.balancing_weight = encoder, balancing_weight
        self.owned = nn.ModuleList(owned)

    def forward(self, micro: MicroBatch, task: Task, step: Step, totals: Totals) -> Tensor:
        """This micro-batch's part of the step's loss, scaled to undo DeepSpeed's averaging over ranks."""
        loss, balancing = self.sums(micro, task.for_step(step.weight, step.loss_tokens), totals)
        ranks = self.encoder.model.mesh.data.size
        return loss * (ranks / step.weight) + balancing * (self.balancing_weight * ranks / step.records)

    def sums(self, micro: MicroBatch, task: Task, totals: Totals) -> tuple[Tensor, Tensor | float]:
        """The task's loss and the balancing loss, summed over records."""
        micro, encoder = micro.to(self.encoder.device), self.encoder
        batch = micro.batch

        def decode() -> Decoded:
            context = PackedContext(batch.lengths, batch.starts)
            seed = micro.dropout_seed if torch.is_grad_enabled() else None  # a reference has no dropout
            keys = DropoutKeys.of(seed, micro.indices or [0], micro.record_lengths, encoder.device) if seed else None
            return encoder.model.decoder(batch, encoder(batch.media, seed), context, encoder.recompute, keys)

        loss, decoded, outputs = task(encoder.model, micro, decode)
        totals.loss += loss.detach()
        if outputs is not None and micro.records:
            labels = micro.labels.view(micro.records, len(micro.labels) // micro.records)
            totals.outputs.append((micro.indices, outputs.detach(), labels))
        if not decoded.routings:
            return loss, 0.0
        balancing, expert_tokens = balance(list(decoded.routings.values()), micro.record_lengths)
        balancing = balancing * (is_real := micro.records > 0)
        totals.balancing += balancing.detach()
        totals.expert_tokens += expert_tokens * is_real
        return loss, balancing
