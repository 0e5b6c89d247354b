"""The reversible map between our parameters and a checkpoint's tensors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vltrain.models.family import Names, Transposed
from vltrain.models.model import Model
from vltrain.parallel.shards import Split

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
TIED_HEAD, EMBEDDING = "decoder.head.weight", "decoder.embedding.weight"


@dataclass(frozen=True)
class Piece:
    """One projection of a fused parameter, or all of an unfused one."""

    parameter: str
    part: str
    dim: int
    split: Split
    offset: int  # along `dim`, in this rank's parameter


@dataclass
class Stored:
    """One tensor of a checkpoint: pieces joined along their `dim`."""

    name: str
    joined_shape: list[int]
    transposed: bool
    expert: int | None  # when it holds just one expert of a stacked parameter
    kernel: tuple[int, ...] | None  # when it is a convolution's weight, which we keep flattened
    pieces: list[Piece] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.joined_shape
        if self.kernel:
            return (shape[0], *self.kernel)
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else tuple(shape)

    def assemble(self, parts: Sequence[Tensor]) -> Tensor:
        """From its pieces, each whole."""
        parts = [part if self.expert is None else part[self.expert] for part in parts]
        joined = torch.cat(parts, self.pieces[0].dim)
        return (joined.mT if self.transposed else joined).reshape(self.shape).contiguous()


def published_name(names: Names, ours: str) -> str:
    """For a module or a parameter. A `#` that is left stands for the expert."""
    pattern = _INDEX.sub("#", ours)
    module, _, leaf = pattern.rpartition(".")
    template = names.get(pattern) or type(names[module])(f"{names[module]}.{leaf}")
    name = str(template)
    for index in _INDEX.findall(ours):
        name = name.replace("#", index, 1)
    return type(template)(name)


def part_path(module: str, part: str) -> str:
    """A fused projection goes by the name that it would have as its module's sibling."""
    return f"{module.rpartition('.')[0]}.{part}" if part else module


def _pieces(model: Model) -> Iterator[tuple[str, Piece, list[int]]]:
    for parameter, tensor in model.named_parameters(remove_duplicate=False):
        module, _, leaf = parameter.rpartition(".")
        shard, offset = model.shard_of(parameter), 0
        for part, split in shard.parts.items():
            shape = list(tensor.shape)
            shape[shard.dim] = split.size
            yield f"{part_path(module, part)}.{leaf}", Piece(parameter, part, shard.dim, split, offset), shape
            offset += split.local


def stored_tensors(model: Model, names: Names) -> dict[str, Stored]:
    """Every tensor that a checkpoint of `model` holds in the layout `names`, a tied head included."""
    stored: dict[str, Stored] = {}
    for ours, piece, shape in _pieces(model):
        name = published_name(names, ours)
        kernel = model.config.tower.patch_shape if model.config.tower and ours == "tower.patch.weight" else None
        for expert in range(shape.pop(0)) if "#" in name else [None]:
            key = name.replace("#", str(expert))
            if key in stored:
                stored[key].joined_shape[piece.dim] += piece.split.size
            else:
                stored[key] = Stored(key, list(shape), isinstance(name, Transposed), expert, kernel)
            stored[key].pieces.append(piece)
    return stored


def closest_layout(model: Model, layouts: Sequence[Names], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Stored]:
    """The layout that explains most of a checkpoint's names and shapes; the published one on a tie."""

    def matches(stored: dict[str, Stored]) -> int:
        return sum(1 + (tensor.shape == shapes[name]) for name, tensor in stored.items() if name in shapes)

    return max((stored_tensors(model, names) for names in layouts), key=matches)
