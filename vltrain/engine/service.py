"""A loaded model whose engine runs on a thread of its own, taking requests from any other."""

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
from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.data.packing import Segment
from vltrain.engine.expert_recorder import ExpertRecorder
from vltrain.engine.frontend.catalog import Catalog, largest_input, open_adapter, open_pipeline
from vltrain.engine.frontend.output_processor import RequestState
from vltrain.engine.frontend.outputs import Answer
from vltrain.engine.frontend.sampling_params import Sampling
from vltrain.engine.frontend.scoring import Pooled, Score, embedding_of, pool
from vltrain.engine.frontend.served_model import ServedModel
from vltrain.engine.loop import Loop
from vltrain.engine.offline.records import run_settings_of
from vltrain.engine.options import EngineOptions
from vltrain.engine.sync_engine import SyncEngine
from vltrain.engine.worker.rank import serving_dtype
from vltrain.engine.worker.ranks import Ranks
from vltrain.engine.worker.runner import ModelInput
from vltrain.errors import UserError, located
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.media.images import ImageSource
from vltrain.models.media_encoder import FeatureCache
from vltrain.platform.device import claim_device


class AnswerStream:
    """One answer under way, for a caller that may block."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Answer | BaseException] = queue.SimpleQueue()
        self.requests: Sequence[RequestState] = ()

    def __iter__(self) -> Iterator[Answer]:
        while isinstance(event := self.events.get(), Answer):
            yield event
            if event.finish_reason:
                return
        raise event


class Service:
    def __init__(self, model: str | Path | OpenedModel, options: EngineOptions) -> None:
        opened = model if isinstance(model, OpenedModel) else OpenedModel(model, options.base_model, options.revision)
        folder, own = opened.base, [str(opened.adapter_path)] if opened.adapter_path else []
        pipeline = open_pipeline(folder, options)
        beside = [open_adapter(path, folder, options) for path in options.lora_modules.values()]
        adapters = [*(str(each.path) for each in beside), *own]
        largest = largest_input(pipeline, adapters, options)
        names = [*options.lora_modules, opened.name]
        trained_on = [] if options.allow_other_base else list(map(TrainedOn, names, adapters))
        weights = ServedBase(folder, options.quantization, trained_on)
        for adapter in trained_on:
            weights.check(adapter)
        dtype = options.dtype
        if opened.dtype != folder.stored_dtype:  # the ranks know only of the base
            dtype = serving_dtype(opened.dtype, dtype, options.kernels, claim_device(0)).name
        self.options = options = options.model_copy(update={"quantization": weights.quantisation, "dtype": dtype})
        self.ranks = Ranks(folder, options, adapters, largest)
        rank, cache = self.ranks.first, FeatureCache(options.encoder_cache_mb)
        self.engine = engine = SyncEngine(rank.worker, pipeline, cache, self.ranks.start)
        self.loop = Loop(engine, self.ranks)
        self.recorder = ExpertRecorder(self.ranks, engine.core, self.loop)
        base = replace(engine.served, max_input=min(engine.served.max_input, rank.packed_capacity))
        try:
            self.catalog = Catalog(base, weights, options, self.ranks, engine.core, self.loop)
            if opened.run:
                own_pipeline = self.catalog.base.pipeline
                own_pipeline.run_settings = run_settings_of(own_pipeline.folder, opened.run)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Fail the requests under way, and stop the other ranks."""
        self.loop.close()
        self.ranks.close()

    def start(self, served: ServedModel, prompt: Encoded, sampling: Sampling) -> AnswerStream:
        stream = AnswerStream()
        stream.requests = self.engine.prepare(served, prompt, sampling, [stream.events.put])
        self.loop.submit(stream.requests)
        return stream

    def stream(self, served: ServedModel, prompt: Encoded, sampling: Sampling) -> Iterator[Answer]:
        stream = self.start(served, prompt, sampling)
        try:
            yield from stream
        finally:
            self.loop.abort(stream.requests)

    def answers(
        self, served: ServedModel, prompts: Iterable[tuple[str, Encoded]], sampling: Sampling, first: int = 0
    ) -> Iterator[Answer]:
        """To prompts that each say where they come from. In order, and with a bounded number under way.

        A prompt that fails does so in its turn, after the answers before it. `first` counts the prompts that an
        earlier call answered, so that a seed gives these the same answers as in one call.
        """
        under_way: deque[tuple[str, AnswerStream]] = deque()
        fault = None

        def oldest() -> Answer:
            where, stream = under_way[0]
            with located(where):
                answer = Answer.from_pieces(list(stream))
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
            for _, stream in under_way:
                self.loop.abort(stream.requests)

    def features(self, served: ServedModel, image: ImageSource) -> Tensor:
        """What the decoder would get for the image."""
        processor = served.pipeline.processor
        media = [processor.media(layout) for layout in processor.layouts([image])]
        media[0].load()
        return self.loop.call(partial(self.engine.run, ModelInput((), media_alone=media), served))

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
            self.engine.preload(item for segment in segments for item in segment.media)
            return self.loop.call(partial(self.engine.run, ModelInput(segments, wanted=wanted), served))

        capacity = self.ranks.first.packed_capacity
        return pool(sequences, min(capacity, self.options.max_num_batched_tokens), run, capacity)
