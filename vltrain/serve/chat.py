"""One chat completion: from its body, through the engine, to its reply."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

from vltrain.engine.outputs import Answer
from vltrain.engine.request import Request
from vltrain.engine.service import EngineStopped, Service
from vltrain.inputs.conversation import parse_conversation
from vltrain.serve.protocol import ChatRequest, Reply, error_body


class Completion:
    def __init__(self, service: Service, chat: ChatRequest, model_name: str) -> None:
        self._service, self._chat, self._reply = service, chat, Reply(model_name)
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Answer | BaseException]] = asyncio.Queue()
        self._requests: list[Request] = []

    def prepare(self) -> None:
        """Templating and decoding: slow, so not for the event loop."""
        service = self._service
        sampling = service.core.sampling(self._chat.sampling)
        prompt = service.prompt(parse_conversation(self._chat.messages, folder=None), sampling)
        self._requests = [service.prepare(prompt, sampling, partial(self._deliver, 0))]
        for index in range(1, self._chat.choices):
            own = sampling if sampling.seed is None else sampling.model_copy(update={"seed": sampling.seed + index})
            self._requests.append(
                service.core.request(prompt, own, partial(self._deliver, index), self._requests[0].media)
            )

    def _deliver(self, index: int, event: Answer | BaseException) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is listening
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    async def whole(self) -> dict[str, Any]:
        pieces: list[list[Answer]] = [[] for _ in self._requests]
        async for index, piece in self._pieces():
            pieces[index].append(piece)
        return self._reply.whole([Answer.from_pieces(own) for own in pieces])

    async def events(self) -> AsyncIterator[str]:
        pieces, begun = [], set()
        try:
            async for index, piece in self._pieces():
                yield _event(self._reply.chunk(index, piece, first=index not in begun))
                begun.add(index)
                pieces.append(piece)
            if self._chat.include_usage:
                yield _event(self._reply.usage_chunk(pieces))
        except EngineStopped as error:  # the status line has gone, so the client learns of it from an event
            yield _event(error_body(str(error), 503))
        yield "data: [DONE]\n\n"

    def cancel(self) -> None:
        for request in self._requests:
            self._service.cancel(request)

    async def _pieces(self) -> AsyncIterator[tuple[int, Answer]]:
        for request in self._requests:
            self._service.submit(request)
        unfinished = len(self._requests)
        while unfinished:
            index, event = await self._events.get()
            if isinstance(event, BaseException):
                raise event
            unfinished -= event.finish_reason is not None
            yield index, event


def _event(payload: dict[str, Any]) -> str:
    return f"data: {json.dumps(payload)}\n\n"
