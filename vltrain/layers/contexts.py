"""Where attention finds its keys and values: in the batch itself, or in a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, zip_longest
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vltrain.layers.kv_cache import KVCache
from vltrain.ops.kernels import kernels_for
from vltrain.ops.layouts import CuSeqlens, Pages, slots_of
from vltrain.platform.chunks import fill_in_order
from vltrain.platform.transfer import send


class MixerContext(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float, window: int | None) -> Tensor:
        """q: [T, H, D]; k, v: [T, KV, D]. Returns [T, H, D]."""


@dataclass
class PackedContext:
    """Sequences end to end. One with a `start` above 0 takes that many tokens from the last whole one before it."""

    lengths: Sequence[int]
    starts: Sequence[int] = ()
    causal: bool = True
    _on_device: tuple[Tensor | None, CuSeqlens, CuSeqlens] | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float, window: int | None) -> Tensor:
        if not self._on_device:
            key_lengths = list(map(sum, zip_longest(self.lengths, self.starts, fillvalue=0)))
            cu_seqlens = CuSeqlens.of(self.lengths, q.device), CuSeqlens.of(key_lengths, q.device)
            self._on_device = send(self._key_rows(), q.device) if any(self.starts) else None, *cu_seqlens
        key_rows, queries, keys = self._on_device
        if key_rows is not None:
            k, v = k.index_select(0, key_rows), v.index_select(0, key_rows)
        return kernels_for(q).attention(q, k, v, queries, keys, self.causal, scale, window)

    def _key_rows(self) -> np.ndarray:
        rows, whole = [], 0
        for first, length, start in zip(accumulate(self.lengths, initial=0), self.lengths, self.starts, strict=False):
            whole = whole if start else first
            rows += [np.arange(whole, whole + start), np.arange(first, first + length)]
        return np.concatenate(rows)


class Chunks(NamedTuple):
    """Sequences with several new tokens each. They copy their keys out of the cache, which their work dwarfs."""

    queries: CuSeqlens
    keys: CuSeqlens
    slots: Tensor | None  # none if all their keys are new


@dataclass
class PagedContext:
    """The next tokens of sequences whose earlier keys and values are in `cache`."""

    cache: KVCache
    new_slots: Tensor  # [T]
    calls: Sequence[tuple[slice, Pages | Chunks]]  # runs of the batch's rows; `Pages` for a token of each sequence

    @staticmethod
    def of(
        cache: KVCache,
        pages: Sequence[Sequence[int]],
        page_size: int,
        starts: Sequence[int],
        lengths: Sequence[int],
    ) -> "PagedContext":
        """Sequence i has `lengths[i]` tokens in the batch, after `starts[i]` in the cache."""
        device, stops = cache.device, [start + length for start, length in zip(starts, lengths, strict=True)]

        def slots(run: slice, firsts: Sequence[int]) -> Tensor:
            own = zip(pages[run], firsts, stops[run], strict=True)
            return send(np.concatenate([slots_of(held, page_size, first, stop) for held, first, stop in own]), device)

        def call(run: slice, is_single: bool) -> Pages | Chunks:
            if is_single:
                return Pages.of(pages[run], stops[run], page_size, device)
            held = slots(run, [0] * len(starts[run])) if any(starts[run]) else None
            return Chunks(CuSeqlens.of(lengths[run], device), CuSeqlens.of(stops[run], device), held)

        rows, calls, first = list(accumulate(lengths, initial=0)), [], 0
        for is_single, alike in groupby(length == 1 for length in lengths):
            sizes = stops[first : first + len(list(alike))]
            # Shared prefixes can add up to many times the cache, so a call copies no more tokens than it holds.
            for run in [slice(0, len(sizes))] if is_single else fill_in_order(sizes, cache.slots):
                run = slice(first + run.start, first + run.stop)
                calls.append((slice(rows[run.start], rows[run.stop]), call(run, is_single)))
            first += len(sizes)
        return PagedContext(cache, slots(slice(None), starts), calls)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float, window: int | None) -> Tensor:
        kernels = kernels_for(q)
        keys, values = self.cache.keys_and_values(layer)
        kernels.write_kv(keys, values, k, v, self.new_slots)
        outputs = []
        for rows, call in self.calls:
            if isinstance(call, Pages):
                outputs.append(kernels.decode_attention(q[rows], keys, values, call, scale, window))
                continue
            if call.slots is None:
                held = k[rows], v[rows]
            else:
                held = keys.index_select(0, call.slots), values.index_select(0, call.slots)
            outputs.append(kernels.attention(q[rows], *held, call.queries, call.keys, True, scale, window))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
