"""A JSON schema, a pattern or a tool call as a grammar, with room for a thought before it."""

import threading
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from vltrain.checkpoint.new_tokens import all_new_tokens
from vltrain.engine.core.grammar import CACHED_GRAMMARS, GrammarCompiler, unenforceable
from vltrain.engine.core.messages import Grammar
from vltrain.engine.frontend.calls.grammar import call_rules, with_any_arguments
from vltrain.engine.frontend.grammar_trial import faults_of
from vltrain.engine.frontend.lark import ANY_TEXT, Tokens, check_size, json_rule, regex, string
from vltrain.engine.frontend.response_parser import Place
from vltrain.engine.frontend.sampling_params import Sampling, Schema
from vltrain.errors import UserError
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.response_format import TAGS, ResponseFormat, ThoughtFormat
from vltrain.inputs.tokenizer import check_text

_OBJECT: Schema = {"type": "object"}


class Grammars:
    """For one tokenizer."""

    def __init__(self, pipeline: Pipeline, compiler: GrammarCompiler) -> None:
        self._pipeline, self.compiler, self._lock = pipeline, compiler, threading.Lock()
        self._tokenizer = ""
        self._tried = lru_cache(CACHED_GRAMMARS)(self._try)

    @cached_property
    def _tokens(self) -> Tokens:
        return Tokens(self._pipeline.vocabulary, self._pipeline.format.stop_ids, self._as_text)

    @cached_property
    def _as_text(self) -> set[str]:
        """A run's new tokens stand for their text in a pattern or a schema, as the records had them."""
        own = {token.text for token in all_new_tokens(self._pipeline.folder) if not token.special}
        return (own & self._pipeline.vocabulary.added.keys()) - TAGS

    def compile(
        self, sampling: Sampling, response: ResponseFormat, gap: str, places: Iterable[Place]
    ) -> dict[Place, Grammar]:
        """For each place where a prompt may leave the model. `gap` is what the model may write before all else.

        The first use of a grammar takes a tenth of a second.
        """
        if sampling.min_tokens or sampling.ignore_eos:
            raise UserError("min_tokens and ignore_eos can't go with a format or a forced call, which sets the end.")
        if sampling.continue_final_message:
            raise UserError("continue_final_message can't go with a format or a forced call, which sets the start.")
        frame, calls = "\n".join(self._answer(sampling, response)), []
        size = len(frame)
        for index, function in enumerate(sampling.callable):
            forms = (function, function if function.get("strict") else with_any_arguments(function))
            calls.append(tuple(call_rules(f"call_{index}", each, response.call, self._tokens) for each in forms))
            check_size(size := size + len(calls[-1][0]))
        check_size(size)
        check_text(frame + "".join(rules for rules, _ in calls))
        answer, grammars = self._tried(frame, tuple(calls)), {}
        for place in places:
            lark = "\n".join([*self._start(place, response.thought, gap), answer])
            grammars[place] = Grammar(lark, self._tokenizer_key())
            self.compiler.compile(grammars[place])  # so that it fails here, or else the core finds it ready
        return grammars

    def _try(self, frame: str, calls: Sequence[tuple[str, ...]]) -> str:
        """Each call has its rules, and those that take their place if they can't be enforced."""
        rules = "\n".join([frame, *(own for own, _ in calls)])
        if (fault := faults_of([f"start: answer\n{rules}"])[0]) and calls:
            faults = faults_of([f"start: call_{index}\n{own}" for index, (own, _) in enumerate(calls)])
            rules = "\n".join([frame, *(forms[bool(own)] for forms, own in zip(calls, faults, strict=True))])
            fault = faults_of([f"start: answer\n{rules}"])[0]
        if fault:
            raise unenforceable(fault)
        return rules

    def _tokenizer_key(self) -> str:
        """The compiler gets the tokenizer on first use, since that takes a second or so."""
        with self._lock:
            if not self._tokenizer:
                vocabulary, rows = self._pipeline.vocabulary, self._pipeline.folder.config.decoder.vocabulary
                ends = [token for token in self._pipeline.format.stop_ids if token < rows]
                size, as_text = max(rows, vocabulary.size), set(map(vocabulary.id_of, self._as_text))
                self._tokenizer = self.compiler.add_tokenizer(vocabulary.backend.to_str(), size, ends, as_text)
            return self._tokenizer

    def _start(self, place: Place, thought: ThoughtFormat, gap: str) -> list[str]:
        """The thought is part of the grammar, so no token ends the turn inside it, and the core need not know of it."""
        start, tokens = f"start: {f'{string(gap)}? ' if gap else ''}", self._tokens
        if place is Place.ANSWER:
            return [f"{start}answer"]
        rules = [f"thought: {tokens.free_text(thought.end)} closed /\\n{{0,2}}/", *tokens.up_to("closed", thought.end)]
        if place is Place.THOUGHT:
            return [f"{start}thought answer", *rules]
        opening = tokens.literal(thought.start)
        laziness = "[lazy]" if opening == string(thought.start) else ""  # or a pattern could take it for its own text
        return [f"{start}(opening thought)? answer", f"opening{laziness}: {opening}", *rules]

    def _answer(self, sampling: Sampling, response: ResponseFormat) -> list[str]:
        content, call, tokens = _content(sampling), response.call, self._tokens
        rules = [f"content: {content}"] if content else []
        if not sampling.callable:
            return ["answer: content", *rules]
        start, end = map(tokens.literal, (call.start, call.end))
        padding = tokens.literal(call.padding)
        more = f" ({padding} {start} rest)?" if sampling.may_call_several else ""
        rules += [
            "function: " + " | ".join(f"call_{index}" for index in range(len(sampling.callable))),
            f"rest: {padding} function {padding} {end}{more}",
        ]
        if sampling.must_call or content:
            return [f"answer: {'' if sampling.must_call else 'content | '}{start} rest", *rules]
        free = tokens.free_text(call.start, response.thought.start)
        return [f"answer: {free} ({ANY_TEXT} | called rest)", *tokens.up_to("called", call.start), *rules]


def _content(sampling: Sampling) -> str | None:
    """The grammar of an answer that calls no tool."""
    stated, structured = sampling.response_format, sampling.structured_outputs
    if stated and stated.type != "text":
        if structured:
            raise UserError("response_format and structured_outputs both set the answer's form. Give one.")
        return json_rule(stated.json_schema.content if stated.json_schema else _OBJECT)
    if not structured:
        return None
    if structured.regex is not None:
        return regex(structured.regex)
    if structured.choice:
        return f"CHOICE\nCHOICE: {' | '.join(map(string, structured.choice))}"
    return json_rule(_OBJECT if structured.json_schema is None else structured.json_schema)
