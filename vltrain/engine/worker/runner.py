"""One rank's share of the model, its adapters and its KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from vltrain.checkpoint.folder import Files
from vltrain.data.packing import Segment, pack
from vltrain.engine.core.block_pool import BLOCK_TOKENS
from vltrain.engine.worker.graphs import Carried, DecodeGraphs, showing_overflow
from vltrain.layers.contexts import MixerContext, PackedContext, PagedContext
from vltrain.layers.kv_cache import KVCache
from vltrain.layers.linear import Adapters
from vltrain.layers.moe import Routing
from vltrain.models.batch import Batch, Media
from vltrain.models.decoder import Decoder
from vltrain.models.heads import ScoreConfig
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.models.model import Model
from vltrain.ops.kernels import Kernels, kernels_for, using
from vltrain.parallel.collectives import broadcast
from vltrain.parallel.relay import Relay
from vltrain.platform.transfer import send


@dataclass(frozen=True, eq=False)
class Adapter:
    """What must be known of an adapter away from its weights."""

    number: int  # never used twice, so that no cache takes an adapter for the one that it replaced
    path: str = ""
    mixes: bool = True  # it can share a pass with others
    changes_vision: bool = False
    files: Files = field(default_factory=dict)
    head: ScoreConfig | None = None


NO_ADAPTER = Adapter(0)


@dataclass(frozen=True)
class ModelInput:
    """One pass, the same on every rank."""

    segments: Sequence[Segment]
    blocks: Sequence[Sequence[int]] = ()  # only for logits; the other outputs come from packed sequences
    media_alone: Sequence[Media] = ()  # in place of segments, when only the features are wanted
    wanted: Literal["logits", "scores", "hidden"] = "logits"
    adapters: Sequence[int] = (NO_ADAPTER.number,)  # one for all segments, or one for each
    carried: Carried | None = None

    def outline(self) -> "ModelInput":
        """For other ranks, which get the features and the carried tokens from the first, device to device."""

        def without_features(segment: Segment) -> Segment:
            media = [Media(item.key, (), item.tokens, np.zeros(0), encoded=True) for item in segment.media]
            return replace(segment, media=media) if media else segment

        carried = self.carried and Carried(self.carried.rows, torch.empty(0, dtype=torch.int64))
        return replace(self, segments=list(map(without_features, self.segments)), carried=carried)


Pending = Callable[[], Tensor]
"""Waits for a pass's output. They must be called in the order in which the passes began."""


