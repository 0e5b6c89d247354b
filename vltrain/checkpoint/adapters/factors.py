"""An adapter's LoRA factors, from the tensors that a checkpoint stores to the parameters that a rank holds."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from vltrain.checkpoint.names import Stored, part_path
from vltrain.layers.linear import Lora
from vltrain.models.model import Model


class Update(NamedTuple):
    """`scale * b @ a` is added to one part of a linear layer, and DoRA then gives each row its `magnitude`."""

    a: Tensor  # [experts?, rank, in]
    b: Tensor  # [experts?, out, rank]
    scale: float
    magnitude: Tensor | None
    expert: int | None = None  # where each expert is stored apart
    parts: tuple[str, ...] = ()  # all that share `a`

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


Updates = Mapping[str, Sequence[Update]]
"""By `part_path`, which is the same in every layout. Only experts that are stored apart have several."""


def by_part(whole: Update, target: Stored, may_be_blocks: bool) -> Iterator[tuple[str, Update]]:
    """We write experts' separate gate and up factors as one pair with a block-diagonal B. This parts them again."""
    sizes, parts = zip(*((each.placement.shape[-2], each.placement.part) for each in target.pieces), strict=True)
    each_b, half = whole.b.split(sizes, -2), whole.rank // 2
    are_blocks = may_be_blocks and len(parts) == 2 and whole.rank == 2 * half
    are_blocks = are_blocks and not (each_b[0][..., half:].any() or each_b[1][..., :half].any())
    for index, (piece, b) in enumerate(zip(target.pieces, each_b, strict=True)):
        own = slice(index * half, (index + 1) * half) if are_blocks else slice(None)
        magnitude = None if whole.magnitude is None else whole.magnitude.split(sizes)[index]
        sharing = (parts[index],) if are_blocks else parts
        update = Update(whole.a[..., own, :], b[..., own], whole.scale, magnitude, target.expert, sharing)
        yield part_path(piece.parameter.removesuffix(".weight"), parts[index]), update


def lora_for(parts: Mapping[str, Sequence[Update]], dora: bool) -> Lora:
    """For one layer, laid out as training has it, so that 16 bits round both alike. It gets the largest rank."""
    groups = [list(own) for _, own in groupby(parts, key=lambda part: parts[part][0].parts)]
    rank = max(update.rank for own in parts.values() for update in own)
    return Lora(groups, rank, [_common_scale(parts[first]) for first, *_ in groups], dora=dora)


def _common_scale(updates: Sequence[Update]) -> float:
    """Of one part's. Where its experts differ in theirs, `factor_value` puts the difference into B."""
    return updates[0].scale or 1.0


def factor_value(updates: Updates, model: Model, parameter: str) -> Tensor:
    """This rank's share, in float32. A smaller rank than the layer's is filled up with zeros."""
    path, _, leaf = parameter.rpartition(".")
    value = torch.zeros(model.get_parameter(parameter).shape)
    for placement in model.placements(parameter):
        whole, of_part = torch.zeros(placement.shape), updates[part_path(path, placement.part)]
        for update in of_part:
            own = whole if update.expert is None else whole[update.expert]
            if leaf == "lora_a":
                own[..., : update.rank, :] = update.a
            elif leaf == "lora_b":
                own[..., : update.rank] = update.b.float() * (update.scale / _common_scale(of_part))
            elif update.magnitude is not None:
                own[:] = update.magnitude
        value[placement.in_local.slices] = whole[placement.in_whole.slices]
    return value
