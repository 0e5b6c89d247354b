"""A classifier's labels: what the data says that they are, and each record's as numbers."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vltrain.data.cache import cached
from vltrain.data.formats.files import DataFile
from vltrain.data.records.record import is_number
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


class _Seen(NamedTuple):
    value: Any
    records: int
    first: str


def _alike(value: Any) -> Any:
    """Of a real number only the type matters, and counting each would take memory for every record."""
    if isinstance(value, list):
        return list(map(_alike, value))
    return 0.5 if isinstance(value, float) and value not in (0, 1) else value


def _given_labels(files: Sequence[DataFile]) -> list[_Seen]:
    def write(folder: Path) -> None:
        seen: dict[str, list[Any]] = {}
        for record in (record for file in files for record in file.records()):
            with suppress(UserError):  # the dataset reports it
                seen.setdefault(json.dumps(value := _alike(record.label())), [value, 0, record.where])[1] += 1
        (folder / "labels.json").write_text(json.dumps(list(seen.values())))

    def read(folder: Path) -> list[_Seen]:
        return [_Seen(*each) for each in json.loads((folder / "labels.json").read_text())]

    with cached([(file, file.state()) for file in files], write, lambda folder: bool(read(folder))) as folder:
        return read(folder)


def _commonest(counted: Iterable[tuple[Any, int]]) -> Any:
    counts: Counter[Any] = Counter()
    for key, count in counted:
        counts[key] += count
    return counts.most_common(1)[0][0]


def infer_labels(files: Sequence[DataFile], problem: Problem | None, names: Sequence[str] | None) -> Labels:
    """The commonest form of label decides, so that the odd one is the one reported."""
    if not (given := [each for each in _given_labels(files) if each.value != []]):
        paths = ", ".join(str(file.path) for file in files)
        raise UserError(f'no record in {paths} has a "label". Give each record one, or name it under data.columns.')
    is_list, is_named = form = _commonest((_form(value), count) for value, count, _ in given)
    rows = [(value if is_list else [value], count) for value, count, _ in given if _form(value) == form]
    items = [_as_name(item) for row, _ in rows for item in row]
    width, records = _commonest((len(row), count) for row, count in rows), sum(count for _, count in rows)
    reals = sum(count for row, count in rows for item in row if type(item) is float or (type(item) is int and item < 0))
    # A lone 2.5 among class numbers is more likely a slip than a sign of regression.
    is_real = not is_named and reals > 0.2 * sum(len(row) * count for row, count in rows)
    are_flags = width > 1 and sum(count for row, count in rows if _is_flags(row) and len(row) == width) > 0.7 * records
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


def _warn_of_lone_classes(given: Sequence[_Seen]) -> None:
    lone = [each for each in given if each.records == 1 and not isinstance(each.value, float)]
    if lone and sum(each.records for each in given) > _RECORDS_PER_CLASS * len(given):
        logger.warning(
            "%s: no other record has the label %s, so it becomes a class of its own. If it is a slip, correct it or "
            "set classify.labels. Labels that occur once: %d.",
            *(lone[0].first, json.dumps(lone[0].value)[:80], len(lone)),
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
        if len(numbers) != count or not all(is_number(item) for item in numbers):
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
        is_named = are_numerals or (not labels.takes_numbers and str(item) in head.labels)
        item = str(item) if is_named and type(item) is int else item  # the class of that name, wherever it stands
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
