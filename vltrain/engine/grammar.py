"""Holding an answer to a JSON schema, a pattern or a tool call, with llguidance."""

import json
import threading
from collections.abc import Sequence

import llguidance
import torch
from torch import Tensor

from vltrain.engine.sampling import Function, Sampling, Schema
from vltrain.errors import UserError
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.tokenizer import check_text
from vltrain.inputs.tools import CALL_END, CALL_START

MAX_GRAMMAR_CHARACTERS = 1 << 20
# Enough for indented JSON. Without a bound, a weak model writes white space until its tokens run out.
_JSON_SPACE = r"( |\n[ \t]{0,12})"
_OBJECT: Schema = {"type": "object"}


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._look_ahead()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._look_ahead()

    def _look_ahead(self) -> None:
        matcher = self._matcher
        self.banned: Tensor = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8) == 0
        if matcher.is_error() or matcher.stop_reason() == "NoExtensionBias":
            reason = matcher.get_error().partition("\n")[0].rpartition("): ")[2][:300] or "nothing matches it"
            raise UserError(f"the schema or pattern can't be enforced ({reason}). Simplify it.")


class Grammars:
    """For one tokenizer."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._lock = pipeline, threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    def constraint(self, sampling: Sampling, gap: str) -> Constraint | None:
        """`gap` is what the model may write before its answer."""
        if not (rules := self._rules(sampling)):
            return None
        if sampling.min_tokens or sampling.ignore_eos:
            raise UserError("min_tokens and ignore_eos can't go with a format or a forced call, which sets the end.")
        if sampling.continue_final_message:
            raise UserError("continue_final_message can't go with a format or a forced call, which sets the start.")
        lark = "\n".join([f"start: {f'{json.dumps(gap)}? ' if gap else ''}answer", *rules])
        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            raise UserError(f"the schemas have over {MAX_GRAMMAR_CHARACTERS:,} characters. Shorten them.")
        grammar = llguidance.LLMatcher.grammar_from_lark(check_text(lark))
        return Constraint(llguidance.LLMatcher(self._built_tokenizer(), grammar, log_level=0))

    def _built_tokenizer(self) -> llguidance.LLTokenizer:
        """On first use, since it takes a second or so."""
        with self._lock:
            if not self._tokenizer:
                vocabulary, rows = self._pipeline.vocabulary, self._pipeline.folder.config.decoder.vocabulary
                ends = [token for token in self._pipeline.format.stop_ids if token < rows]
                try:
                    self._tokenizer = llguidance.LLTokenizer(
                        vocabulary.backend.to_str(), max(rows, vocabulary.size), ends
                    )
                except ValueError as error:
                    raise UserError(f"this model's tokenizer can't be held to a grammar ({error}).") from None
            return self._tokenizer

    def _rules(self, sampling: Sampling) -> list[str]:
        content, functions = _content(sampling), sampling.callable
        if not functions or not (content or sampling.must_call or any(each.get("strict") for each in functions)):
            return [f"answer: {content}"] if content else []
        start, end = map(self._tag, (CALL_START, CALL_END))
        rules = [
            *_call_rules(functions),
            f'rest: "\\n" function "\\n" {end}' + (f' ("\\n" {start} rest)?' if sampling.may_call_several else ""),
        ]
        if sampling.must_call:
            return [f"answer: {start} rest", *rules]
        if content:
            return [f"answer: content | {start} rest", f"content: {content}", *rules]
        # A tag that is a token of its own is no text. One that is spelled out must end the text where it first occurs.
        opening = f"opening: TEXT? {start}" if start.startswith("<") else f"opening[lazy]: TEXT? {start}"
        return ["answer: TEXT? | opening rest", opening, r"TEXT: /(.|\n)+/", *rules]

    def _tag(self, tag: str) -> str:
        vocabulary = self._pipeline.vocabulary
        return f"<[{vocabulary.id_of(tag)}]>" if tag in vocabulary.added else json.dumps(tag)


def _content(sampling: Sampling) -> str | None:
    """The grammar of an answer that calls no tool."""
    stated, structured = sampling.response_format, sampling.structured_outputs
    if stated and stated.type != "text":
        if structured:
            raise UserError("response_format and structured_outputs both set the answer's form. Give one.")
        return _json(stated.json_schema.content if stated.json_schema else _OBJECT)
    if not structured:
        return None
    if structured.regex is not None:
        return f"/{llguidance.regex_to_lark(check_text(structured.regex), 'dw')}/"
    if structured.choice:
        return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in structured.choice)
    return _json(_OBJECT if structured.json_schema is None else structured.json_schema)


def _call_rules(functions: Sequence[Function]) -> list[str]:
    calls, arguments = [], []
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function["name"], ensure_ascii=False)}, "arguments": '
        calls.append(f'{json.dumps(opening, ensure_ascii=False)} arguments_{index} "}}"')
        # Where a function isn't strict, the keywords that can't be enforced are only advice in the prompt.
        schema = {**_OBJECT, **(function.get("parameters") or {"additionalProperties": False})}
        arguments.append(f"arguments_{index}: {_json(schema, lenient=not function.get('strict'))}")
    return [f"function: {' | '.join(calls)}", *arguments]


def _json(schema: Schema, lenient: bool = False) -> str:
    settings = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient}
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': settings}, ensure_ascii=False, allow_nan=False)}"
    except (TypeError, ValueError) as error:
        raise UserError(f"the schema is not JSON ({error}).") from None
