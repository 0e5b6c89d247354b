"""How kernels are told where sequences lie."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vltrain.platform.transfer import send

MaybeTensor = TypeVar("MaybeTensor", bound=Tensor | None)


class CuSeqlens(NamedTuple):
    """Sequences that lie end to end."""

    offsets: Tensor  # [sequences + 1], int32, on the device
    lengths: Sequence[int]
    longest: int

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "CuSeqlens":
        return CuSeqlens(send(np.array(list(accumulate(lengths, initial=0)), np.int32), device), lengths, max(lengths))


class Pages(NamedTuple):
    """Sequences in a pool: token t of sequence i is in slot `table[i, t // size] * size + t % size`."""

    table: Tensor  # [sequences, pages], int32
    lengths: Tensor  # [sequences], int64; 0 marks a row of padding
    size: int
    known_lengths: Sequence[int]  # on the host, for the reference, which is never replayed

    @staticmethod
    def of(pages: Sequence[Sequence[int]], lengths: Sequence[int], size: int, device: torch.device) -> "Pages":
        return Pages(send(page_table(pages), device), send(np.array(lengths, np.int64), device), size, lengths)


def page_table(pages: Sequence[Sequence[int]]) -> np.ndarray:
    table = np.zeros((len(pages), max(map(len, pages))), np.int32)
    for row, own in zip(table, pages, strict=True):
        row[: len(own)] = own
    return table


def slots_of(pages: Sequence[int], size: int, start: int, stop: int) -> np.ndarray:
    tokens = np.arange(start, stop)
    return np.array(pages[start // size :], np.int64)[tokens // size - start // size] * size + tokens % size


def packed(x: Tensor) -> Tensor:
    """For `grouped_mm`, which checks the rows' stride even where there is one row or none."""
    return x if x.stride() == (x.shape[1], 1) else x.new_empty(x.shape).copy_(x)


def in_rows(x: MaybeTensor) -> MaybeTensor:
    """Contiguous in its last dimension. Kernels take any stride in the others."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()  # type: ignore[return-value]
