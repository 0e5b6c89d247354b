"""Where attention finds its keys and values: in the batch itself, or in a paged cache."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from vltrain.ops.attention import Bounds, causal_mask, flash_attention, flash_serves, packed_attention, paged_attention
from vltrain.ops.runs import fill_in_order


class AttentionContext(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float, window: int | None) -> Tensor:
        """q: [T, H, D]; k, v: [T, KV, D]. Returns [T, H, D]."""


@dataclass
class PackedContext:
    """Sequences end to end. One with a `start` above 0 takes that many tokens from the last whole one before it."""

    lengths: Sequence[int]
    starts: Sequence[int] = ()
    causal: bool = True
    _on_device: tuple[Tensor | None, Bounds, Bounds] | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float, window: int | None) -> Tensor:
        key_lengths = list(map(sum, zip_longest(self.lengths, self.starts, fillvalue=0)))
        if not self._on_device:
            bounds = Bounds.of(self.lengths, q.device), Bounds.of(key_lengths, q.device)
            self._on_device = self._key_rows().to(q.device, non_blocking=True) if any(self.starts) else None, *bounds
        key_rows, queries, keys = self._on_device
        if key_rows is not None:
            k, v = k.index_select(0, key_rows), v.index_select(0, key_rows)
        if flash_serves(q.device, q.dtype, q.shape[-1]):
            return flash_attention(q, k, v, queries, keys, causal=self.causal, scale=scale, window=window)
        return packed_attention(q, k, v, self.lengths, key_lengths, causal=self.causal, scale=scale, window=window)

    def _key_rows(self) -> Tensor:
        rows, whole = [], 0
        for first, length, start in zip(accumulate(self.lengths, initial=0), self.lengths, self.starts, strict=False):
            whole = whole if start else first
            rows += [np.arange(whole, whole + start), np.arange(first, first + length)]
        return torch.from_numpy(np.concatenate(rows))


@dataclass
class _Call:
    """Sequences that share one attention call."""

    rows: Tensor  # [B, Q]: the queries' rows in the batch
    indices: Tensor  # [B, Q]: their places in their own sequences
    slots: Tensor  # [B, L]
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None) -> Tensor:
        if window not in self.masks:
            self.masks[window] = causal_mask(self.indices, self.slots.shape[1], window)
        return self.masks[window]


class PagedContext:
    """The next tokens of sequences whose earlier keys and values are in `pool` [layers, 2, slots, KV, D].

    `slots[i]` lists the pool rows of all tokens of sequence i; its last `lengths[i]` are the ones in this batch. The
    pool begins at `first_layer`.
    """

    def __init__(self, pool: Tensor, slots: Sequence[np.ndarray], lengths: Sequence[int], first_layer: int = 0) -> None:
        def on_device(rows: Sequence[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.stack(rows)).to(pool.device)

        self.pool, self.first_layer = pool, first_layer
        self.new_slots = on_device([np.concatenate([own[-new:] for own, new in zip(slots, lengths, strict=True)])])[0]
        # A call copies its keys out of the pool. Shared prefixes can add up to many pools, so calls are kept to one.
        starts, most = list(accumulate(lengths, initial=0)), pool.shape[2]
        self.calls: list[_Call] = []
        self.flash_calls: list[tuple[slice, Tensor, Bounds, Bounds]] = []
        if flash_serves(pool.device, pool.dtype, pool.shape[-1]):
            sizes = [len(own) for own in slots]
            for run in fill_in_order(sizes, most):
                bounds = Bounds.of(lengths[run], pool.device), Bounds.of(sizes[run], pool.device)
                rows = slice(starts[run.start], starts[run.stop])
                self.flash_calls.append((rows, on_device([np.concatenate(slots[run])])[0], *bounds))
            return
        alike = defaultdict(list)  # by query count, and by length within a factor of two, which bounds the padding
        for index, (own, new) in enumerate(zip(slots, lengths, strict=True)):
            alike[new, max(len(own), 128).bit_length()].append(index)
        for (new, _), every in alike.items():
            longest = max(len(slots[i]) for i in every)
            for members in (every[run] for run in fill_in_order([longest] * len(every), 2 * most)):
                self.calls.append(
                    _Call(
                        rows=on_device([np.arange(new) + starts[i] for i in members]),
                        indices=on_device([np.arange(-new, 0) + len(slots[i]) for i in members]),
                        # Padding repeats a written slot: an unwritten one may hold NaN, which a mask doesn't hide.
                        slots=on_device([np.pad(slots[i], (0, longest - len(slots[i])), "edge") for i in members]),
                    )
                )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *, layer: int, scale: float, window: int | None) -> Tensor:
        keys, values = self.pool[layer - self.first_layer]
        keys.index_copy_(0, self.new_slots, k)
        values.index_copy_(0, self.new_slots, v)
        output = q.new_empty(q.shape)
        for rows, slots, *bounds in self.flash_calls:
            k, v = keys.index_select(0, slots), values.index_select(0, slots)
            output[rows] = flash_attention(q[rows], k, v, *bounds, causal=True, scale=scale, window=window)
        for call in self.calls:
            output[call.rows] = paged_attention(q[call.rows], keys, values, call.slots, call.mask(window), scale)
        return output
