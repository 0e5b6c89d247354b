"""Tokenising in which only the template can write a turn or media marker."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from vltrain.checkpoint.folder import ModelFolder
from vltrain.errors import UserError

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("it holds half of a surrogate pair, which is not text. Remove it.") from None
    return text


class Vocabulary:
    """The model's tokenizer, as transformers sets it up."""

    def __init__(self, folder: ModelFolder) -> None:
        loaded = folder.load_tokenizer()
        self.backend: Any = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.named: dict[str, str] = {
            key: token for key, token in loaded.special_tokens_map.items() if isinstance(token, str)
        }
        self.added: dict[str, Any] = {
            token.content: token for token in self.backend.get_added_tokens_decoder().values()
        }
        self.special_ids = frozenset(self.id_of(token) for token, entry in self.added.items() if entry.special)
        tokens = self.backend.get_vocab()
        self.size: int = max(tokens.values()) + 1
        self.longest_token: int = max(map(len, tokens))  # in characters
        self._byte_level = isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)

    def ids_of(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids  # frees the GIL

    def counts(self, texts: list[str]) -> list[int]:
        return list(map(len, self.backend.encode_batch_fast(texts, add_special_tokens=False)))

    def id_of(self, token: str) -> int:
        return int(self.backend.token_to_id(token))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens))

    def bytes_of(self, token_id: int) -> bytes:
        """A token may hold part of a character."""
        token: str = self.backend.id_to_token(token_id) or ""
        if token in self.added:
            return token.encode()
        if self._byte_level:
            return b"".join(
                bytes([_BYTE_OF[character]]) if character in _BYTE_OF else character.encode() for character in token
            )
        return bytes.fromhex(token[3:5]) if re.fullmatch("<0x..>", token) else token.replace("▁", " ").encode()


@dataclass(frozen=True)
class Tokenized:
    ids: np.ndarray
    offsets: np.ndarray  # [T, 2], into the sealed text
    is_marker: np.ndarray

    def straddles(self, character: int) -> bool:
        """Whether a token holds both this character and the one before it."""
        return bool(((self.offsets[:, 0] < character) & (self.offsets[:, 1] > character)).any())


def _as_noncharacters(hexadecimal: str) -> str:
    """So that a search for a short message, such as "4", never finds it inside an alias."""
    return "".join(chr(0xFDE0 + int(digit, 16)) for digit in hexadecimal)


class MarkedTokenizer:
    """Tokenises a whole rendered conversation at once, in three steps.

    `escape` breaks up the markers in a user's text with a secret string before rendering. `seal` then swaps the
    markers that are still whole, the template's, for secret aliases, and mends the broken ones. `encode` runs a copy
    of the tokenizer that knows the markers only by their aliases.
    """

    def __init__(self, vocabulary: Vocabulary, markers: Collection[str]) -> None:
        # Digits pass unchanged through a template's filters.
        self._secret = str(10**30 + secrets.randbelow(10**30))
        # No template sees this one, so none can give it away in an error.
        hidden = _as_noncharacters(secrets.token_hex(16))
        numbers = {marker: _as_noncharacters(f"{vocabulary.id_of(marker):x}") for marker in markers}
        self.aliases = {marker: f"\ufdd0{hidden}{number}\ufdd1" for marker, number in numbers.items()}
        self.alias_pattern = re.compile(f"\ufdd0{hidden}[\ufde0-\ufdef]+\ufdd1")
        self._markers = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        self._beginnings = tuple({marker[:length] for marker in markers for length in range(1, len(marker))})

        state = json.loads(vocabulary.backend.to_str())
        renamed = {}
        for token in state["added_tokens"]:
            if token["content"] in self.aliases:
                token["content"] = self.aliases[token["content"]]
            renamed[token["content"]] = token["id"]
        state.update(truncation=None, padding=None, post_processor=None)
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(state))
        # The copy numbers its added tokens afresh.
        self._true_ids = np.arange(vocabulary.size + len(renamed))
        self._is_marker = np.zeros(len(self._true_ids), dtype=bool)
        for content, true_id in renamed.items():
            self._true_ids[self._backend.token_to_id(content)] = true_id
            self._is_marker[self._backend.token_to_id(content)] = bool(self.alias_pattern.fullmatch(content))

    def escape(self, text: str) -> str:
        text = self._markers.sub(lambda marker: marker[0][0] + self._secret + marker[0][1:], text)
        # The next part of the message could complete a marker that this one begins.
        return text + self._secret if text.endswith(self._beginnings) else text

    def escape_all(self, value: Any) -> Any:
        """Every string in JSON-like data."""
        if isinstance(value, Mapping):
            return {self.escape_all(key): self.escape_all(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape_all, value))
        return self.escape(check_text(value)) if isinstance(value, str) else value

    def seal(self, rendered: str) -> str:
        return self.mend(self._markers.sub(lambda marker: self.aliases[marker[0]], rendered))

    def mend(self, text: str) -> str:
        return text.replace(self._secret, "")

    def encode(self, sealed: str, cut: int = 0) -> Tokenized:
        """No token spans the character at which it is `cut`."""
        if cut:
            head, tail = self.encode(sealed[:cut]), self.encode(sealed[cut:])
            pairs = (head.ids, tail.ids), (head.offsets, tail.offsets + cut), (head.is_marker, tail.is_marker)
            return Tokenized(*map(np.concatenate, pairs))
        encoding = self._backend.encode_batch([sealed], add_special_tokens=False)[0]  # unlike encode, frees the GIL
        ids = np.array(encoding.ids, dtype=np.int64)
        return Tokenized(self._true_ids[ids], np.array(encoding.offsets).reshape(-1, 2), self._is_marker[ids])
