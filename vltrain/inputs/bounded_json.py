"""JSON from a client, within limits."""

import json
from typing import Any

import numpy as np

from vltrain.errors import UserError

MAX_DEPTH = 64
MAX_VALUES = 2_000_000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def parse_json(content: bytes | bytearray | str, what: str) -> Any:
    """A parser holds the interpreter for as long as it runs, and none limits the values, so they're counted first."""
    try:
        _check_shape(content := content.encode() if isinstance(content, str) else content, what)
        return json.loads(content.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"{what} is not valid JSON ({error}).") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it has no {name}")


def _check_shape(content: bytes | bytearray, what: str) -> None:
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in content else content
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]  # those outside the strings
    opens, closes = (np.isin(marks[: 3 * MAX_VALUES], list(each)) for each in (b"[{", b"]}"))
    if len(marks) - closes.sum() > MAX_VALUES:
        raise UserError(f"{what} has over {MAX_VALUES:,} values. Send it in parts.")
    if (opens.astype(np.int32) - closes).cumsum().max(initial=0) > MAX_DEPTH:
        raise UserError(f"{what} is nested over {MAX_DEPTH} deep. Flatten it.")
