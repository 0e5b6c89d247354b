"""Handing tensors to the compiled kernels."""

import ctypes
import struct
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vltrain.ops.cpp.build import library
from vltrain.platform.host import reusable_empty

Argument = Tensor | int | float | None

_WORTH_THREADS = 1 << 15  # elements
_ARRAY, _INT, _DOUBLE = struct.Struct("8q").pack, struct.Struct("q").pack, struct.Struct("d").pack
_ONES = [(1, 1, 1), (1, 1), (1,), ()]


class Step(ctypes.Structure):
    _fields_ = (("kernel", ctypes.c_void_p), ("arguments", ctypes.c_char_p))


class Call(NamedTuple):
    step: Step
    tensors: Sequence[Tensor]


class Recorder(Protocol):
    def fresh(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def note(self, call: Call) -> None: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def fresh(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For a kernel's output."""
    recording = recorder.get()
    return recording.fresh(shape, dtype) if recording else reusable_empty(shape, dtype)


def call(kernel: str, *arguments: Argument) -> None:
    """The arguments are those of the `KERNEL`, in order: a tensor or None for an `Array`, and a float for a double."""
    fields, tensors, elements = [], [], 0
    for each in arguments:
        if isinstance(each, Tensor):
            ones = _ONES[each.ndim]
            fields.append(_ARRAY(each.data_ptr(), each.itemsize, *each.shape, *ones, *each.stride(), *ones))
            tensors.append(each)
            elements += each.numel()
        elif each is None:
            fields.append(bytes(64))
        else:
            fields.append(_DOUBLE(each) if isinstance(each, float) else _INT(each))
    step = Step(_address(kernel), b"".join(fields))
    run_steps(ctypes.byref(step), 1, torch.get_num_threads() if elements > _WORTH_THREADS else 1)
    if recording := recorder.get():
        recording.note(Call(step, tensors))


def run_steps(steps: object, count: int, threads: int) -> None:
    library().run_steps(steps, ctypes.c_int64(count), ctypes.c_int64(threads))


@cache
def _address(kernel: str) -> int | None:
    return ctypes.cast(library()[kernel], ctypes.c_void_p).value
