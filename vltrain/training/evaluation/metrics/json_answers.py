"""Metrics of answers in JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any

from vltrain.inputs.response_format import ResponseFormat
from vltrain.training.evaluation.comparison import read_answer
from vltrain.training.evaluation.metrics.rows import MAX_PARTS

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if value and isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(member, (*path, key))
    else:
        yield path, (isinstance(value, bool), value.strip() if isinstance(value, str) else value)


def json_values(text: str) -> dict[tuple[Any, ...], Any] | None:
    """Of the calls, or else of the first object or list, which may stand in a code fence or after some words."""
    if calls := read_answer(text, ResponseFormat()).calls:
        return dict(_leaves([call["function"] for call in calls]))
    with suppress(ValueError, RecursionError):
        if start := re.search(r"[{\[]", text):
            return dict(_leaves(json.JSONDecoder().raw_decode(text, start.start())[0]))
    return None


def _matches(answer: str, reference: str) -> dict[tuple[Any, ...], bool]:
    """For each of the reference's values, by its path."""
    given = json_values(answer) or {}
    return {path: given.get(path) == value for path, value in (json_values(reference) or {}).items()}


def json_field_accuracy(answer: str, reference: str) -> float | None:
    """None for a reference that is no JSON."""
    return fmean(matches.values()) if (matches := _matches(answer, reference)) else None


def accuracy_by_field(answer: str, reference: str) -> dict[str, float]:
    """Of `items`, and of `items.price` over all of that list's places. The outer fields come first."""
    fields = defaultdict(list)
    for path, is_equal in _matches(answer, reference).items():
        keys = tuple(key for key in path if isinstance(key, str))
        for depth in range(1, len(keys) + 1):
            fields[keys[:depth]].append(is_equal)
    return {".".join(keys): fmean(fields[keys]) for keys in sorted(fields, key=len)[:MAX_PARTS]}


def valid_json(answer: str, reference: str, has_schema: bool = False) -> float | None:
    """None if nothing asks for JSON. A bare number or string counts only under a schema, which may ask for one."""
    if has_schema or reference.startswith("{") or _is_json(reference):
        return float(_is_json(answer, has_schema))
    return None


def _is_json(text: str, may_be_bare: bool = False) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(f"JSON has no {constant}")

    with suppress(ValueError, RecursionError):
        value = json.loads(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text, parse_constant=refuse)
        return may_be_bare or isinstance(value, dict | list)
    return bool(read_answer(text, ResponseFormat()).calls)
