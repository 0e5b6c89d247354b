"""Which rows of two files are the same record, and which records depend on each other."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from vltrain.data.split import Keys, groups_of
from vltrain.training.report.rows import SYSTEM_ROLES, Row, system_of

Media = Callable[[Row], list[str]]

_RELABELLED_SHARE = 0.1  # with more, two questions ask for different things, and their answers agree by chance


class Pair(NamedTuple):
    a: Row
    b: Row
    media: list[str]
    question: str


def has_digests(rows: Sequence[Row]) -> bool:
    return all("media_digests" in row for row in rows if row["media"])


def _by_content(row: Row) -> list[str]:
    return list(row.get("media_digests", ()))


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


def _question(row: Row) -> str:
    return json.dumps(
        [(turn["role"], turn["content"].strip()) for turn in row["prompt"] if turn["role"] not in SYSTEM_ROLES]
    )


def _scored_answers(row: Row) -> Any:
    """Those that the record gives for the model to score."""
    if "chosen" in row:
        return row["chosen"]["answer"], row["rejected"]["answer"]
    return row.get("answer") if "logits" in row else None


def _reference(row: Row) -> Any:
    reference = None if "chosen" in row else row.get("reference")
    return reference.strip() if isinstance(reference, str) else reference


def _usual_system(rows: Sequence[Row]) -> str | None:
    """One that most records have is a setting of the run. Any other is a part of its record."""
    ((system, records),) = Counter(map(system_of, rows)).most_common(1)
    return system if 2 * records > len(rows) else None


def _asks_one_question(rows: Sequence[Row]) -> bool:
    """Of each record's media, as `data.question` does. It is then a setting of the run, too."""
    return len(rows) > 1 and all(row["media"] for row in rows) and len(set(map(_question, rows))) == 1


def pair_rows(first: Sequence[Row], second: Sequence[Row]) -> tuple[list[Pair], list[Pair]]:
    """The same records, and those that differ in their reference alone.

    Their order depends on their content alone, so that sorting a file changes no result.
    """
    media = _by_content if has_digests([*first, *second]) else _by_name(first, second)
    systems = _usual_system(first), _usual_system(second)
    is_reworded = all(map(_asks_one_question, (first, second))) and _question(first[0]) != _question(second[0])

    def key(row: Row, ignored: str | None, with_reference: bool) -> str:
        system = system_of(row)
        given = [is_reworded or _question(row), media(row), _scored_answers(row), None if system == ignored else system]
        return json.dumps([*given, with_reference and _reference(row)])

    found: dict[bool, list[tuple[str, Pair]]] = {True: [], False: []}
    # The run's system prompt may be the very thing that was changed, so the later rounds pass over it.
    for ignored, with_reference in (((None, None), True), (systems, True), (systems, False)):
        waiting, unpaired = defaultdict[str, deque[Row]](deque), []
        for row in second:
            waiting[key(row, ignored[1], with_reference)].append(row)
        for row in first:
            if alike := waiting[own := key(row, ignored[0], with_reference)]:
                pair = Pair(row, alike.popleft(), media(row), system_of(row) + _question(row))
                found[with_reference].append((own, pair))
            else:
                unpaired.append(row)
        first, second = unpaired, [row for rows in waiting.values() for row in rows]
    same, relabelled = ([pair for _, pair in sorted(own, key=lambda each: each[0])] for own in found.values())
    if is_reworded and len(relabelled) > _RELABELLED_SHARE * (len(same) + len(relabelled)):
        return [], []
    return same, relabelled


def clusters(pairs: Sequence[Pair]) -> list[int]:
    """A number for each record, from 0. Those linked by an image or a video have the same, as have a text's repeats."""
    everywhere = set.intersection(*(set(pair.media) for pair in pairs))
    if any(set(pair.media) == everywhere for pair in pairs):
        everywhere = set()  # otherwise it is part of the prompt, like a worked example, and links nothing
    links = [[each for each in pair.media if each not in everywhere] or [pair.question] for pair in pairs]
    numbers: dict[str, int] = {}
    keys = [(record, numbers.setdefault(key, len(numbers))) for record, own in enumerate(links) for key in own]
    return list(groups_of(Keys(*np.array(keys).T), len(pairs)).tolist())
