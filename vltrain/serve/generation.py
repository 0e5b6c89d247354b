"""The answers of one HTTP request, on their way from the engine's thread to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from vltrain.engine.frontend.output_processor import Listener, RequestState
from vltrain.engine.frontend.outputs import Answer
from vltrain.serve.admission import Reservation
from vltrain.serve.state import ServerState

_SECONDS_UNHEARD = 0.5


class Generation:
    def __init__(
        self, state: ServerState, reservation: Reservation, count: int, per_prompt: int, streams: bool
    ) -> None:
        self._state, self._reservation, self._per_prompt = state, reservation, per_prompt
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Answer | BaseException]] = asyncio.Queue()
        self._arrived, self._count = time.monotonic(), count
        self._last_token: dict[int, float] = {}
        self._requests: Sequence[RequestState] = ()
        self._unheard: deque[tuple[int, Answer | BaseException, float]] = deque()
        self._patience, self._next_call = 0.0 if streams else _SECONDS_UNHEARD, 0.0

    def listeners(self, prompt: int = 0) -> list[Listener]:
        return [partial(self._deliver, prompt * self._per_prompt + choice) for choice in range(self._per_prompt)]

    def submit(self, requests: Sequence[RequestState]) -> None:
        self._state.service.loop.submit(requests)
        self._requests = requests
        self._reservation.weights.callback(self._end)

    def _end(self) -> None:
        self._state.service.loop.abort(self._requests)
        self._requests = ()  # they refer back to this, and a cycle would keep their media until the collector runs

    def _deliver(self, index: int, event: Answer | BaseException) -> None:
        """Waking the loop takes a core from the engine, so tokens that nobody streams go in runs."""
        self._unheard.append((index, event, now := time.monotonic()))
        if now >= self._next_call or not isinstance(event, Answer) or event.finish_reason:
            self._next_call = now + self._patience
            with suppress(RuntimeError):  # the loop has closed, and nobody is listening
                self._loop.call_soon_threadsafe(self._catch_up)

    def _catch_up(self) -> None:
        while self._unheard and self._requests:
            self._receive(*self._unheard.popleft())

    def _receive(self, index: int, event: Answer | BaseException, now: float) -> None:
        self._events.put_nowait((index, event))
        self._reservation.pixels.close()
        if isinstance(event, Answer):
            self._measure(index, event, now)
            self._reservation.count_unfinished(-1 if event.finish_reason else 0)
        if not self._reservation.unfinished or not isinstance(event, Answer):
            self._reservation.weights.close()  # a client that reads slowly then holds up no update

    def _measure(self, index: int, piece: Answer, now: float) -> None:
        metrics = self._state.metrics
        if index in self._last_token:
            metrics.between_tokens.observe(now - self._last_token[index])
        else:
            metrics.first_token.observe(now - self._arrived)
            metrics.queued.observe((self._requests[index].started or now) - self._arrived)
            metrics.prompt_tokens.inc(0 if index % self._per_prompt else piece.prompt_tokens)
        self._last_token[index] = now
        metrics.generation_tokens.inc(len(piece.token_ids))
        if piece.finish_reason:
            metrics.whole.observe(now - self._arrived)
            metrics.count_success(piece.finish_reason)

    async def pieces(self) -> AsyncIterator[tuple[int, Answer]]:
        """Each with the number of its choice."""
        unfinished = self._count
        while unfinished:
            index, event = await self._events.get()
            if isinstance(event, BaseException):
                raise event
            unfinished -= event.finish_reason is not None
            yield index, event

    async def answers(self) -> list[Answer]:
        pieces: list[list[Answer]] = [[] for _ in range(self._count)]
        async for index, piece in self.pieces():
            pieces[index].append(piece)
        return list(map(Answer.from_pieces, pieces))
