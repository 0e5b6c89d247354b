"""What the published formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vltrain.checkpoint.quantisation.matrix import QuantisedMatrix
from vltrain.checkpoint.tensor_file import FLOATS, TensorFiles
from vltrain.errors import UserError
from vltrain.ops.quantised import Kind


class StoredModule(NamedTuple):
    """A module whose weight [rows, columns] is stored as several tensors."""

    files: TensorFiles
    name: str
    rows: int
    columns: int

    def shape(self, leaf: str) -> tuple[int, ...] | None:
        return self.files.shapes.get(f"{self.name}.{leaf}")

    def read(self, leaf: str) -> Tensor:
        return self.files.read(f"{self.name}.{leaf}")

    def scales(self, leaf: str) -> Tensor:
        """In a dtype that the kernels read."""
        scales = self.read(leaf)
        return scales if scales.dtype == torch.bfloat16 else scales.float()


class Expected(NamedTuple):
    shape: tuple[int, ...] | None  # or any
    dtypes: Collection[str] = FLOATS
    is_optional: bool = False


class Format(ABC):
    method: ClassVar[str]  # its quant_method
    markers: ClassVar[tuple[str, ...]]  # leaves that only a quantised module has
    scheme: str | None = None  # the load-time scheme that it stands in for
    bits: float  # for each weight, roughly, for a memory plan
    quantises_inputs = False

    @abstractmethod
    def __init__(self, settings: dict[str, Any]) -> None:
        """From quantization_config."""

    @abstractmethod
    def tensors(self, module: StoredModule) -> dict[str, Expected]:
        """By leaf."""

    @abstractmethod
    def read(self, module: StoredModule) -> QuantisedMatrix: ...

    def kind(self, module: StoredModule) -> Hashable:
        """Matrices of one kind can be fused."""
        return None

    def modules(self, names: Collection[str]) -> set[str]:
        return {name[: -len(leaf) - 1] for name in names for leaf in self.markers if name.endswith(f".{leaf}")}

    def require(self, setting: str, value: Any, *implemented: Any) -> None:
        if value not in implemented:
            cure = "without it" if implemented == (None,) else f"with {' or '.join(map(repr, implemented))}"
            raise UserError(
                f"{self.method} with {setting} = {value!r:.80} is not implemented. Use a checkpoint {cure}, or the "
                "unquantised one with --quantization."
            )


def group_size(stated: Any) -> int:
    """0 for a whole row, which configs write as -1."""
    if not isinstance(stated, int) or (stated < 1 and stated != -1):
        raise UserError(f"group_size = {stated!r:.80} must be positive, or -1. Restore the published file.")
    return max(0, stated)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32, read as one stream of bits from the lowest. Gives uint8."""
    stream = words.contiguous().view(torch.uint8) if words.shape[1] > 1 else words.flatten().clone().view(torch.uint8)
    stream = stream.view(len(words), -1)
    if 8 % bits == 0:
        fields = torch.stack([stream >> shift for shift in range(0, 8, bits)], -1).flatten(1)
        return fields[:, :count] & (1 << bits) - 1
    starts, stream = torch.arange(count) * bits, F.pad(stream, (0, 1)).int()
    pairs = stream[:, starts // 8] | stream[:, starts // 8 + 1] << 8
    return (pairs >> (starts % 8).int() & (1 << bits) - 1).to(torch.uint8)


def from_unsigned(qweight: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, maps: Tensor) -> QuantisedMatrix:
    """`(qweight - zero) * scale`, both unsigned. Without zeros, they are the middle of the range."""
    zeros = torch.full(scales.shape, 1 << bits - 1) if zeros is None else zeros.int()
    if bits <= 4:
        return QuantisedMatrix(Kind.INT4, qweight, scales, maps, (zeros - 8).to(torch.int8))
    return QuantisedMatrix(Kind.INT8, qweight ^ 128, scales, maps, (zeros - 128).to(torch.int8))


def stored_map(module: StoredModule, leaf: str, groups: int) -> Tensor:
    """Each column's group, where act-order has shuffled them."""
    maps = module.read(leaf).long()[None]
    if maps.min() < 0 or maps.max() >= groups:
        raise UserError(f"{leaf} names a group that it has no scale for. Fetch the model again.")
    return maps
