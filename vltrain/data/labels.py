"""A classifier's labels: what the data says that they are, and each record's as numbers."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vltrain.data.files import read_lines
from vltrain.data.records import Record
from vltrain.errors import UserError, suggestion
from vltrain.models.heads import Problem, ScoreConfig

logger = logging.getLogger(__name__)

MAX_LABELS = 10_000
_RECORDS_PER_CLASS = 3  # with fewer, a class of one record is no surprise
_SHAPES = {
    "single_label": "a class's name or number",
    "multi_label": "a list of names or numbers, or a 0 or 1 for each class",
    "regression": "a finite number for each output",
}


@dataclass(frozen=True)
class Labels:
    head: ScoreConfig
    are_flags: bool  # [0, 1] then means the second class, rather than both
    takes_numbers: bool  # not when the names' order is merely the alphabet's


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < MAX_LABELS


def _is_flags(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(item in (0, 1) for item in value)


def _as_name(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool) else value


def _form(value: Any) -> tuple[bool, bool]:
    """Whether it is a list, and whether it holds names."""
    if isinstance(value, list):
        return True, any(isinstance(item, str) for item in value)
    return False, isinstance(value, str | bool)


def _given_labels(files: Sequence[Path]) -> Iterator[tuple[str, Any]]:
    for path in files:
        for line in read_lines(path):
            with suppress(UserError):  # the dataset reports it
                yield (record := Record(path, *line)).where, record.label()


def infer_labels(files: Sequence[Path], problem: Problem | None, names: Sequence[str] | None) -> Labels:
    """The commonest form of label decides, so that the odd one is the one reported."""
    given = dict(_given_labels(files))
    values = list(given.values())
    forms = Counter(_form(value) for value in values if value != [])
    if not forms:
        raise UserError(f'no record in {", ".join(map(str, files))} has a "label". Give each record one.')
    is_list, is_named = form = forms.most_common(1)[0][0]
    rows = [value if is_list else [value] for value in values if value != [] and _form(value) == form]
    items = [_as_name(item) for row in rows for item in row]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    # A lone 2.5 among class numbers is more likely a slip than a sign of regression.
    is_real = not is_named and sum(
        type(item) is float or (type(item) is int and item < 0) for item in items
    ) > 0.2 * len(items)
    are_flags = width > 1 and sum(_is_flags(row) and len(row) == width for row in rows) > 0.7 * len(rows)
    problem = problem or ("regression" if is_real and not are_flags else "multi_label" if is_list else "single_label")
    takes_numbers = names is not None or not is_named
    if names is None:
        if problem == "regression" or (are_flags and not is_named):
            names = list(map(str, range(width)))
        elif is_named:
            names = sorted({item for item in items if isinstance(item, str)})
        else:
            names = list(map(str, range(1 + max(filter(_is_index, items), default=0))))
        if problem == "single_label":
            _warn_of_lone_classes(given)
    if len(names) > MAX_LABELS or (problem == "single_label" and len(names) < 2):
        raise UserError(
            f"the data has {len(names)} class(es), and a classifier takes 2 to {MAX_LABELS:,}. Check its labels, or "
            "set classify.labels or classify.problem."
        )
    return Labels(ScoreConfig(tuple(names), problem, drops_answer=True), are_flags, takes_numbers)


def _warn_of_lone_classes(given: dict[str, Any]) -> None:
    counts = Counter(map(str, given.values()))
    lone = [where for where, value in given.items() if counts[str(value)] == 1]
    if lone and len(given) > _RECORDS_PER_CLASS * len(counts):
        logger.warning(
            "%s: no other record has the label %s, so it becomes a class of its own. If it is a slip, correct it or "
            "set classify.labels. Labels that occur once: %d.",
            *(lone[0], json.dumps(given[lone[0]])[:80], len(lone)),
        )


def encode_label(value: Any, labels: Labels) -> np.ndarray:
    """Float32 [outputs]: 1 for each class that applies, or the values to regress on."""
    head, count = labels.head, len(labels.head.labels)
    wrong_type = UserError(
        f"the label {json.dumps(value)[:80]} is of the wrong type. This is {head.problem.replace('_', '-')} with "
        f"{count} output(s): give {_SHAPES[head.problem]}, or set classify.problem."
    )
    if head.problem == "regression":
        numbers = value if isinstance(value, list) else [value]
        if len(numbers) != count or not all(_is_number(item) for item in numbers):
            raise wrong_type
        return np.array(numbers, np.float32)
    if isinstance(value, list) != (head.problem == "multi_label"):
        raise wrong_type
    if labels.are_flags and not _form(value)[1]:
        if not _is_flags(value) or len(value) != count:
            raise wrong_type
        return np.array(value, np.float32)
    encoded = np.zeros(count, np.float32)
    are_numerals = all(name.removeprefix("-").isdecimal() for name in head.labels)
    for item in map(_as_name, value if isinstance(value, list) else [value]):
        item = str(item) if are_numerals and type(item) is int else item  # the class of that name, wherever it stands
        if isinstance(item, str) and item in head.labels:
            encoded[head.labels.index(item)] = 1
        elif isinstance(item, str):
            raise UserError(f"the label '{item[:80]}' is unknown. {suggestion(item[:80], head.labels[:50])}")
        elif type(item) is not int or not labels.takes_numbers:
            raise wrong_type
        elif not 0 <= item < count:
            raise UserError(f"the label {item} is unknown: the classes run from 0 to {count - 1}. Correct it.")
        else:
            encoded[item] = 1
    return encoded
