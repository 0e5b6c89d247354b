"""Pieces of grammars, in llguidance's form of Lark."""

import json
import re
from collections.abc import Collection
from typing import Any

import llguidance

from vltrain.engine.core.grammar import unenforceable
from vltrain.engine.frontend.sampling_params import Schema
from vltrain.errors import UserError
from vltrain.inputs.tokenizer import Vocabulary, check_text

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_PATTERN_CHARACTERS = 2048  # a mask can take time in the square of it, and llguidance's own limits miss that
ANY_TEXT = "/(?s:.*)/"
# Enough for indented JSON. Without a bound, a weak model writes white space until its tokens run out.
_JSON_SPACE = r"( |\n[ \t]{0,12})"


class Tokens:
    """To llguidance an added token is not text, so a tag is written in one way or the other by the tokenizer."""

    def __init__(self, vocabulary: Vocabulary, stop_ids: Collection[int], as_text: Collection[str] = ()) -> None:
        self._ids = {token: vocabulary.id_of(token) for token in vocabulary.added if token not in as_text}
        self._stop_ids = stop_ids
        tags = sorted((token for token in self._ids if token.strip()), key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")

    def is_added(self, text: str) -> bool:
        return text in self._ids

    def literal(self, text: str) -> str:
        pieces = enumerate(self._added.split(text))
        return " ".join(f"<[{self._ids[each]}]>" if index % 2 else string(each) for index, each in pieces if each)

    def free_text(self, *tags: str) -> str:
        """Text and added tokens, but for the tokens in `tags` and those that end the turn. It ends in no text."""
        excluded = {self._ids[token] for tag in tags for token in self._added.findall(tag)}
        others = sorted(set(self._ids.values()) - excluded - set(self._stop_ids))
        return f"({ANY_TEXT} <[{','.join(map(str, others))}]>)*" if others else ""

    def up_to(self, name: str, tag: str) -> list[str]:
        """The rule `name`, for text and then the tag, be that one token or spelled out."""
        as_token = f" | {ANY_TEXT} {self.literal(tag)}" if self.is_added(tag) else ""
        return [f"{name}: {name}_spelled{as_token}", f"{name}_spelled[lazy]: {ANY_TEXT} {string(tag)}"]


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise UserError(f"the schemas have over {MAX_GRAMMAR_CHARACTERS:,} characters. Shorten them.")


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(check_text(_short(pattern)), 'dw')}/"


def json_rule(schema: Schema, lenient: bool = False) -> str:
    settings = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient}
    _check_patterns(schema)
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': settings}, ensure_ascii=False, allow_nan=False)}"
    except (TypeError, ValueError) as error:
        raise UserError(f"the schema is not JSON ({error}).") from None


def _check_patterns(value: Any) -> None:
    if isinstance(value, dict):
        by_name = value.get("patternProperties")
        for pattern in (value.get("pattern"), *(by_name if isinstance(by_name, dict) else ())):
            if isinstance(pattern, str):
                _short(pattern)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_patterns(each)


def _short(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN_CHARACTERS:
        raise unenforceable(f"a pattern has over {MAX_PATTERN_CHARACTERS} characters")
    return pattern
