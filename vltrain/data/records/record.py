"""One record of a dataset, as a conversation."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, takewhile
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

from vltrain.data.records import shapes
from vltrain.data.records.fields import Fields, as_text, parse_fields, structured
from vltrain.data.records.grounding import with_boxes
from vltrain.data.records.literals import written_number
from vltrain.data.records.media import MEDIA_FIELDS, SIZE_SETTINGS, Message, refuse_empty_cell, with_media
from vltrain.data.records.messages import PLAIN
from vltrain.data.records.reading import Reading, folded, media_folder
from vltrain.data.records.settings import refuse_bad_answer, refuse_masked, variables_of, weight_of
from vltrain.data.records.unread import refuse_bare_question, refuse_empty_question, refuse_near_misses, refuse_unread
from vltrain.errors import UserError
from vltrain.inputs.boxes import UNITS
from vltrain.inputs.conversation import Turn, parse_conversation
from vltrain.inputs.processors.base import Processor
from vltrain.inputs.run_settings import with_question
from vltrain.inputs.tools import read_tools, unused_keys

_SHAPES = {  # the first whose fields a record has
    "ms-swift preference": {"rejected_response"},
    "preference pair": {"chosen", "rejected"},
    "LLaVA, ShareGPT or MiniCPM-V": {"conversations"},
    "ms-swift conversation": {"conversation"},
    "messages": {"messages"},
    "Alpaca": {"instruction", "output"},
    "ms-swift query and response": {"query", "response"},
    "TRL prompt and completion": {"prompt", "completion"},
    "table": set(),
}


@dataclass(frozen=True)
class Record:
    file: Path
    line: int
    text: str
    entry: int = 0
    fault: str | None = None
    reading: Reading = Reading()  # noqa: RUF009 (frozen)

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}{f' (record {self.entry})' if self.entry else ''}"

    @cached_property
    def given(self) -> dict[str, Any]:
        if self.fault:
            raise UserError(self.fault)
        return parse_fields(self.text)

    @cached_property
    def fields(self) -> Fields:
        refuse_unread(fields := Fields(self.given, self.reading, media_folder(self.file, self.reading.media_root)))
        return fields

    @property
    def shape(self) -> str:
        keys = {folded(key) for key, value in self.given.items() if value is not None}
        return next(name for name, needed in _SHAPES.items() if needed <= keys)

    def unused(self) -> Collection[str]:
        """The paths of its fields that nothing has read. Ask once the task has taken what it needs."""
        return self.fields.unused()

    def column(self, name: str) -> str | None:
        values = (value for key, value in self.given.items() if folded(key) == folded(name) and value is not None)
        return next(map(as_text, values), None)

    def conversation(self, processor: Processor | None = None, label_answers: bool = False) -> list[Turn]:
        """The `processor` writes its boxes. With `label_answers`, a table's label stands in for a missing answer."""
        messages = shapes.with_thought(shapes.conversation_of(self.fields, label_answers), self.fields)
        if not messages and "messages" not in self.fields:
            names = ", ".join(f"{key} (empty)" if value in ("", None) else key for key, value in self.given.items())
            raise UserError(
                f'the record has no "messages" and no question; its fields are {names[:200] or "none"}'
                f". Name its columns under data.columns, or write it as {PLAIN}."
            )
        refuse_near_misses(self.fields)
        refuse_empty_question(self.fields)
        refuse_empty_cell(self.fields, self.file)
        refuse_bare_question(self.fields)
        return self.turns(messages, processor)

    def demonstration(self, processor: Processor | None = None) -> list[Turn]:
        """Its conversation, for a task that teaches the model to answer alike."""
        turns = self.conversation(processor, label_answers=True)
        refuse_bad_answer(self.fields, turns[-1].text)
        self.refuse_masked()
        self.fields.take("answers")  # which evaluation reads
        return turns

    def refuse_masked(self) -> None:
        """For training. A model may still be asked such a record's question."""
        if (fields := self.fields).others or fields.named:
            refuse_masked(fields)

    @property
    def has_boxes(self) -> bool:
        return bool(self.fields.get("objects")) or self.reading.boxes in UNITS

    @property
    def is_pair(self) -> bool:
        return shapes.is_pair(self.fields)

    def pair(self, processor: Processor | None = None) -> tuple[list[Turn], list[Turn], int]:
        """The chosen and the rejected conversation, and how many turns they begin with alike. Those aren't trained."""
        refuse_near_misses(fields := self.fields)
        sides = (shapes.side_of_pair(fields, side) for side in ("chosen", "rejected"))
        chosen, rejected = (shapes.with_system([*prompt, *answer], fields) for prompt, answer in sides)
        refuse_empty_question(fields)
        refuse_empty_cell(fields, self.file)
        first, second = self.turns(chosen, processor), self.turns(rejected, processor, "rejected_")
        # Messages of one role in a row may become fewer turns, so they are compared a run at a time.
        runs = ([list(run) for _, run in groupby(own, itemgetter("role"))][:-1] for own in (chosen, rejected))
        count = len(list(takewhile(lambda both: both[0] == both[1], zip(*runs, strict=False))))
        alike = sum([len(list(run)) for _, run in groupby(first, attrgetter("role"))][:count])
        first, second = ([*(each.scaled(0) for each in own[:alike]), *own[alike:]] for own in (first, second))
        if any(fields.get(f"rejected_{key}") for key in MEDIA_FIELDS.values()):
            return first, second, 0
        return first, [*first[:alike], *second[alike:]], alike

    def references(self) -> list[str]:
        """Further answers that count as right."""
        return shapes.references(self.fields)

    def margin(self) -> float | None:
        margin = self.fields.take("margin")
        with suppress(ValueError):
            margin = float(margin) if isinstance(margin, str) else margin
        if margin is not None and not is_number(margin):
            raise UserError(f"the margin is {json.dumps(margin)[:80]}. Give a number.")
        return margin

    def label(self) -> Any:
        if (label := written_number(self.fields.take("label"))) is None:
            raise UserError('the record has no "label". Give it a class, a list of them, or a number.')
        if isinstance(label, str) and re.fullmatch(r"-?[0-9]+,[0-9]+", label):
            raise UserError(f"the label {label} may be one number or two classes. Write it with a point, or as a list.")
        return label

    def turns(self, messages: list[Message], processor: Processor | None, side: str = "") -> list[Turn]:
        """These messages with the record's media, system prompt, tools, weight, variables and boxes."""
        fields = self.fields
        if fields.get("audio") or fields.get("audios"):
            raise UserError("the record has audio, which no supported model takes. Give its transcript.")
        weight, variables = (weight_of(fields), variables_of(fields)) if fields.others or fields.named else (1.0, {})
        # ms-swift keeps a record's media settings among its template's variables.
        settings = {key: variables.pop(key) for key in (*SIZE_SETTINGS, "fps") if key in variables} if variables else {}
        messages, attached = with_media(shapes.with_system(messages, fields), fields, side, settings)
        turns = parse_conversation(messages, fields.folder, attached)
        if self.reading.asks_in_messages:
            turns = with_question(turns, self.reading.question)
        if weight != 1:
            turns = [turn.scaled(weight) for turn in turns]
        turns[0] = replace(turns[0], tools=self._tools(), variables=variables, is_from_record=True)
        if processor and self.has_boxes:
            return with_boxes(turns, fields.take("objects"), self.reading.boxes, processor)
        return turns

    def _tools(self) -> Sequence[Mapping[str, Any]]:
        if not (given := self.fields.take("tools")):
            return ()
        tools, path = list(map(structured, _listed(given))), self.fields.key_of.get("tools", "tools")
        self.fields.unused_inside.update(f"{path}[].{key}" for tool in tools for key in unused_keys(tool, False))
        return read_tools(tools)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30
