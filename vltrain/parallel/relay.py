"""Passing a step from one pipeline stage to the next, and its output back to the first."""

from collections import deque
from typing import Any

from torch import Tensor

from vltrain.parallel.mesh import ALONE, Group

_TENSORS_PER_STEP = 2  # hidden states, and features for the layers that add them


class Relay:
    """Sending doesn't wait, so the stages work on different steps at once.

    The way back has a group of its own: NCCL orders all transfers between two ranks of a group, which would deadlock.
    """

    def __init__(self, onward: Group = ALONE, back: Group = ALONE) -> None:
        self._onward, self._back = onward, back
        self._sending: deque[tuple[Any, Tensor]] = deque()  # a tensor must outlive its transfer

    def send_on(self, tensor: Tensor) -> None:
        self._send(tensor, self._onward, self._onward.rank + 1, _TENSORS_PER_STEP)

    def receive(self, empty: Tensor) -> Tensor:
        return _receive(empty, self._onward, self._onward.rank - 1)

    def send_back(self, tensor: Tensor) -> None:
        self._send(tensor, self._back, 0, 1)

    def receive_back(self, empty: Tensor) -> Tensor:
        return _receive(empty, self._back, self._back.size - 1)

    def _send(self, tensor: Tensor, group: Group, rank: int, per_step: int) -> None:
        if tensor.numel():
            tensor = tensor.contiguous()
            self._sending.append((group.handle.send([tensor], rank, 0), tensor))
        if len(self._sending) > per_step * group.size:  # no more steps than stages are under way
            self._sending.popleft()[0].wait()


def _receive(empty: Tensor, group: Group, rank: int) -> Tensor:
    if empty.numel():
        group.handle.recv([empty], rank, 0).wait()
    return empty
