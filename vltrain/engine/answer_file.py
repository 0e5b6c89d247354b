"""Answers to a dataset's records, in the form of a run's generations file."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from vltrain.data.files import find_files, read_lines
from vltrain.data.records import Record
from vltrain.engine.options import Sampling
from vltrain.engine.service import Service
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation
from vltrain.inputs.encoded import Encoded


def question_and_reference(conversation: Conversation) -> tuple[Conversation, str | None]:
    """The turns before a closing assistant's turn, and that turn's text."""
    if conversation[-1].role == "assistant" and len(conversation) > 1:
        return conversation[:-1], conversation[-1].text
    return conversation, None


def question_row(record: Record, question: Conversation) -> dict[str, Any]:
    prompt = [
        {
            "role": turn.role,
            "content": "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in turn.parts),
        }
        for turn in question
    ]
    media = [str(part) for turn in question for part in turn.parts if not isinstance(part, str)]
    return {"file": str(record.file), "line": record.line, "prompt": prompt, "media": media}


def answer_row(record: Record, question: Conversation, reference: str | None, answer: str) -> dict[str, Any]:
    return {**question_row(record, question), "reference": reference, "answer": answer}


def read_records(source: Path) -> list[Record]:
    return [Record(path, *line) for path in find_files([str(source)]) for line in read_lines(path)]


def write_rows(target: Path, rows: Iterable[dict[str, Any]], activity: str, count: int) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = target.open("x", encoding="utf-8")
    except OSError as error:
        raise UserError(f"{target} can't be written ({error}). Name another --output.") from None
    with file:
        for row in track(rows, activity, count, console=Console(stderr=True)):
            print(json.dumps(row, ensure_ascii=False), file=file, flush=True)


def answer_file(service: Service, source: Path, target: Path, sampling: Sampling) -> None:
    records = read_records(source)

    def prompts() -> Iterator[Encoded]:
        for record in records:
            with located(record.where):
                yield service.prompt(question_and_reference(record.conversation())[0], sampling)

    for _ in prompts():  # find a bad record before any work is done
        pass
    answered = zip(records, service.answers(prompts(), sampling), strict=True)
    rows = (answer_row(record, *question_and_reference(record.conversation()), answer) for record, answer in answered)
    write_rows(target, rows, "Answering", len(records))
