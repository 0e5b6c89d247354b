"""The output projection and its loss, a chunk of rows at a time, over a vocabulary that may be divided among ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vltrain.parallel.collectives import all_reduce
from vltrain.parallel.shards import Split

# A CPU is fastest on what fits its caches. A GPU reads all the weights for each chunk, and so needs long ones.
LOGITS_PER_CHUNK = {"cpu": 1 << 23, "cuda": 1 << 27}


def rows_per_chunk(columns: int, device_type: str) -> int:
    return max(256, LOGITS_PER_CHUNK[device_type] // columns)


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocabulary: Split, scale: float = 1.0
) -> Tensor:
    """The float32 sum of the rows' losses. Under tensor parallelism `hidden` gets this rank's part of its gradient."""
    return _LinearCrossEntropy.apply(hidden, weight, targets, vocabulary, scale, torch.is_grad_enabled())


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients while a chunk's logits exist, so that none are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, vocabulary: Split, scale: float, training: bool
    ) -> Tensor:
        group = vocabulary.group
        grad_hidden = torch.empty_like(hidden) if training and ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if training and ctx.needs_input_grad[1] else None
        total = hidden.new_zeros((), dtype=torch.float32)
        chunk = rows_per_chunk(vocabulary.local, hidden.device.type)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            logits = (hidden[rows] @ weight.T).float().mul_(scale)
            logits[:, vocabulary.held :] = -torch.inf
            logits -= all_reduce(logits.amax(1, keepdim=True), group, dist.ReduceOp.MAX)
            columns = targets[rows, None] - vocabulary.start
            is_local = (columns >= 0) & (columns < vocabulary.held)
            columns = columns * is_local
            target_logit = all_reduce(logits.gather(1, columns).where(is_local, 0.0), group)
            normaliser = all_reduce(logits.exp_().sum(1, keepdim=True), group)
            total += (normaliser.log() - target_logit).sum()
            if not training:
                continue
            grad_logits = logits.div_(normaliser).scatter_add_(1, columns, -is_local.float()).to(hidden.dtype)
            if grad_hidden is not None:
                grad_hidden[rows] = grad_logits @ weight
            if grad_weight is not None and hidden.dtype == torch.float32:
                grad_weight.addmm_(grad_logits.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ hidden[rows]
            del logits, grad_logits
        ctx.scale, ctx.dtype = scale, hidden.dtype
        ctx.save_for_backward(grad_hidden, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if saved is None else saved.mul_(grad * ctx.scale).to(ctx.dtype) for saved in ctx.saved_tensors)
        return (*scaled, None, None, None, None)
