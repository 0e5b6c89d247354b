"""A kernel that gives way to a slower one leaves the results right, so nothing else would notice."""

import gc
from typing import TypeVar

import torch

from vltrain.ops.backends import BACKENDS, KERNELS, parse_overrides
from vltrain.ops.kernels import Kernels

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """All in this process, however deep in the product they were made."""
    return [each for each in gc.get_objects() if type(each) is kind]


def fallbacks(kernels: Kernels) -> list[str]:
    """Back ends that failed their trial, and on a GPU the references that stand in for one that can't run."""
    found, overrides = [], parse_overrides(kernels.overrides)
    for name, pick in kernels.picks.items():
        is_tuned = kernels.device.type == "cuda" and any(
            BACKENDS[backend].device_type == "cuda" for backend in KERNELS[name].backends
        )
        is_expected = overrides[name] == "reference" or (name, kernels.dtype) == ("attention", torch.float32)
        if pick.failed or (is_tuned and pick.backend == "reference" and not is_expected):
            found.append(f"{name} in {kernels.dtype} fell back to {pick.backend} ({pick.reason})")
    return found


def refuse_fallbacks() -> None:
    if found := [each for kernels in instances(Kernels) for each in fallbacks(kernels)]:
        raise RuntimeError("; ".join(dict.fromkeys(found)))
