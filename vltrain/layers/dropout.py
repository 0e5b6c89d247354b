"""The keys from which LoRA's dropout draws its masks. No layout, packing or repetition of a pass changes them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vltrain.ops.reference import scrambled
from vltrain.platform.transfer import send


def seed_of(*names: object) -> int:
    """An int32."""
    return int.from_bytes(hashlib.blake2b(ascii(names).encode(), digest_size=4).digest(), signed=True)


@dataclass(frozen=True)
class DropoutKeys:
    keys: Tensor  # [rows], int32

    @staticmethod
    def of(seed: str, owners: Sequence[int | str], lengths: Sequence[int], device: torch.device) -> "DropoutKeys":
        """For rows that lie end to end, from the record or image that each belongs to, and its place there."""
        seeds = np.repeat(np.array([seed_of(seed, str(owner)) for owner in owners], np.int32), lengths)
        places = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        return DropoutKeys(scrambled(scrambled(send(places, device)) + send(seeds, device)))

    def of_choices(self, chosen: Tensor) -> Tensor:
        """[T·top_k], for each token's `chosen` experts [T, top_k], which so have masks of their own."""
        return scrambled(self.keys[:, None] + chosen.int()).flatten()
