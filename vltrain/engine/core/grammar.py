"""The tokens that a grammar allows next, with llguidance."""

import copy
import hashlib
from collections.abc import Sequence
from functools import lru_cache

import llguidance
import torch
from torch import Tensor

from vltrain.engine.core.messages import Grammar
from vltrain.errors import UserError

CACHED_GRAMMARS = 64


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._look_ahead()

    def copy(self) -> "Constraint":
        """It shares the mask, which is replaced at each token and never changed."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._look_ahead()

    def _look_ahead(self) -> None:
        matcher = self._matcher
        self.banned: Tensor = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8) == 0
        if matcher.is_error() or matcher.stop_reason() == "NoExtensionBias":
            raise unenforceable(matcher.get_error())


def unenforceable(fault: str) -> UserError:
    reason = fault.partition("\n")[0].rpartition("): ")[2][:300] or "nothing matches it"
    return UserError(f"the schema or pattern can't be enforced ({reason}). Simplify it.")


class GrammarCompiler:
    """Any thread may compile a grammar before its request is submitted, so that no step waits for that."""

    def __init__(self) -> None:
        self._tokenizers: dict[str, llguidance.LLTokenizer] = {}
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)

    def add_tokenizer(self, definition: str, size: int, end_ids: Sequence[int]) -> str:
        """From the text of a tokenizer.json, which takes a second or so. Gives the key by which grammars name it."""
        key = f"{hashlib.sha256(definition.encode()).hexdigest()}:{size}:{end_ids}"
        if key not in self._tokenizers:
            try:
                self._tokenizers[key] = llguidance.LLTokenizer(definition, size, list(end_ids))
            except ValueError as error:
                raise UserError(f"this model's tokenizer can't be held to a grammar ({error}).") from None
        return key

    def _compile(self, grammar: Grammar) -> Constraint:
        """At the grammar's start. Each answer takes a copy."""
        return Constraint(llguidance.LLMatcher(self._tokenizers[grammar.tokenizer], grammar.lark, log_level=0))
