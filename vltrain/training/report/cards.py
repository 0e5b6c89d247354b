"""The report's records: which are shown, and what each one's card says."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vltrain.engine.frontend.response_parser import parse_whole
from vltrain.inputs.response_format import ResponseFormat
from vltrain.training.report.differences import Field, differences, nearest
from vltrain.training.report.marking import Marking, scores_of
from vltrain.training.report.rows import (
    SYSTEM_ROLES,
    Row,
    answer_of,
    has_failed,
    is_generated,
    place_of,
    reference_of,
    shortened,
    system_of,
    transcript,
    turns_of,
    where_of,
)
from vltrain.training.report.thumbnails import SHOWN_MEDIA, SHOWN_RECORDS, Thumbnails

_LONGEST_CONTEXT, _SHOWN_REFERENCES, _SHOWN_FIELDS = 1000, 10, 20


class Attempt(NamedTuple):
    """A record at one evaluation."""

    title: str
    is_right: bool | None
    rank: int  # among that evaluation's records, from the worst
    answer: str
    notes: list[str]
    scores: list[tuple[str, float, bool | None]]
    differences: list[Field]
    hidden_fields: int


def without_thought(text: str) -> str:
    """A line still has it where the template knows of no thoughts."""
    return parse_whole(text, ResponseFormat()).text


def _identity(row: Row) -> tuple[Any, ...]:
    """A run may resume with another record on the same line."""
    return place_of(row), transcript(row["prompt"]), tuple(row["media"])


def shared_system(rows: Sequence[Row]) -> str:
    """The system prompt, if all records have the same one. It is then shown once."""
    prompts = set(map(system_of, rows))
    return prompts.pop() if len(prompts) == 1 else ""


def cards(evaluations: Mapping[str, Sequence[Row]], marking: Marking, thumbnails: Thumbnails) -> list[dict[str, Any]]:
    """The records of the last of these evaluations, the worst first. Where they are too many, the best are left out."""
    ranked = {
        title: {_identity(row): (rank, row) for rank, row in enumerate(sorted(rows, key=marking.merit))}
        for title, rows in evaluations.items()
    }
    *earlier, last = ranked.values()
    rows = list(evaluations.values())[-1]
    order, has_one_system = {id(row): place for place, row in enumerate(rows)}, bool(shared_system(rows))

    def priority(key: tuple[Any, ...]) -> list[bool]:
        """Wrong now, and then wrong at an earlier evaluation."""
        return [key not in own or marking.is_right(own[key][1]) is not False for own in (last, *reversed(earlier))]

    keys = sorted(sorted(last, key=priority)[:SHOWN_RECORDS], key=lambda key: last[key][0])
    shown = [last[key][1] for key in keys]
    return [
        {
            **_record(row, has_one_system),
            "order": order[id(row)],
            "pictures": pictures,
            "unreadable": min(len(row["media"]), SHOWN_MEDIA) - len(pictures),
            "attempts": [_attempt(title, *own[key], marking) for title, own in ranked.items() if key in own],
        }
        for key, row, pictures in zip(keys, shown, thumbnails.urls(shown), strict=True)
    ]


def _references(row: Row) -> list[str]:
    if not is_generated(row):
        return [reference_of(row)]
    texts = [reference_of(row), *row.get("references", ())]
    return list(dict.fromkeys(without_thought(text).strip() for text in texts))


def _record(row: Row, has_one_system: bool) -> dict[str, Any]:
    context, question = turns_of(row)
    context = [turn for turn in context if not (has_one_system and turn["role"] in SYSTEM_ROLES)]
    reference, *others = _references(row)
    sides = [(side, shortened(row[side]["answer"])) for side in ("chosen", "rejected") if side in row]
    return {
        "where": where_of({**row, "file": Path(row["file"]).name}),
        "path": where_of(row),
        "media": [Path(each).name for each in row["media"]],
        "context": shortened(transcript(context), _LONGEST_CONTEXT),
        "prompt": shortened(transcript(question)),
        "sides": sides,
        "reference": "" if sides else shortened(reference),
        "others": [shortened(text, _LONGEST_CONTEXT) for text in others[:_SHOWN_REFERENCES]],
        "hidden_others": max(0, len(others) - _SHOWN_REFERENCES),
    }


def _attempt(title: str, rank: int, row: Row, marking: Marking) -> Attempt:
    answer, is_right, fields = answer_of(row), marking.is_right(row), []
    if is_generated(row):
        answer = without_thought(answer)
        if not is_right and not has_failed(row):
            fields = differences(nearest(answer.strip(), _references(row)), answer.strip())
    notes = {
        "cut at the length limit": row.get("finish_reason") == "length",
        "lost to an error": has_failed(row),
        "only its beginning was scored": row.get("truncated"),
        f"{max(row.get('probs') or [0]):.0%} sure": row.get("probs") and len(row["labels"]) == 1,
    }
    scores = [(name, score, marking.reaches(name, score)) for name, score in scores_of(row).items()]
    said = [note for note, applies in notes.items() if applies]
    shown = fields[:_SHOWN_FIELDS]
    return Attempt(title, is_right, rank, shortened(answer), said, scores, shown, len(fields) - len(shown))
