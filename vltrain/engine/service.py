"""A loaded model whose core runs on a thread of its own, taking requests from any other."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from torch import Tensor

from vltrain.checkpoint.folder import ModelFolder
from vltrain.engine.core import Core
from vltrain.engine.options import EngineOptions, Sampling
from vltrain.engine.outputs import Answer
from vltrain.engine.ranks import Ranks
from vltrain.engine.request import Listener, Request
from vltrain.engine.runner import Work
from vltrain.engine.scoring import Input, Pooled, Score, embedding_of, pool
from vltrain.errors import UserError
from vltrain.inputs.conversation import Conversation
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.images import ImageSource
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.processors.base import MediaSettings
from vltrain.models.batch import Media
from vltrain.models.heads import ScoreConfig

logger = logging.getLogger(__name__)


class EngineStopped(RuntimeError):
    """The engine was closed, or has failed."""


class Service:
    def __init__(self, model: str | Path, options: EngineOptions) -> None:
        self.options = options
        folder = ModelFolder(model)
        pipeline = Pipeline(folder, MediaSettings(options.max_image_tokens))
        self.ranks = Ranks(folder, options)
        self.core = Core(self.ranks.runner, pipeline, options, self.ranks.announce)
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._stopped: EngineStopped | None = None
        self._thread = threading.Thread(target=self._serve, name="vltrain-engine", daemon=True)
        self._thread.start()

    @property
    def healthy(self) -> bool:
        return self._stopped is None and self.ranks.alive

    def close(self) -> None:
        """Fail the requests under way, and stop the other ranks."""
        self._inbox.put(None)
        self._thread.join()
        self.ranks.close()

    def prompt(self, conversation: Conversation, sampling: Sampling) -> Encoded:
        """Refuses a conversation that can't fit."""
        prompt = self.core.pipeline.encode_prompt(conversation)
        self.core.answer_limit(prompt, sampling)
        return prompt

    def prepare(self, prompt: Encoded, sampling: Sampling, listener: Listener) -> Request:
        """Decodes on the caller's thread, so that a damaged image fails its own request and delays no other."""
        request = self.core.request(prompt, sampling, listener, self.core.pipeline.media(prompt))
        self.preload(request.media)
        return request

    def preload(self, media: Sequence[Media]) -> None:
        self.ranks.runner.encoder.cache.preload(media)

    def submit(self, request: Request) -> None:
        self._send(partial(self.core.scheduler.add, request))

    def features(self, image: ImageSource) -> Tensor:
        """What the decoder would get for the image."""
        processor = self.core.pipeline.processor
        return self._run(Work((), media_alone=[processor.media(layout) for layout in processor.layouts([image])]))

    def score_head(self) -> ScoreConfig:
        folder = self.core.pipeline.folder
        if not folder.config.decoder.score:
            raise UserError(f"{folder.name} has no score head. Train one with task: reward or task: classify.")
        return folder.config.decoder.score

    def pooled(self, given: Input, is_scored: bool) -> Pooled:
        """Refuses an input that can't fit."""
        return Pooled.of(given, self.core.pipeline, self.ranks.runner.max_length, is_scored)

    def scores(self, sequences: Sequence[Pooled]) -> list[Score]:
        head = self.score_head()
        return [Score.of(logits, head) for logits in self._pool(sequences, "scores")]

    def embeddings(self, sequences: Sequence[Pooled]) -> list[list[float]]:
        return [embedding_of(hidden) for hidden in self._pool(sequences, "hidden")]

    def _pool(self, sequences: Sequence[Pooled], wanted: Literal["scores", "hidden"]) -> list[Tensor]:
        return pool(sequences, self.options.max_num_batched_tokens, lambda own: self._run(Work(own, wanted=wanted)))

    def _run(self, work: Work) -> Tensor:
        """Between two of the core's steps."""
        self.preload([*work.media_alone, *(item for segment in work.segments for item in segment.media)])
        results: queue.SimpleQueue[Tensor | None] = queue.SimpleQueue()

        def compute() -> None:
            result = None
            try:
                if not self._stopped:
                    self.ranks.announce(work)
                    result = self.ranks.runner.run(work).cpu()
            finally:
                results.put(result)

        self._send(compute)
        if (result := results.get()) is None:
            raise EngineStopped("the engine has stopped")
        return result

    def _send(self, command: Callable[[], None]) -> None:
        with self._lock:
            if self._stopped:
                raise self._stopped
            self._inbox.put(command)

    def cancel(self, request: Request) -> None:
        """Harmless once the request has finished."""
        self._inbox.put(partial(self.core.scheduler.remove, request))

    def stream(self, prompt: Encoded, sampling: Sampling) -> Iterator[Answer]:
        request, pieces = self._start(prompt, sampling)
        try:
            yield from pieces
        finally:
            self.cancel(request)

    def answers(self, prompts: Iterable[Encoded], sampling: Sampling) -> Iterator[Answer]:
        """In order, with a bounded number under way, since each holds its pixels."""
        under_way: list[tuple[Request, Iterator[Answer]]] = []
        try:
            for prompt in prompts:
                under_way.append(self._start(prompt, sampling))
                if len(under_way) >= 2 * self.options.max_num_seqs:
                    yield Answer.from_pieces(list(under_way[0][1]))
                    del under_way[0]
            for _, pieces in under_way:
                yield Answer.from_pieces(list(pieces))
        finally:
            for request, _ in under_way:
                self.cancel(request)

    def _start(self, prompt: Encoded, sampling: Sampling) -> tuple[Request, Iterator[Answer]]:
        events: queue.SimpleQueue[Answer | BaseException] = queue.SimpleQueue()

        def pieces() -> Iterator[Answer]:
            while isinstance(event := events.get(), Answer):
                yield event
                if event.finish_reason:
                    return
            raise event

        request = self.prepare(prompt, sampling, events.put)
        self.submit(request)
        return request, pieces()

    def _serve(self) -> None:
        scheduler, reason = self.core.scheduler, "the engine is closed"
        try:
            while True:
                if scheduler.busy and self._inbox.empty():
                    self.core.step()
                elif (command := self._inbox.get()) is None:
                    break
                else:
                    command()
        except Exception as error:
            logger.exception("The engine failed.")
            reason = f"the engine failed: {error}"
        with self._lock:
            self._stopped = EngineStopped(reason)
        while not self._inbox.empty():
            if command := self._inbox.get():
                command()
        for request in [*scheduler.running, *scheduler.waiting]:
            request.listener(self._stopped)
