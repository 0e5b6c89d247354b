"""Where an answer differs from its reference."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from rapidfuzz.distance import Indel

from vltrain.training.evaluation.metrics.json_answers import json_values
from vltrain.training.report.rows import shortened

Pieces = list[tuple[str, bool]]
"""A text in pieces, each with whether it differs."""

# A word is kept whole. Digits, and scripts without spaces, go by the character.
_TOKEN = re.compile(r"[^\W\d\u0e00-\u0e7f\u3040-\u9fff]+|.", re.DOTALL)
_LONGEST_VALUE = 400


class Field(NamedTuple):
    name: str  # empty for a text that is no JSON
    reference: Pieces | None  # None where that side lacks the field
    answer: Pieces | None


def nearest(answer: str, references: Sequence[str]) -> str:
    return max(references, key=lambda each: Indel.normalized_similarity(answer, each))


def text_difference(reference: str, answer: str) -> tuple[Pieces, Pieces]:
    first, second = _TOKEN.findall(reference), _TOKEN.findall(answer)
    blocks = Indel.opcodes(first, second)
    return (
        _joined([("".join(first[each.src_start : each.src_end]), each.tag != "equal") for each in blocks]),
        _joined([("".join(second[each.dest_start : each.dest_end]), each.tag != "equal") for each in blocks]),
    )


def _joined(pieces: Pieces) -> Pieces:
    runs = groupby(filter(itemgetter(0), pieces), itemgetter(1))
    return [("".join(text for text, _ in run), differs) for differs, run in runs]


def differences(reference: str, answer: str) -> list[Field]:
    """The JSON fields that differ, as json_field_accuracy reads them. Where there are none, the texts as a whole."""
    right, given = json_values(reference) or {}, json_values(answer) or {}
    paths = [path for path in right | given if right.get(path) != given.get(path)]
    if paths and right.keys() & given.keys():
        return [_field(path, right.get(path), given.get(path)) for path in paths]
    texts = shortened(reference), shortened(answer)
    return [Field("", *text_difference(*texts))] if reference != answer else []


def _field(path: tuple[Any, ...], right: tuple[bool, Any] | None, given: tuple[bool, Any] | None) -> Field:
    name = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path).removeprefix(".")
    # With their quotes, since "9" is not 9.
    texts = [json.dumps(each[1], ensure_ascii=False) if each else "" for each in (right, given)]
    pieces = text_difference(*(shortened(text, _LONGEST_VALUE) for text in texts))
    return Field(name[:_LONGEST_VALUE], pieces[0] if right else None, pieces[1] if given else None)
