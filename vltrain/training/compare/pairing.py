"""Which rows of two files are the same record, and which records depend on each other."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import PurePath
from typing import Any, NamedTuple

from vltrain.training.report.rows import SYSTEM_ROLES, Row

Media = Callable[[Row], list[str]]


class Pair(NamedTuple):
    a: Row
    b: Row
    media: list[str]
    question: str


def has_digests(rows: Sequence[Row]) -> bool:
    return all("media_digests" in row for row in rows if row["media"])


def _by_name(first: Sequence[Row], second: Sequence[Row]) -> Media:
    """By as short an end of their paths as tells each file's media apart, since their folder may have moved."""
    paths = [{PurePath(each).parts for row in rows for each in row["media"]} for rows in (first, second)]
    depth = next(n for n in count(1) if all(len({parts[-n:] for parts in own}) == len(own) for own in paths))

    def names(row: Row) -> list[str]:
        # An image inside a table has no name, and only its line tells it from the others.
        line = f"{row['line']}.{row.get('record', 0)}"
        return [
            each + line if each.startswith("<") else "/".join(PurePath(each).parts[-depth:]) for each in row["media"]
        ]

    return names


def _question(row: Row, with_system: bool = False) -> str:
    turns = [turn for turn in row["prompt"] if with_system or turn["role"] not in SYSTEM_ROLES]
    return json.dumps([(turn["role"], turn["content"].strip()) for turn in turns])


def _expected(row: Row) -> Any:
    """What the record gives beside its question."""
    if "chosen" in row:
        return row["chosen"]["answer"], row["rejected"]["answer"]
    reference = row.get("reference")
    reference = reference.strip() if isinstance(reference, str) else reference
    return (row.get("answer"), reference) if "logits" in row else reference  # a scored answer is the record's own


def pair_rows(first: Sequence[Row], second: Sequence[Row]) -> list[Pair]:
    """In an order that depends on their content alone, so that sorting a file changes no result."""
    media: Media = (
        (lambda row: row.get("media_digests", [])) if has_digests([*first, *second]) else _by_name(first, second)
    )
    pairs, left = [], [list(first), list(second)]
    # The system prompt may be what was changed between the two, so it only decides among records that are alike.
    for with_system in (True, False):
        waiting = defaultdict[str, deque[Row]](deque)
        keys = [[json.dumps([_question(row, with_system), media(row), _expected(row)]) for row in own] for own in left]
        for key, row in zip(keys[1], left[1], strict=True):
            waiting[key].append(row)
        unpaired = []
        for key, row in zip(keys[0], left[0], strict=True):
            if waiting[key]:
                pairs.append((key, Pair(row, waiting[key].popleft(), media(row), _question(row))))
            else:
                unpaired.append(row)
        left = [unpaired, [row for own in waiting.values() for row in own]]
    return [pair for _, pair in sorted(pairs, key=lambda each: each[0])]


def clusters(pairs: Sequence[Pair]) -> list[int]:
    """A number for each record, from 0. Those linked by an image or a video have the same, as have a text's repeats."""
    everywhere = set.intersection(*(set(pair.media) for pair in pairs))
    if any(set(pair.media) == everywhere for pair in pairs):
        everywhere = set()  # otherwise it is part of the prompt, like a worked example, and links nothing
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    links = [[each for each in pair.media if each not in everywhere] or [pair.question] for pair in pairs]
    for own in links:
        for other in own[1:]:
            parents[root(other)] = root(own[0])
    numbers: dict[str, int] = {}
    return [numbers.setdefault(root(own[0]), len(numbers)) for own in links]
