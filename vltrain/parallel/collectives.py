"""Collectives, and the pair of autograd functions that open and close a tensor-parallel region."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vltrain.parallel.mesh import Group


def all_reduce(tensor: Tensor, group: Group, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """In place, and without a gradient."""
    if group.size > 1:
        dist.all_reduce(tensor, op, group.handle)
    return tensor


def all_gather(tensor: Tensor, group: Group) -> list[Tensor]:
    if group.size == 1:
        return [tensor]
    tensor = tensor.contiguous()
    gathered = [torch.empty_like(tensor) for _ in range(group.size)]
    dist.all_gather(gathered, tensor, group.handle)
    return gathered


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad.clone(memory_format=torch.contiguous_format), ctx.group), None


class _SumOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        return all_reduce(tensor.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def sum_gradients(tensor: Tensor, group: Group) -> Tensor:
    """Hand a value that all ranks hold to work that they divide: each then sees only part of its gradient."""
    return _SumGradients.apply(tensor, group) if group.size > 1 and tensor.requires_grad else tensor


def sum_outputs(tensor: Tensor, group: Group) -> Tensor:
    """Add up the ranks' partial results."""
    return _SumOutputs.apply(tensor, group) if group.size > 1 else tensor
