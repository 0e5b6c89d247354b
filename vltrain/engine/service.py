"""A loaded model whose core runs on a thread of its own, taking requests from any other."""

import queue
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from torch import Tensor

from vltrain.checkpoint.adapters.base import ServedBase, TrainedOn
from vltrain.checkpoint.adapters.reading import find_adapter
from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.packing import Segment
from vltrain.engine.core.block_pool import BLOCK_TOKENS
from vltrain.engine.core.engine_core import Core
from vltrain.engine.core.loop import Loop
from vltrain.engine.core.request import Listener, Request
from vltrain.engine.frontend.catalog import Catalog, largest_input, open_pipeline
from vltrain.engine.frontend.outputs import Answer
from vltrain.engine.frontend.sampling_params import Sampling
from vltrain.engine.frontend.scoring import Pooled, Score, embedding_of, pool
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.expert_recorder import ExpertRecorder
from vltrain.engine.worker.ranks import Ranks
from vltrain.engine.worker.runner import Work
from vltrain.errors import UserError, located
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.media.images import ImageSource
from vltrain.models.batch import Media
from vltrain.models.media_encoder import FeatureCache


class Started:
    """One answer under way, for a caller that may block."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Answer | BaseException] = queue.SimpleQueue()
        self.requests: Sequence[Request] = ()

    def __iter__(self) -> Iterator[Answer]:
        while isinstance(event := self.events.get(), Answer):
            yield event
            if event.finish_reason:
                return
        raise event


class Service:
    def __init__(self, model: str | Path, options: EngineOptions) -> None:
        folder = ModelFolder(model)
        pipeline = open_pipeline(folder, options)
        adapters = [str(find_adapter(str(path))) for path in options.lora_modules.values()]
        largest = largest_input(pipeline, adapters, options)
        trained_on = [] if options.allow_other_base else list(map(TrainedOn, options.lora_modules, adapters))
        weights = ServedBase(folder, options.quantization, trained_on)
        for adapter in trained_on:
            weights.check(adapter)
        self.options = options = options.model_copy(update={"quantization": weights.quantisation})
        self.ranks = Ranks(folder, options, adapters, largest)
        rank, runner, max_length = self.ranks.first, self.ranks.first.runner, options.max_length(folder.config)
        cache = FeatureCache(options.encoder_cache_mb)
        self.core = Core(self.ranks.start, runner.blocks, cache, options, options.overlaps(runner.device))
        self.loop = Loop(self.core, self.ranks)
        self.recorder = ExpertRecorder(self.ranks, self.core, self.loop)
        pool_tokens = runner.blocks and (options.kv_cache_tokens or runner.blocks * BLOCK_TOKENS)
        base = ServedModel.alone(pipeline, runner.device, max_length, pool_tokens)
        base = replace(
            base, max_input=min(max_length, rank.packed_capacity), shares_prefixes=options.enable_prefix_caching
        )
        try:
            self.catalog = Catalog(base, weights, options, self.ranks, self.core, self.loop)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Fail the requests under way, and stop the other ranks."""
        self.loop.close()
        self.ranks.close()

    def prepare(
        self,
        served: ServedModel,
        prompt: Encoded,
        sampling: Sampling,
        listeners: Sequence[Listener],
        is_chat: bool = True,
    ) -> list[Request]:
        """Decodes on the caller's thread, so that a damaged image fails its own request and delays no other."""
        requests = served.requests(prompt, sampling, listeners, is_chat)
        self.preload(requests[0].media)
        return requests

    def preload(self, media: Iterable[Media]) -> None:
        for item in media:
            self.core.cache.supply(item)
            item.load()

    def start(self, served: ServedModel, prompt: Encoded, sampling: Sampling) -> Started:
        started = Started()
        started.requests = self.prepare(served, prompt, sampling, [started.events.put])
        self.loop.submit(started.requests)
        return started

    def stream(self, served: ServedModel, prompt: Encoded, sampling: Sampling) -> Iterator[Answer]:
        started = self.start(served, prompt, sampling)
        try:
            yield from started
        finally:
            self.loop.cancel(started.requests)

    def answers(
        self, served: ServedModel, prompts: Iterable[tuple[str, Encoded]], sampling: Sampling, first: int = 0
    ) -> Iterator[Answer]:
        """To prompts that each say where they come from. In order, and with a bounded number under way.

        A prompt that fails does so in its turn, after the answers before it. `first` counts the prompts that an
        earlier call answered, so that a seed gives these the same answers as in one call.
        """
        under_way: deque[tuple[str, Started]] = deque()
        fault = None

        def oldest() -> Answer:
            where, started = under_way[0]
            with located(where):
                answer = Answer.from_pieces(list(started))
            under_way.popleft()
            return answer

        try:
            for index, (where, prompt) in enumerate(prompts, first):
                try:
                    with located(where):
                        under_way.append((where, self.start(served, prompt, sampling.for_prompt(index))))
                except UserError as error:
                    fault = error
                    break
                if len(under_way) >= 2 * self.options.max_num_seqs:
                    yield oldest()
            while under_way:
                yield oldest()
            if fault:
                raise fault
        finally:
            for _, started in under_way:
                self.loop.cancel(started.requests)

    def features(self, served: ServedModel, image: ImageSource) -> Tensor:
        """What the decoder would get for the image."""
        processor = served.pipeline.processor
        media = [processor.media(layout) for layout in processor.layouts([image])]
        media[0].load()
        return self.loop.call(partial(self.core.run, Work((), media_alone=media), served.adapter))

    def scores(
        self, served: ServedModel, sequences: Sequence[Pooled], stop: threading.Event | None = None
    ) -> list[Score]:
        head = served.score_head()
        return [Score.of(logits, head) for logits in self._pool(served, sequences, "scores", stop)]

    def embeddings(
        self, served: ServedModel, sequences: Sequence[Pooled], stop: threading.Event | None = None
    ) -> list[list[float]]:
        return [embedding_of(hidden) for hidden in self._pool(served, sequences, "hidden", stop)]

    def _pool(
        self,
        served: ServedModel,
        sequences: Sequence[Pooled],
        wanted: Literal["scores", "hidden"],
        stop: threading.Event | None,
    ) -> list[Tensor]:
        def run(segments: list[Segment]) -> Tensor:
            if stop and stop.is_set():
                raise UserError("the caller has gone.")
            self.preload(item for segment in segments for item in segment.media)
            return self.loop.call(partial(self.core.run, Work(segments, wanted=wanted), served.adapter))

        capacity = self.ranks.first.packed_capacity
        return pool(sequences, min(capacity, self.options.max_num_batched_tokens), run, capacity)
