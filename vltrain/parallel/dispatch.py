"""Carrying tokens to the ranks that hold their experts, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.parallel.collectives import all_to_all, paired
from vltrain.parallel.shards import Split


class Dispatch:
    """For rows sorted by expert, of which those before `ends[e]` go to experts up to e. `ends` covers padding too."""

    def __init__(self, ends: Tensor, experts: Split) -> None:
        self.group, self.ends = experts.group, ends
        if self.group.size == 1:
            return
        outgoing, one_each = ends.diff(prepend=ends.new_zeros(1)).view(-1, experts.local), [1] * self.group.size
        incoming = all_to_all(outgoing, one_each, one_each, self.group)  # [ranks, own experts]
        self._sent, self._received = _row_counts(outgoing, incoming)
        own_expert = torch.arange(experts.local, device=ends.device).repeat(self.group.size)
        arrivals = own_expert.repeat_interleave(incoming.flatten(), output_size=sum(self._received))
        self._order = arrivals.argsort(stable=True)
        self.ends = incoming.sum(0).cumsum(0, dtype=torch.int32)

    def send(self, rows: Tensor) -> Tensor:
        """Gives the rows of all ranks for this rank's experts, sorted by expert and bounded by `self.ends`."""
        return paired(rows, self._there, self._back) if self.group.size > 1 else rows

    def send_back(self, rows: Tensor) -> Tensor:
        return paired(rows, self._back, self._there) if self.group.size > 1 else rows

    def _there(self, rows: Tensor) -> Tensor:
        return all_to_all(rows, self._sent, self._received, self.group).index_select(0, self._order)

    def _back(self, rows: Tensor) -> Tensor:
        by_sender = rows.new_empty(rows.shape).index_copy_(0, self._order, rows)
        return all_to_all(by_sender, self._received, self._sent, self.group)


class OwnShare:
    """In place of `Dispatch` where every rank has all rows: it takes its own experts', and gives zeros for the rest."""

    def __init__(self, ends: Tensor, experts: Split) -> None:
        first = experts.group.rank * experts.local
        bounds = F.pad(ends, (1, 0))[first : first + experts.local + 1]
        self.ends = bounds[1:] - bounds[0]
        self._start, self._stop, self._count = torch.stack([bounds[0], bounds[-1], ends[-1]]).tolist()

    def send(self, rows: Tensor) -> Tensor:
        return rows[self._start : self._stop]

    def send_back(self, rows: Tensor) -> Tensor:
        return F.pad(rows, (0, 0, self._start, self._count - self._stop))


def _row_counts(outgoing: Tensor, incoming: Tensor) -> list[list[int]]:
    """The layer's one wait for the device."""
    return torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()
