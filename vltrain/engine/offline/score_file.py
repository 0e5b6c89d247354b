"""Scores for a dataset's records, in the form of a run's generations file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vltrain.data.records.record import Record
from vltrain.engine.frontend.scoring import Pooled, Score
from vltrain.engine.offline.answer_file import question_and_reference, question_row
from vltrain.engine.offline.row_file import RowFile
from vltrain.engine.service import Service
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation

_RECORDS_AT_ONCE = 64  # each holds its pixels


def score_row(record: Record, conversations: Sequence[Conversation], scores: Sequence[Score]) -> dict[str, Any]:
    question, answer = question_and_reference(conversations[0])
    row = question_row(record, question)
    if len(scores) == 2:
        sides = zip(("chosen", "rejected"), conversations, scores, strict=True)
        return row | {side: {"answer": turns[-1].text, **_fields(score)} for side, turns, score in sides}
    return row | {"answer": answer, **_fields(scores[0])}


def _fields(score: Score) -> dict[str, Any]:
    named = {"label": score.label, "labels": score.labels, "probs": score.probs}
    return {"logits": score.logits, **({"score": float(score)} if len(score) == 1 else named)}


def score_file(service: Service, records: Sequence[Record], target: Path) -> None:
    def conversations(record: Record) -> Sequence[Conversation]:
        processor = served.pipeline.processor
        return record.pair(processor)[:2] if record.is_pair else [record.conversation(processor)]

    def prepared(record: Record) -> list[Pooled]:
        with located(record.where):
            return [Pooled.of(turns, served, is_scored=True, where=record.where) for turns in conversations(record)]

    def rows() -> Iterator[dict[str, Any]]:
        for start in range(0, len(records), _RECORDS_AT_ONCE):
            some = {record: prepared(record) for record in records[start : start + _RECORDS_AT_ONCE]}
            for record, own in some.items():
                with located(record.where):
                    service.engine.preload([item for sequence in own for item in sequence.media])
            scores = iter(service.scores(served, [sequence for own in some.values() for sequence in own]))
            for record, own in some.items():
                row = score_row(record, conversations(record), [next(scores) for _ in own])
                with suppress(UserError):  # it needs no label
                    row |= {} if record.is_pair else {"reference": record.label()}
                yield row

    served = service.catalog.base
    served.score_head()
    for record in records:  # find a bad record before any work is done
        prepared(record)
    with RowFile(target) as file:
        file.resume(lambda row, index: False)
        file.write(rows(), "Scoring", len(records))
