"""The one form that quantised weights take in memory, whatever format they came in."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

RUN = 32
"""Rows are padded to whole runs of so many weights. With 4 bits, a run's byte j holds weights j (low) and j + 16."""


class Kind(IntEnum):
    """What a quantised weight stands for. The compiled kernels know these by their numbers."""

    INT4 = 0  # itself, less 8
    TABLE = 1  # one of 16 values
    INT8 = 2  # itself, as a signed byte
    FP8 = 3  # itself, as a float8_e4m3fn

    @property
    def bits(self) -> int:
        return 4 if self in (Kind.INT4, Kind.TABLE) else 8


@dataclass(frozen=True)
class InputQuantisation:
    """Some checkpoints were calibrated with their layers' inputs quantised to 8 bits as well."""

    kind: Kind
    group: int = 0  # the columns that share a scale; by default a whole row


@dataclass(eq=False)
class Quantised:
    """Frozen matrices [experts, rows, columns], each value of which is `(decode(qweight) - zero) * scale`.

    A plain layer is a stack of one. Scales and zeros belong to groups of a row's columns.
    """

    kind: Kind
    columns: int
    qweight: Tensor  # [experts, rows, bytes], uint8
    scales: Tensor  # [experts, rows, groups], float32 or bfloat16
    group: int  # columns, in whole runs; 0 if `maps` says which group each is in
    zeros: Tensor | None = None  # like the scales, int8
    table: Tensor | None = None  # [16], float32
    maps: Tensor | None = None  # [maps, padded columns], int32
    row_maps: Tensor | None = None  # [experts, rows], int32: the map that each row follows
    inputs: InputQuantisation | None = None
    input_scales: Tensor | None = None  # [experts], float32; without them each input is scaled by its own size

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.qweight.shape[0], self.qweight.shape[1], self.columns

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def _tensors(self) -> dict[str, Tensor]:
        return {each.name: value for each in fields(self) if isinstance(value := getattr(self, each.name), Tensor)}

    def copy_(self, other: "Quantised") -> None:
        """For all layers that hold it. Its storage changes, so recorded steps must be dropped."""
        vars(self).update(vars(other))

    def of_experts(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        """With a change to each tensor that has an entry for each expert."""
        own = {name: change(tensor) for name, tensor in self._tensors().items() if name not in ("table", "maps")}
        return replace(self, **own)  # type: ignore[arg-type]

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        return replace(self, **{name: change(tensor) for name, tensor in self._tensors().items()})  # type: ignore[arg-type]


def pack(qweight: Tensor, kind: Kind) -> Tensor:
    """From a byte for each weight."""
    padded = F.pad(qweight, (0, -qweight.shape[-1] % RUN))
    if kind.bits == 8:
        return padded
    low, high = padded.unflatten(-1, (-1, 2, RUN // 2)).unbind(-2)
    return (low | high << 4).flatten(-2)


def unpack(packed: Tensor, kind: Kind) -> Tensor:
    if kind.bits == 8:
        return packed
    runs = packed.unflatten(-1, (-1, RUN // 2))
    return torch.cat([runs & 15, runs >> 4], -1).flatten(-2)


def decode(qweight: Tensor, kind: Kind, table: Tensor | None) -> Tensor:
    """Unpacked weights as float32, before their zeros and scales."""
    if kind == Kind.TABLE:
        assert table is not None
        return table[qweight.int()]
    if kind == Kind.INT4:
        return qweight.float() - 8
    return qweight.view(torch.int8 if kind == Kind.INT8 else torch.float8_e4m3fn).float()


def nearest(values: Tensor, kind: Kind) -> Tensor:
    """In the dtype that holds an 8-bit kind."""
    if kind == Kind.INT8:
        return values.round().clamp_(-128, 127).to(torch.int8)
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)
