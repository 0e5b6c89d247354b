"""Answers to a dataset's records, in the form of a run's generations file."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.data.answer_length import answer_limit, reference_tokens
from vltrain.data.records.reading import Reading
from vltrain.data.records.record import Record
from vltrain.engine.frontend.outputs import Answer
from vltrain.engine.frontend.response_parser import parse_whole
from vltrain.engine.frontend.sampling_params import Schema
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.offline.json_schema import held_to
from vltrain.engine.offline.row_file import RowFile
from vltrain.engine.options import EngineOptions
from vltrain.engine.service import Service
from vltrain.errors import UserError, located
from vltrain.inputs.conversation import Conversation
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.response_format import ResponseFormat
from vltrain.inputs.tools import written_call

logger = logging.getLogger(__name__)

_LEAST_LIMIT = 512


def question_and_reference(conversation: Conversation) -> tuple[Conversation, str | None]:
    """The turns before a closing assistant's turn, and that turn's text."""
    if conversation[-1].role == "assistant" and len(conversation) > 1:
        calls = map(written_call, conversation[-1].fields.get("tool_calls", ()))
        return conversation[:-1], "\n".join(filter(None, [conversation[-1].text, *calls]))
    return conversation, None


def as_served(reference: str | None, response: ResponseFormat) -> str | None:
    """Without its thought, if an answer comes without one."""
    return parse_whole(reference, response).text if reference and response.separates_thoughts else reference


def question_row(record: Record, question: Conversation) -> dict[str, Any]:
    prompt = [
        {
            "role": turn.role,
            "content": "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in turn.parts),
        }
        for turn in question
    ]
    media = [part for turn in question for part in turn.parts if not isinstance(part, str)]
    entry = {"record": record.entry} if record.entry else {}
    row = {"file": str(record.file), "line": record.line, **entry, "prompt": prompt, "media": list(map(str, media))}
    with suppress(UserError):  # an image that has gone since it was answered is no reason to end a run
        row |= {"media_digests": [part.digest().hex()[:16] for part in media]} if media else {}
    return row


def answer_row(record: Record, question: Conversation, reference: str | None, answer: Answer) -> dict[str, Any]:
    thought = {"reasoning": answer.reasoning} if answer.reasoning else {}
    given = {**thought, "answer": answer.text, "finish_reason": answer.finish_reason}
    others = {"references": references} if (references := record.references()) else {}
    return {**question_row(record, question), "reference": reference, **others, **given}


def with_room_for(records: Iterable[Record], served: ServedModel) -> ServedModel:
    """Unless a request sets a limit, an answer may be well longer than these records' and than those of the run."""
    pipeline = served.pipeline
    longest = pipeline.run_settings.longest_answer
    for record in records:
        with located(record.where):
            longest = max(longest, reference_tokens(record, record.conversation(label_answers=True), pipeline))
    return replace(served, default_max_tokens=max(_LEAST_LIMIT, answer_limit(longest, pipeline)))


def answer_file(
    model: OpenedModel,
    options: EngineOptions,
    records: Sequence[Record],
    target: Path,
    settings: dict[str, Any],
    schema: Schema | None = None,
) -> None:
    """Goes on after the lines that `target` already has, if the same command wrote them."""
    if target.exists() and any(map(target.samefile, {record.file for record in records})):
        raise UserError(f"{target} is the --input. Name another --output.")
    made_by = {**_identity(model), **settings, **options.model_dump(include={"dtype", "max_image_tokens"})}
    made_by |= options.model_dump(
        mode="json", include={"quantization", "max_model_len", "chat_template"}, exclude_none=True
    )
    made_by |= {"json_schema": _digest(ascii(schema))} if schema else {}

    def stamp(record: Record) -> dict[str, Any]:
        """The file is part of it, since a record names its media from there."""
        reading = record.reading if record.reading != Reading() else ""
        return {**made_by, "record": _digest(f"{record.file.resolve()}\n{record.text.strip()}{reading}")}

    def asked(record: Record) -> tuple[Conversation, str | None]:
        with located(record.where):
            return question_and_reference(record.conversation(served.pipeline.processor, label_answers=True))

    def is_ours(row: dict[str, Any], index: int) -> bool:
        if index >= len(records) or "answer" not in row:
            return False
        own = stamp(records[index])
        by_old_default = own["max_tokens"] is None and "finish_reason" not in row  # an earlier version's line
        return bool(row.get("settings") == (own | {"max_tokens": _LEAST_LIMIT} if by_old_default else own))

    def prompts() -> Iterator[tuple[str, Encoded]]:
        for record in left:
            question = asked(record)[0]
            with located(record.where):
                prompt = served.prompt(question, sampling)
            yield record.where, prompt

    def rows() -> Iterator[dict[str, Any]]:
        for record, answer in zip(left, service.answers(served, prompts(), sampling, first=done), strict=True):
            reasons[answer.finish_reason] += 1
            question, reference = asked(record)
            row = answer_row(record, question, as_served(reference, served.response), answer)
            yield row | {"settings": stamp(record)}

    reasons = Counter[str | None]()
    with RowFile(target) as file:
        if done := file.resume(is_ours):
            logger.info("%s has %d of the %d answers already.", target, done, len(records))
        if not (left := records[done:]):
            return
        with closing(Service(model, options)) as service:
            served = service.catalog.base
            served = served if settings["max_tokens"] else with_room_for(records, served)
            sampling = served.sampling(settings | held_to(schema))
            for _ in prompts():  # find a bad record before any work is done
                pass
            file.write(rows(), "Answering", len(records))
        if cut := reasons["length"]:
            logger.warning('%d answer(s) were cut, and have the finish_reason "length". Raise --max-tokens.', cut)


def _identity(opened: OpenedModel) -> dict[str, str]:
    """A run that is trained further writes new weights under the old path."""
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in opened.weight_files()]
    return {"model": str(opened.source.resolve()), "weights": _digest(ascii(files))}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
