"""One rank's model and KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vltrain.data.packing import Segment, pack
from vltrain.engine.media_encoder import FeatureCache, MediaEncoder
from vltrain.engine.options import EngineOptions
from vltrain.engine.scheduler import BLOCK_TOKENS, blocks_for
from vltrain.errors import UserError
from vltrain.layers.contexts import PackedContext, PagedContext
from vltrain.models.batch import Media
from vltrain.models.model import Model
from vltrain.parallel.collectives import all_reduce
from vltrain.platform.device import memory


@dataclass(frozen=True)
class Work:
    """One step, the same on every tensor-parallel rank."""

    segments: Sequence[Segment]
    slots: Sequence[np.ndarray] = ()  # only for logits; the other outputs come from packed sequences
    media_alone: Sequence[Media] = ()  # in place of segments, when only the features are wanted
    wanted: Literal["logits", "scores", "hidden"] = "logits"


class Runner:
    def __init__(self, model: Model, cache: FeatureCache, options: EngineOptions) -> None:
        config = model.config.decoder
        self.model, self.encoder = model, MediaEncoder(model, cache)
        self.device = self.encoder.device
        self.max_length = options.max_model_len or config.max_length
        if self.max_length > config.max_length:
            raise UserError(
                f"max_model_len is {self.max_length}, but the model has {config.max_length} positions. Lower it."
            )
        attention = config.blocks[0].attention
        token_shape = (attention.local_kv_heads(model.mesh.tensor.size), attention.head_size)
        token_bytes = len(config.blocks) * 2 * token_shape[0] * token_shape[1] * self.encoder.dtype.itemsize
        self.blocks = 0 if config.score else self._pool_blocks(options, token_bytes * BLOCK_TOKENS)
        shape = (len(config.blocks), 2, self.blocks * BLOCK_TOKENS, *token_shape)
        self.pool = torch.empty(shape, dtype=self.encoder.dtype, device=self.device)

    def _pool_blocks(self, options: EngineOptions, block_bytes: int) -> int:
        free, total = memory(self.device)
        if options.kv_cache_tokens:
            blocks = blocks_for(options.kv_cache_tokens)
            if blocks * block_bytes > free:
                raise UserError(
                    f"kv_cache_tokens needs {blocks * block_bytes >> 20} MB, but {free >> 20} MB are free. Lower it."
                )
            return blocks
        if self.device.type == "cpu":
            allowance = free / 2 / self.model.mesh.tensor.size
        else:  # a fifth of the allowance is left for activations
            allowance = 0.8 * (free - (1 - options.gpu_memory_utilization) * total)
        fitting = torch.tensor(int(allowance // block_bytes), device=self.device)
        blocks = min(
            int(all_reduce(fitting, self.model.mesh.tensor, dist.ReduceOp.MIN)),
            options.max_num_seqs * blocks_for(self.max_length),
        )
        if blocks < 1:
            raise UserError(
                "no memory is left for the KV cache. Free some, or spread the model over more tensor-parallel ranks."
            )
        return blocks

    @torch.no_grad()
    def run(self, work: Work) -> Tensor:
        """The output for the segments that ask for a row, or the features of `media_alone`."""
        if work.media_alone:
            return cast(Tensor, self.encoder(work.media_alone))
        batch = pack(work.segments).to(self.device)
        decoder, features = self.model.decoder, self.encoder(batch.media)
        if work.wanted == "logits":
            return decoder.head(decoder(batch, features, PagedContext(self.pool, work.slots, batch.lengths)).hidden)
        hidden = decoder(batch, features, PackedContext(batch.lengths, batch.starts)).hidden
        return decoder.score(hidden) if work.wanted == "scores" else hidden
