"""Values between ranks, as bytes. Unlike a pickle, a message can describe only data, never a call.

A message is the bytes of its arrays, then MessagePack, then the offset at which that begins. A value for which
MessagePack has no type is a map of one entry, from an extension that names its class to a list of its parts.
"""

import dataclasses
import importlib
import re
import signal
from collections.abc import Callable
from functools import cache
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

import msgpack
import numpy as np
import torch
from pydantic import BaseModel

from vltrain.errors import UserError

_ALIGNMENT, _OFFSET_BYTES = 16, 8
_TEXT_ERRORS = "surrogatepass"  # a file's name need not be Unicode
_OWN_CLASS = re.compile(r"(vltrain(?:\.(?!__)\w+)+):(\w+)")


class _Form(NamedTuple):
    """How the values of one class are taken apart, and put together again."""

    parts: Callable[[Any], list[Any]]
    build: Callable[..., Any]


def encode(value: Any) -> bytes:
    """Plain data, paths, arrays and tensors, and vltrain's own data classes, named tuples, models and user errors.

    A tensor arrives on the CPU. Any other class, even one derived from a plain one, raises a TypeError.
    """
    pieces: list[Any] = []
    size = 0

    def describe(each: Any) -> dict[msgpack.ExtType, list[Any]]:
        nonlocal size
        kind: type = type(each)
        if kind is np.ndarray:
            parts = [_dtype_name(each.dtype), size, *each.shape]
            pieces.extend((np.ascontiguousarray(each), bytes(padding := -each.nbytes % _ALIGNMENT)))
            size += each.nbytes + padding
            return {_ARRAY_TAG: parts}
        tag, form = _tag_and_form(kind)
        return {tag: form.parts(each)}

    described = msgpack.packb(value, default=describe, strict_types=True, unicode_errors=_TEXT_ERRORS)
    return b"".join([*pieces, described, size.to_bytes(_OFFSET_BYTES)])


def decode(message: bytes | memoryview) -> Any:
    memory = bytearray(message)  # the arrays are views of it, and may be written to

    def build(entries: dict[Any, Any]) -> Any:
        if len(entries) == 1:
            [(form, parts)] = entries.items()
            if form is np.ndarray:
                return np.ndarray(parts[2:], _dtype(parts[0]), memory, parts[1])
            if type(form) is _Form:
                return form.build(*parts)
        return entries

    described = memoryview(memory)[int.from_bytes(memory[-_OFFSET_BYTES:]) : -_OFFSET_BYTES]
    options = {"strict_map_key": False, "unicode_errors": _TEXT_ERRORS}
    return msgpack.unpackb(described, ext_hook=_form_of_tag, object_hook=build, **options)


@cache
def _dtype(name: str) -> np.dtype:
    if (dtype := np.dtype(name)).kind not in "biufcSU":  # the others may hold pointers
        raise TypeError(f"an array of {dtype} can't go between ranks. Send one of numbers, or a list.")
    return dtype


@cache
def _dtype_name(dtype: np.dtype) -> str:
    return _dtype(dtype.str).str


def _tensor_parts(tensor: torch.Tensor) -> list[Any]:
    """As bytes, since NumPy has no bfloat16."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return [tensor.dtype, flat.view(torch.uint8).numpy(), *tensor.shape]


def _tensor(dtype: torch.dtype, raw: np.ndarray, *shape: int) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape) if raw.size else torch.empty(shape, dtype=dtype)


_ARRAY_TAG = msgpack.ExtType(0, b"ndarray")
_TORCH_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_PLAIN: dict[type, _Form] = {
    tuple: _Form(list, lambda *items: items),
    set: _Form(list, lambda *items: set(items)),
    frozenset: _Form(list, lambda *items: frozenset(items)),
    int: _Form(lambda number: [hex(number)], lambda digits: int(digits, 16)),  # beyond 64 bits
    PosixPath: _Form(lambda path: [str(path)], Path),
    signal.Signals: _Form(lambda number: [int(number)], signal.Signals),
    np.generic: _Form(lambda scalar: [np.array(scalar)], lambda array: array[()]),
    torch.Tensor: _Form(_tensor_parts, _tensor),
    torch.dtype: _Form(lambda dtype: [str(dtype)], _TORCH_DTYPES.__getitem__),
}


@cache
def _tag_and_form(kind: type) -> tuple[msgpack.ExtType, _Form]:
    kind = np.generic if issubclass(kind, np.generic) else kind
    name = kind.__name__ if kind in _PLAIN else f"{kind.__module__}:{kind.__qualname__}"
    return msgpack.ExtType(0, name.encode()), _form_named(name)


@cache
def _form_of_tag(code: int, name: bytes) -> _Form | type[np.ndarray]:
    return np.ndarray if name == _ARRAY_TAG.data else _form_named(name.decode())


def _form_named(name: str) -> _Form:
    for plain, form in _PLAIN.items():
        if name == plain.__name__:
            return form
    if own := _OWN_CLASS.fullmatch(name):
        kind = getattr(importlib.import_module(own[1]), own[2], None)
        if isinstance(kind, type) and kind.__module__ == own[1] and (own_form := _own_form(kind)):
            return own_form
    raise TypeError(
        f"a value of the class {name} can't go between ranks. Send plain data, or a data class, named tuple or model "
        "at the top level of one of vltrain's modules."
    )


def _own_form(kind: Any) -> _Form | None:
    """The sender has made and checked the value, so no constructor or validator runs again."""
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]

        def build(*values: Any) -> Any:
            built = object.__new__(kind)  # type: ignore[arg-type]
            built.__dict__.update(zip(names, values, strict=True))
            return built

        return _Form(lambda value: [getattr(value, name) for name in names], build)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _Form(list, kind)
    if issubclass(kind, BaseModel) and not kind.__private_attributes__:
        return _Form(
            lambda model: [model.model_fields_set, dict(model)],
            lambda given, values: kind.model_construct(given, **values),
        )
    if issubclass(kind, UserError):
        return _Form(lambda error: [str(error), error.field], kind)
    return None
