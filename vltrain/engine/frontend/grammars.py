"""A JSON schema, a pattern or a tool call as a grammar, in llguidance's form of Lark."""

import json
import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import llguidance

from vltrain.engine.core.grammar import CACHED_GRAMMARS, GrammarCompiler, unenforceable
from vltrain.engine.core.messages import Grammar
from vltrain.engine.frontend.grammar_trial import faults_of
from vltrain.engine.frontend.sampling_params import Function, Sampling, Schema
from vltrain.errors import UserError
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.tokenizer import check_text
from vltrain.inputs.tools import CALL_END, CALL_START

MAX_GRAMMAR_CHARACTERS = 1 << 20
MAX_PATTERN_CHARACTERS = 2048  # a mask can take time in the square of it, and llguidance's own limits miss that
# Enough for indented JSON. Without a bound, a weak model writes white space until its tokens run out.
_JSON_SPACE = r"( |\n[ \t]{0,12})"
_OBJECT: Schema = {"type": "object"}


class Grammars:
    """For one tokenizer."""

    def __init__(self, pipeline: Pipeline, compiler: GrammarCompiler) -> None:
        self._pipeline, self.compiler, self._lock = pipeline, compiler, threading.Lock()
        self._tokenizer = ""
        self._tried = lru_cache(CACHED_GRAMMARS)(self._try)

    def compile(self, sampling: Sampling, gap: str) -> Grammar | None:
        """`gap` is what the model may write before its answer. The first use of a grammar takes a tenth of a second."""
        if not sampling.has_grammar:
            return None
        if sampling.min_tokens or sampling.ignore_eos:
            raise UserError("min_tokens and ignore_eos can't go with a format or a forced call, which sets the end.")
        if sampling.continue_final_message:
            raise UserError("continue_final_message can't go with a format or a forced call, which sets the start.")
        frame = "\n".join([f"start: {f'{json.dumps(gap)}? ' if gap else ''}answer", *self._rules(sampling)])
        arguments = tuple((_arguments(function), bool(function.get("strict"))) for function in sampling.callable)
        if len(whole := frame + "".join(rule for rule, _ in arguments)) > MAX_GRAMMAR_CHARACTERS:
            raise UserError(f"the schemas have over {MAX_GRAMMAR_CHARACTERS:,} characters. Shorten them.")
        check_text(whole)
        grammar = Grammar(self._tried(frame, arguments), self._tokenizer_key())
        self.compiler.compile(grammar)  # so that it fails here, or else the core finds it ready
        return grammar

    def _try(self, frame: str, arguments: Sequence[tuple[str, bool]]) -> str:
        """Where a function isn't strict, a schema that can't be enforced is only advice in the prompt."""

        def lark(rules: Iterable[str]) -> str:
            return "\n".join([frame, *(f"arguments_{index}: {rule}" for index, rule in enumerate(rules))])

        grammar = lark(rule for rule, _ in arguments)
        if (fault := faults_of([grammar])[0]) and arguments:
            alone = zip(arguments, faults_of([f"start: {rule}" for rule, _ in arguments]), strict=True)
            grammar = lark(_json(_OBJECT) if own and not is_strict else rule for (rule, is_strict), own in alone)
            fault = faults_of([grammar])[0]
        if fault:
            raise unenforceable(fault)
        return grammar

    def _tokenizer_key(self) -> str:
        """The compiler gets the tokenizer on first use, since that takes a second or so."""
        with self._lock:
            if not self._tokenizer:
                vocabulary, rows = self._pipeline.vocabulary, self._pipeline.folder.config.decoder.vocabulary
                ends = [token for token in self._pipeline.format.stop_ids if token < rows]
                size = max(rows, vocabulary.size)
                self._tokenizer = self.compiler.add_tokenizer(vocabulary.backend.to_str(), size, ends)
            return self._tokenizer

    def _rules(self, sampling: Sampling) -> list[str]:
        content, functions = _content(sampling), sampling.callable
        rules = [f"content: {content}"] if content else []
        if not functions:
            return ["answer: content", *rules]
        start, end = map(self._tag, (CALL_START, CALL_END))
        openings = (f'{{"name": {_string(function["name"])}, "arguments": ' for function in functions)
        rules += [
            "function: " + " | ".join(f'{_string(each)} arguments_{index} "}}"' for index, each in enumerate(openings)),
            f'rest: "\\n" function "\\n" {end}' + (f' ("\\n" {start} rest)?' if sampling.may_call_several else ""),
        ]
        if sampling.must_call or content:
            return [f"answer: {'' if sampling.must_call else 'content | '}{start} rest", *rules]
        # Free text, in which added tokens stand apart. A call begins at the tag, be it one token or spelled out.
        vocabulary, stops = self._pipeline.vocabulary, self._pipeline.format.stop_ids
        others = {vocabulary.id_of(token) for token in vocabulary.added if token != CALL_START} - set(stops)
        before = f"(TEXT? <[{','.join(map(str, sorted(others)))}]>)* " if others else ""
        opening = f"spelled | TEXT? {start}" if CALL_START in vocabulary.added else "spelled"
        spelled = f"spelled[lazy]: TEXT? {_string(CALL_START)}"
        return [f"answer: {before}(TEXT? | ({opening}) rest)", spelled, r"TEXT: /(.|\n)+/", *rules]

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
        return f"/{llguidance.regex_to_lark(check_text(_short(structured.regex)), 'dw')}/"
    if structured.choice:
        return f"CHOICE\nCHOICE: {' | '.join(map(_string, structured.choice))}"
    return _json(_OBJECT if structured.json_schema is None else structured.json_schema)


def _arguments(function: Function) -> str:
    schema = {**_OBJECT, **(function.get("parameters") or {"additionalProperties": False})}
    return _json(schema, lenient=not function.get("strict"))


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Schema, lenient: bool = False) -> str:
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
