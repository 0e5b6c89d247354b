"""Write a safetensors file one tensor at a time. The library's own writer needs them all in memory at once."""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_ELEMENTS_PER_WRITE = 1 << 24


class Pending(NamedTuple):
    """A tensor that is made only when its turn comes."""

    shape: tuple[int, ...]
    make: Callable[[], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "Pending":
        return Pending(tuple(tensor.shape), lambda: tensor)


def write_tensors(path: Path, tensors: Mapping[str, Pending], dtype: torch.dtype, digest: Any = None) -> None:
    """The file is on the disk when this returns. `digest`, a hashlib object, gets all its bytes."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:

        def write(content: Any) -> None:
            file.write(content)
            if digest:
                digest.update(content)

        write(len(header).to_bytes(8, "little") + header)
        for name, tensor in tensors.items():
            value = tensor.make().detach()
            assert value.shape == tensor.shape, name
            for stretch in value.contiguous().view(-1).split(_ELEMENTS_PER_WRITE):
                write(stretch.to("cpu", dtype).view(torch.uint8).numpy())
            del value, stretch
        file.flush()
        os.fsync(file.fileno())
