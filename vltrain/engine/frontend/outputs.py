"""What generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self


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


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


class Answer(str):
    """The text of an answer, or of one streamed piece of it, with how it came about."""

    reasoning: str | None  # the thought, which is not part of the text
    token_ids: list[int]  # the thought's too
    logprobs: list[Logprob]
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None on every piece but the last
    prompt_tokens: int
    cached_tokens: int  # of the prompt, that the prefix cache held
    tool_calls: list[ToolCall]
    prompt_logprobs: list[Logprob]  # from the prompt's second token on, and on the first piece only
    parsed: Any = None  # an instance of the pydantic class that was its `response_format`, unless the text is none

    def __new__(
        cls,
        text: str,
        token_ids: Sequence[int] = (),
        logprobs: Sequence[Logprob] = (),
        finish_reason: str | None = None,
        prompt_tokens: int = 0,
        cached_tokens: int = 0,
        tool_calls: Sequence[ToolCall] = (),
        prompt_logprobs: Sequence[Logprob] = (),
        reasoning: str | None = None,
    ) -> Self:
        answer = super().__new__(cls, text)
        answer.token_ids, answer.logprobs = list(token_ids), list(logprobs)
        answer.finish_reason, answer.prompt_tokens, answer.cached_tokens = finish_reason, prompt_tokens, cached_tokens
        answer.tool_calls, answer.prompt_logprobs = list(tool_calls), list(prompt_logprobs)
        answer.reasoning = reasoning or None
        return answer

    @property
    def text(self) -> str:
        return str(self)

    @classmethod
    def from_pieces(cls, events: Sequence["Answer | BaseException"]) -> Self:
        """From all that a request's listener was given. An answer that failed raises its error."""
        if isinstance(events[-1], BaseException):
            raise events[-1]
        pieces = [event for event in events if isinstance(event, Answer)]
        first, last = pieces[0], pieces[-1]
        return cls(
            "".join(pieces),
            [token for piece in pieces for token in piece.token_ids],
            [logprob for piece in pieces for logprob in piece.logprobs],
            last.finish_reason,
            last.prompt_tokens,
            last.cached_tokens,
            [call for piece in pieces for call in piece.tool_calls],
            first.prompt_logprobs,
            "".join(piece.reasoning or "" for piece in pieces),
        )
