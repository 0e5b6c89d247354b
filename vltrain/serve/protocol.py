"""OpenAI's chat protocol: what a request may hold, and the shape of each reply."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vltrain.engine.outputs import Answer, Logprob
from vltrain.errors import UserError

MAX_CHOICES = 128
# These can't change an answer.
_IGNORED = ("user", "store", "metadata", "service_tier", "prompt_cache_key", "safety_identifier", "parallel_tool_calls")
# Clients send these with the value that asks for nothing. Any other value is refused.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "add_generation_prompt": (True,),
    "echo": (False,),
}


def request_fields(body: Any, neutral: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Those that ask for something. The ones in `neutral` must have a value that doesn't."""
    if not isinstance(body, dict):
        raise UserError("the body must be a JSON object.")
    fields = {key: value for key, value in body.items() if value is not None and key not in _IGNORED}
    for name, values in neutral.items():
        if name in fields and fields.pop(name) not in values:
            raise UserError(f"{name} is not supported. Leave it out.")
    return fields


@dataclass(frozen=True)
class ChatRequest:
    model: str | None
    messages: Any
    choices: int
    stream: bool
    include_usage: bool
    sampling: dict[str, Any]  # every other field; the engine refuses those that it doesn't know

    @staticmethod
    def parse(body: Any) -> "ChatRequest":
        fields = request_fields(body, _NEUTRAL)

        def take(name: str, kind: type, default: Any) -> Any:
            value = fields.pop(name, default)
            if value is not default and type(value) is not kind:
                raise UserError(f"{name} must be of type {kind.__name__}.")
            return value

        if "max_completion_tokens" in fields:
            fields["max_tokens"] = fields.pop("max_completion_tokens")
        choices = take("n", int, 1)
        if not 1 <= choices <= MAX_CHOICES:
            raise UserError(f"n must be between 1 and {MAX_CHOICES}.")
        include_usage = bool(take("stream_options", dict, {}).get("include_usage"))
        return ChatRequest(
            take("model", str, None),
            take("messages", list, []),
            choices,
            take("stream", bool, False),
            include_usage,
            fields,
        )


@dataclass(frozen=True)
class Reply:
    model: str
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid.uuid4().hex}")
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, answers: Sequence[Answer]) -> dict[str, Any]:
        choices = [
            {**_choice(index, answer), "message": {"role": "assistant", "content": answer.text, "refusal": None}}
            for index, answer in enumerate(answers)
        ]
        return self._envelope("chat.completion", choices, _usage(answers))

    def chunk(self, index: int, piece: Answer, first: bool) -> dict[str, Any]:
        delta = {**({"role": "assistant"} if first else {}), "content": piece.text}
        return self._envelope("chat.completion.chunk", [{**_choice(index, piece), "delta": delta}], None)

    def usage_chunk(self, pieces: Sequence[Answer]) -> dict[str, Any]:
        return self._envelope("chat.completion.chunk", [], _usage(pieces))

    def _envelope(self, kind: str, choices: list[dict[str, Any]], usage: dict[str, int] | None) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
            "usage": usage,
        }


def error_body(message: str, status: int, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    # The message may quote input that isn't valid Unicode.
    return {"error": {"message": message.encode(errors="replace").decode(), "type": kind, "param": None, "code": code}}


def _choice(index: int, answer: Answer) -> dict[str, Any]:
    content = [
        {**_logprob(entry), "top_logprobs": [_logprob(other) for other in entry.top]} for entry in answer.logprobs
    ]
    return {
        "index": index,
        "logprobs": {"content": content} if content else None,
        "finish_reason": answer.finish_reason,
    }


def _logprob(entry: Logprob) -> dict[str, Any]:
    value = entry.logprob if math.isfinite(entry.logprob) else -9999.0
    return {"token": entry.token, "logprob": value, "bytes": list(entry.utf8)}


def _usage(answers: Sequence[Answer]) -> dict[str, int]:
    prompt, completion = answers[0].prompt_tokens, sum(len(answer.token_ids) for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
