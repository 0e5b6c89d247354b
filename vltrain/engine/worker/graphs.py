"""Decoding steps, recorded once for each bucket of batch sizes and then replayed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vltrain.data.packing import Segment
from vltrain.engine.core.block_pool import BLOCK_TOKENS, blocks_for
from vltrain.layers.contexts import PagedContext
from vltrain.layers.kv_cache import KVCache
from vltrain.layers.linear import Linear
from vltrain.models.batch import Batch
from vltrain.models.decoder import Decoder
from vltrain.ops.layouts import Pages, page_table
from vltrain.ops.replay import Recorded, Recorder
from vltrain.platform.transfer import send

LARGEST_BATCH = 256  # beyond it, a step's Python hardly counts
_TOKEN, _POSITIONS, _SLOT, _LENGTH = 0, slice(1, 4), 4, 5


def bucket_of(sequences: int) -> int:
    return sequences if sequences <= 4 else -(-sequences // 8) * 8


def showing_overflow(hidden: Tensor) -> Tensor:
    """Final states, with NaN for a row of zeros, which is what a norm gives once its sum of squares overflows."""
    return hidden / hidden.any(1, keepdim=True)


class Carried(NamedTuple):
    """Tokens that were drawn on the device, and that the host has not read yet."""

    rows: Sequence[int]
    tokens: Tensor

    def put_into(self, tokens: Tensor) -> None:
        tokens.index_copy_(0, send(np.array(self.rows), tokens.device), self.tokens)


class DecodeGraphs:
    """A bucket is recorded when it first occurs. All of them read the same buffers, which each step refills."""

    def __init__(self, cache: KVCache, max_length: int) -> None:
        device = cache.device
        self._cache, self._recorder, self.replays = cache, Recorder(device), 0
        self._inputs = torch.zeros(_LENGTH + 1, LARGEST_BATCH, dtype=torch.int64, device=device)
        pages = min(blocks_for(max_length), cache.slots // BLOCK_TOKENS)
        self._table = torch.zeros(LARGEST_BATCH, pages, dtype=torch.int32, device=device)
        self._rows = torch.arange(LARGEST_BATCH, device=device)
        self._recorded: dict[Decoder, dict[int, Recorded]] = {}

    @staticmethod
    def serves(segments: Sequence[Segment]) -> bool:
        is_decoding = all(len(each.tokens) == len(each.rows) == 1 and not each.spans for each in segments)
        return is_decoding and len(segments) <= LARGEST_BATCH

    def forget(self, decoder: Decoder) -> None:
        self._recorded.pop(decoder, None)

    def run(
        self, decoder: Decoder, segments: Sequence[Segment], blocks: Sequence[Sequence[int]], carried: Carried | None
    ) -> Tensor:
        """The final states [sequences, width], valid until the next call."""
        count, bucket, device = len(segments), bucket_of(len(segments)), self._cache.device
        inputs = np.zeros((_LENGTH + 1, bucket), np.int64)
        inputs[_SLOT] = -1  # padding writes nothing, and has a length of 0
        for column, (segment, own) in enumerate(zip(segments, blocks, strict=True)):
            block, offset = divmod(segment.start, BLOCK_TOKENS)
            slot = own[block] * BLOCK_TOKENS + offset
            inputs[:, column] = segment.tokens[0], *segment.positions[:, 0], slot, segment.start + 1
        table = page_table(blocks)
        self._inputs[:, :bucket] = send(inputs, device)
        self._table[:count, : table.shape[1]] = send(table, device)
        if carried:
            carried.put_into(self._inputs[_TOKEN])
        recorded = self._recorded.setdefault(decoder, {})
        if bucket in recorded:
            recorded[bucket].replay()
            self.replays += 1
        else:
            for linear in (each for each in decoder.modules() if isinstance(each, Linear)):
                linear.dora_gains()  # or the step would compute them in each replay
            recorded[bucket] = self._recorder.record(lambda: self._decode(decoder, bucket))
        return recorded[bucket].output[:count]

    def _decode(self, decoder: Decoder, bucket: int) -> Tensor:
        inputs, rows = self._inputs[:, :bucket], self._rows[:bucket]
        batch = Batch(inputs[_TOKEN], inputs[_POSITIONS], (), (), rows, (), rows[:0], rows[:0])
        pages = Pages(self._table[:bucket], inputs[_LENGTH], BLOCK_TOKENS, ())
        context = PagedContext(self._cache, inputs[_SLOT], [(slice(None), pages)])
        return showing_overflow(decoder(batch, None, context).hidden)
