"""The tokens that a grammar allows next, with llguidance."""

import copy
import hashlib
from collections.abc import Collection, Sequence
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


class _WithTextTokens:
    """A tokenizer in the one form in which llguidance lets its caller say which tokens are special."""

    def __init__(self, plain: llguidance.LLTokenizer, as_text: Collection[int]) -> None:
        ids, self.eos_token_id, self.bos_token_id = range(plain.vocab_size), plain.eos_token, None
        self.tokens = [plain.decode_bytes([token]) for token in ids]
        self.special_token_ids = [token for token in ids if plain.is_special_token(token) and token not in as_text]
        self._plain = plain

    def __call__(self, text: bytes) -> list[int]:
        return self._plain.tokenize_bytes(text)


class GrammarCompiler:
    """Any thread may compile a grammar before its request is submitted, so that no step waits for that."""

    def __init__(self) -> None:
        self._tokenizers: dict[str, llguidance.LLTokenizer] = {}
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)

    def add_tokenizer(self, definition: str, size: int, end_ids: Sequence[int], as_text: Collection[int] = ()) -> str:
        """From the text of a tokenizer.json, which takes a second or so. Gives the key by which grammars name it.

        No pattern matches an added token such as `<tag>`, unless it is among those `as_text`.
        """
        key = f"{hashlib.sha256(definition.encode()).hexdigest()}:{size}:{end_ids}:{sorted(as_text)}"
        if key not in self._tokenizers:
            try:
                tokenizer = llguidance.LLTokenizer(definition, size, list(end_ids))
                if any(map(tokenizer.is_special_token, as_text)):
                    wrapped = llguidance.TokenizerWrapper(_WithTextTokens(tokenizer, as_text))
                    tokenizer = llguidance.LLTokenizer(wrapped, size, list(end_ids))
                self._tokenizers[key] = tokenizer
            except ValueError as error:
                raise UserError(f"this model's tokenizer can't be held to a grammar ({error}).") from None
        return key

    def _compile(self, grammar: Grammar) -> Constraint:
        """At the grammar's start. Each answer takes a copy."""
        return Constraint(llguidance.LLMatcher(self._tokenizers[grammar.tokenizer], grammar.lark, log_level=0))
