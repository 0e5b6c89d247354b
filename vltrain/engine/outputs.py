"""What generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Logprob:
    """The raw model's, before temperature, penalties and masks."""

    token_id: int
    utf8: bytes  # may be part of a character
    logprob: float
    top: Sequence["Logprob"] = ()

    @property
    def token(self) -> str:
        return self.utf8.decode(errors="replace")


class Answer(str):
    """The text of an answer, or of one streamed piece of it, with how it came about."""

    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: str | None  # "stop" or "length"; None on every piece but the last
    prompt_tokens: int

    def __new__(
        cls,
        text: str,
        token_ids: Sequence[int] = (),
        logprobs: Sequence[Logprob] = (),
        finish_reason: str | None = None,
        prompt_tokens: int = 0,
    ) -> Self:
        answer = super().__new__(cls, text)
        answer.token_ids, answer.logprobs = list(token_ids), list(logprobs)
        answer.finish_reason, answer.prompt_tokens = finish_reason, prompt_tokens
        return answer

    @property
    def text(self) -> str:
        return str(self)

    @classmethod
    def from_pieces(cls, pieces: Sequence["Answer"]) -> Self:
        token_ids = [token for piece in pieces for token in piece.token_ids]
        logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
        return cls("".join(pieces), token_ids, logprobs, pieces[-1].finish_reason, pieces[-1].prompt_tokens)
