"""What an export remembers of how its run read records, so that it is asked as it was trained."""

import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, Field, ValidationError

from vltrain.checkpoint.folder import SETTINGS_FILE, ModelFolder
from vltrain.errors import UserError
from vltrain.inputs.boxes import BoxUnit
from vltrain.inputs.conversation import Conversation, Part, Turn, sources

KEY = "run"
_RECIPE_IN_CARD = re.compile(r"^## Recipe\n\n(`{3,})yaml\n(.*?)^\1$", re.MULTILINE | re.DOTALL)


class SourceSettings(BaseModel):
    columns: dict[str, str | tuple[str, ...]] = {}
    media_root: str | None = None  # from its data file's folder, if it is within that or beside it
    question: str | None = None  # empty if its records show media and ask nothing
    files: list[str] = []  # digests, where the run read its sources in several ways


class RunSettings(BaseModel):
    """It is handed on with the model, so it holds no records and no paths."""

    system: str | None = None
    boxes: BoxUnit | None = None
    sources: list[SourceSettings] = []
    max_image_tokens: int | None = None
    bit_depth: int | None = None
    longest_answer: int = 0  # in tokens
    reasoning_parser: Literal["qwen3"] | None = None  # if its records had thoughts apart, and its template has none
    metrics: list[str] | None = None  # the built-in ones of eval.metrics
    split: dict[str, int | float] | None = None  # the seed and the cut-off of a validation split
    omits_options: bool = False  # it began under 0.1.0, where naming a table's question left its options out
    is_lost: bool = False  # an earlier version's export, which has come without its recipe
    media_roots: list[str] = Field(default=[], exclude=True)  # known only where the run's folder is at hand

    @classmethod
    def of(cls, folder: ModelFolder) -> Self:
        """An earlier version's export has them only in the recipe: that of its card, or of the run folder around it."""
        if KEY in folder.settings:
            try:
                return cls.model_validate(folder.settings[KEY])
            except ValidationError:
                raise UserError(f"the {SETTINGS_FILE} of {folder.name} is damaged. Export it again.") from None
        if not folder.settings or SETTINGS_FILE in folder.overlay:
            return cls()
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
            if found := _RECIPE_IN_CARD.search(folder.read_text("README.md") or ""):
                return cls.of_recipe(yaml.safe_load(found[2]))
            if (path := folder.path.resolve()).name == "export":
                return cls.of_recipe(yaml.safe_load(path.with_name("recipe.yaml").read_bytes()))
        return cls(is_lost=True)

    @classmethod
    def of_recipe(cls, recipe: dict[str, Any]) -> Self:
        """From a recipe with its defaults filled in."""
        data, found = recipe["data"], []
        for given in filter(None, (data["train"], data.get("validation"))):
            for source in given if isinstance(given, list) else [given]:
                own = source if isinstance(source, dict) else {}
                columns = data.get("columns", {}) if own.get("columns") is None else own["columns"]
                found.append(SourceSettings(columns=columns, question=own.get("question") or data.get("question")))
        limit, omits = recipe["media"]["max_image_tokens"], "encoding" not in data and names_question(found)
        return cls(boxes=data.get("boxes"), sources=found, max_image_tokens=limit, omits_options=omits)

    def stored(self) -> dict[str, Any]:
        return {KEY: self.model_dump(exclude_defaults=True)}

    @property
    def question(self) -> str | None:
        """None if the run had several."""
        questions = {source.question for source in self.sources} - {None}
        return questions.pop() if len(questions) == 1 else None

    def completed(self, conversation: Conversation) -> Conversation:
        """A caller's messages, with the run's system prompt and question where they have none."""
        if not conversation or conversation[0].is_from_record:
            return conversation
        turns = with_question(conversation, self.question)
        if self.system and all(turn.role != "system" for turn in turns):
            return [Turn("system", (self.system,), tools=turns[0].tools), *turns]
        return turns


def names_question(found: Sequence[SourceSettings]) -> bool:
    return any(source.columns.keys() & {"question", "prompt"} for source in found)


def with_question(conversation: Conversation, question: str | None) -> list[Turn]:
    """Asked in each user's turn that has only media, unless the next turn of the user's goes on from it."""
    turns = list(conversation)
    for index, (turn, following) in enumerate(pairwise([*conversation, None]) if question else ()):
        assert turn and question
        is_continued = following and following.role == "user"
        if turn.role == "user" and not is_continued and not turn.text.strip() and sources([turn]):
            turns[index] = replace(turn, parts=_around_media(question, turn))
    return turns


def _around_media(question: str, turn: Turn) -> tuple[Part, ...]:
    """As in a record, the question's tags stand for the media, and media without a tag come first."""
    waiting = {kind: deque(each for each in sources([turn]) if each.kind == kind) for kind in ("image", "video")}
    parts: list[Part] = []
    for index, piece in enumerate(re.split("<(image|video)>", question)):
        if index % 2 == 0:
            parts += [piece] * bool(piece)
        elif waiting[piece]:
            parts.append(waiting[piece].popleft())
    return *(each for each in sources([turn]) if not any(each is part for part in parts)), *parts
