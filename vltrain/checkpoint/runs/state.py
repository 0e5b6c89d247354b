"""Weights and Adam's moments in a checkpoint's files, as boxes of whole tensors that any layout can read.

A key is `KIND/NAME[a:b,c:d]`, the part of the whole float32 tensor NAME that it holds. Each rank writes what it has
and reads what it needs, so nothing is gathered.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vltrain.checkpoint.names import part_name
from vltrain.checkpoint.tensor_file import Pending, write_tensors
from vltrain.errors import UserError
from vltrain.models.model import Model
from vltrain.parallel.boxes import Box, boxes_of_range

KINDS = ("weight", "exp_avg", "exp_avg_sq")
_WEIGHT_KEY = re.compile(r"weight/(.*)\[(.*)\]")


class Fragment(NamedTuple):
    """A stretch of one flattened parameter, as ZeRO gives it to a rank."""

    parameter: str
    start: int
    values: Sequence[Tensor]  # one for each of the first so many `KINDS`


def _pieces(skeleton: Model, fragment: Fragment) -> Iterator[tuple[str, Box, list[Tensor]]]:
    """The name of a whole tensor, a box of it, and views of the fragment's values there."""
    shape, placements = skeleton.get_parameter(fragment.parameter).shape, skeleton.placements(fragment.parameter)
    boxes = list(boxes_of_range(shape, fragment.start, fragment.start + len(fragment.values[0])))
    stretches = [flat.split([box.elements for box in boxes]) for flat in fragment.values] if boxes else []
    for box, *flats in zip(boxes, *stretches, strict=True):
        for part, _, in_whole, in_local in placements:
            if (shared := box.overlap(in_local)).elements:
                views = [flat.view(box.size)[shared.within(box).slices] for flat in flats]
                yield part_name(fragment.parameter, part), shared.within(in_local, in_whole), views


def _key(kind: str, name: str, box: Box) -> str:
    return f"{kind}/{name}[{','.join(f'{each.start}:{each.stop}' for each in box.slices)}]"


def write_state(path: Path, skeleton: Model, fragments: Iterable[Fragment]) -> str:
    """Gives the file's SHA-256."""
    tensors = {
        _key(kind, name, box): Pending.of(view)
        for fragment in fragments
        if skeleton.shard_of(fragment.parameter).is_first_copy(skeleton.mesh.tensor)
        for name, box, views in _pieces(skeleton, fragment)
        for kind, view in zip(KINDS, views, strict=True)
    }
    write_tensors(path, tensors, torch.float32, digest := hashlib.sha256())
    return digest.hexdigest()


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError):
        raise UserError(f"{path} can't be read any more. A run may have removed it: use a newer checkpoint.") from None


class SavedState:
    def __init__(self, files: Iterable[Path]) -> None:
        self._boxes: dict[str, list[tuple[Path, Box]]] = defaultdict(list)
        for path in files:
            with _opened(path) as file:
                for found in filter(None, map(_WEIGHT_KEY.fullmatch, file.keys())):
                    ranges = [tuple(map(int, each.split(":"))) for each in found[2].split(",")]
                    box = Box(tuple(start for start, _ in ranges), tuple(stop - start for start, stop in ranges))
                    self._boxes[found[1]].append((path, box))

    def fill(self, skeleton: Model, fragment: Fragment) -> None:
        for name, wanted, views in _pieces(skeleton, fragment):
            missing = wanted.elements
            for path, saved in self._boxes[name]:
                if (shared := wanted.overlap(saved)).elements:
                    missing -= shared.elements
                    with _opened(path) as file:  # anew each time, so that its pages don't stay resident
                        for kind, view in zip(KINDS, views, strict=False):
                            stored = file.get_slice(_key(kind, name, saved))
                            view[shared.within(wanted).slices] = stored[shared.within(saved).slices]
            if missing:
                raise UserError(f"the checkpoint doesn't hold {name} as this model has it. Use the run's own model.")

    def weight(self, skeleton: Model, parameter: str) -> Tensor:
        value = torch.zeros(skeleton.get_parameter(parameter).shape)
        self.fill(skeleton, Fragment(parameter, 0, [value.view(-1)]))
        return value