class Runner:
    def __init__(
        self,
        model: Model,
        cache: FeatureCache | None = None,
        relay: Relay | None = None,
        kernels: Kernels | None = None,
    ) -> None:
        """With a `cache`, segments may bring pixels. Without, they mostly bring features, and it keeps none."""
        self.model, self._relay = model, relay or Relay()
        self.encoder = MediaEncoder(model, cache or FeatureCache(0))
        self.device, self.dtype = self.encoder.device, self.encoder.dtype
        self.kernels = kernels or kernels_for(model.decoder.norm.weight)
        self._encoders = {NO_ADAPTER.number: self.encoder}
        self._adapted: dict[int, dict[nn.Module, nn.Module]] = {NO_ADAPTER.number: {}}
        self.expert_counts: Tensor | None = None  # [layers, experts], while recording
        self.make_pool(0)

    def make_pool(self, blocks: int) -> None:
        self.blocks = blocks
        self.kv_cache = KVCache(self.model.decoder.cache_specs(), blocks * BLOCK_TOKENS, self.dtype, self.device)
        self.graphs: DecodeGraphs | None = None

    def replay_decoding(self, max_length: int) -> None:
        """From now on, in this pool. The ranks must all do so, or none."""
        self.graphs = DecodeGraphs(self.kv_cache, max_length)

    def add_adapter(self, number: int, view: Model) -> None:
        self._encoders[number] = MediaEncoder(view, FeatureCache(0))
        pairs = zip(self.model.linears(), view.linears(), strict=True)
        self._adapted[number] = {ours: theirs for (_, ours), (_, theirs) in pairs if theirs.lora}
        self._adapted[number] |= {
            self.model.get_submodule(path): view.get_submodule(path) for path, _ in view.token_rows()
        }

    def drop_adapter(self, number: int) -> None:
        if (encoder := self._encoders.pop(number, None)) and self.graphs:
            self.graphs.forget(encoder.model.decoder)
        self._adapted.pop(number, None)

    def note_new_weights(self) -> None:
        """The base's have changed in place, and DoRA's gains follow from them."""
        for model in (encoder.model for encoder in self._encoders.values()):
            model.forget_gains()
            if self.graphs and any(linear.lora_magnitude is not None for _, linear in model.linears()):
                self.graphs.forget(model.decoder)

    def run(self, model_input: ModelInput) -> Tensor:
        return self.start(model_input)()

    @torch.no_grad()
    def start(self, model_input: ModelInput) -> Pending:
        """The output is for the rows that the segments ask for, or the features of `media_alone`.

        With several stages only the first rank gets it, and no other may ask.
        """
        with using(self.kernels):
            return self._start(model_input)

    def _start(self, model_input: ModelInput) -> Pending:
        is_mixed = len(set(model_input.adapters)) > 1
        encoder = self.encoder if is_mixed else self._encoders[model_input.adapters[0]]
        if model_input.media_alone:
            host = torch.device("meta" if self.device.type == "meta" else "cpu")
            encoded = torch.cat(list(encoder.compute(model_input.media_alone, host)))
            return lambda: encoded
        model, carried = encoder.model, self._carried(model_input)
        decoder, stages = model.decoder, model.mesh.pipeline
        is_plain = model_input.wanted == "logits" and not is_mixed and self.expert_counts is None
        if self.graphs and is_plain and self.graphs.serves(model_input.segments):
            logits = decoder.head(self.graphs.run(decoder, model_input.segments, model_input.blocks, carried))
            return lambda: logits
        batch = pack(model_input.segments)
        features = self._features(batch, encoder)
        batch = replace(batch, feature_rows=torch.arange(len(batch.feature_rows))).to(self.device)
        if carried:
            carried.put_into(batch.tokens)
        entering = self._relay.receive(self._empty(len(batch.tokens), decoder.config.width)) if stages.rank else None
        adapters = self._adapters(model_input.adapters, batch.lengths) if is_mixed else ()
        context = self._context(model_input, batch)
        hidden, routings = decoder(batch, features, context, adapters=adapters, entering=entering)
        if self.expert_counts is not None:
            _count(self.expert_counts, routings)
        if not decoder.is_last_stage:
            self._relay.send_on(hidden)
            return lambda: self._relay.receive_back(self._empty_output(model_input, model, len(batch.rows)))
        output = self._output(model_input, decoder, showing_overflow(hidden), is_mixed)
        if stages.rank and model.mesh.tensor.rank == 0:
            self._relay.send_back(output)
        return lambda: output

    def _output(self, model_input: ModelInput, decoder: Decoder, hidden: Tensor, is_mixed: bool) -> Tensor:
        if model_input.wanted != "logits":
            return decoder.score(hidden) if model_input.wanted == "scores" else hidden.float()
        adapters = (
            self._adapters(model_input.adapters, [len(each.rows) for each in model_input.segments]) if is_mixed else ()
        )
        return decoder.head(hidden, adapters=adapters)

    def _carried(self, model_input: ModelInput) -> Carried | None:
        if not model_input.carried:
            return None
        (rows, tokens), peers = model_input.carried, self.model.mesh.tensor
        if peers.rank:
            tokens = tokens.new_empty(len(rows), device=self.device)
        return Carried(rows, broadcast(tokens, peers))

    def _features(self, batch: Batch, encoder: MediaEncoder) -> Tensor | None:
        """Only the rows that the batch shows: a chunk may hold the last few tokens of each of many large images."""
        config, mesh, stage = self.model.config, self.model.mesh, self.model.decoder.stage
        deep_layers = config.feature_width // config.decoder.width - 1
        if not batch.media or (mesh.pipeline.rank and stage.start >= deep_layers):
            return None
        empty = partial(self._empty, len(batch.feature_rows), config.feature_width)
        if mesh.pipeline.rank:
            features = self._relay.receive(empty())
        elif all(item.encoded for item in batch.media):
            own = empty() if mesh.tensor.rank else send(_shown_rows(batch), self.device, self.dtype)
            features = broadcast(own, mesh.tensor)
        else:
            features = cast(Tensor, encoder(batch.media)).index_select(0, send(batch.feature_rows, self.device))
        if stage.stop < deep_layers and not self.model.decoder.is_last_stage:
            self._relay.send_on(features)
        return features

    def _context(self, model_input: ModelInput, batch: Batch) -> MixerContext:
        if model_input.wanted != "logits":
            return PackedContext(batch.lengths, batch.starts)
        return PagedContext.of(self.kv_cache, model_input.blocks, BLOCK_TOKENS, batch.starts, batch.lengths)

    def _adapters(self, numbers: Sequence[int], lengths: Sequence[int]) -> Adapters:
        """Runs of rows, of which each segment has its `lengths`."""
        runs, start = [], 0
        for number, segments in groupby(zip(numbers, accumulate(lengths), strict=True), lambda each: each[0]):
            *_, (_, stop) = segments
            runs.append((slice(start, stop), self._adapted[number]))
            start = stop
        return runs

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def _empty_output(self, model_input: ModelInput, model: Model, rows: int) -> Tensor:
        config = model.config.decoder
        columns = {
            "logits": config.vocabulary,
            "hidden": config.width,
            "scores": len(config.score.labels) if config.score else 0,
        }
        return torch.empty(rows, columns[model_input.wanted], device=self.device)


def _shown_rows(batch: Batch) -> Tensor:
    """From media that hold their features, on the host."""
    ordered, order = batch.feature_rows.sort()
    firsts = list(accumulate((item.tokens for item in batch.media), initial=0))
    by_item = ordered.tensor_split(torch.searchsorted(ordered, torch.tensor(firsts[1:-1], dtype=torch.int64)))
    rows = [
        torch.as_tensor(item.load())[own - first]
        for item, own, first in zip(batch.media, by_item, firsts, strict=False)
    ]
    return torch.cat(rows)[order.argsort()]


def _count(counts: Tensor, routings: dict[int, Routing]) -> None:
    for layer, routing in routings.items():
        chosen = routing.chosen.flatten()
        counts[layer].scatter_add_(0, chosen, torch.ones_like(chosen))
