"""One rank's micro-batches for each step, prepared in the background.

A step is tokenised whole, since its loss is normalised over all of it. Pixels are decoded only just ahead of their use.
"""

import hashlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from vltrain.errors import UserError
from vltrain.models.batch import Media
from vltrain.models.media_encoder import FeatureCache
from vltrain.platform.device import claim_device
from vltrain.training.batching.example import Example
from vltrain.training.batching.micro_batch import MicroBatch
from vltrain.training.batching.source import ExampleSource, Faults
from vltrain.training.distributed.buckets import MICRO_BATCHES_AHEAD
from vltrain.training.distributed.world import World
from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan
from vltrain.training.tasks.base import Task


@dataclass(frozen=True)
class Step:
    """Counts over all ranks."""

    number: int
    indices: Sequence[int]
    micro_batches: int  # on each rank
    records: int
    tokens: int
    weight: float  # what the summed loss is divided by
    has_media: bool  # before some target
    loss_tokens: int = 0  # what a second term of the loss is divided by, if the task has one


class _Share(NamedTuple):
    """This rank's part of a step."""

    faults: Faults
    micro_batches: int
    counts: tuple[int, int, float, int, int]  # records, tokens, weight, records that learn from media, loss tokens
    digest: str  # of its tokens and media, where it has tensor-parallel peers to agree with


class _Decoding(NamedTuple):
    micro: MicroBatch
    examples: Sequence[Example]
    media: Sequence[tuple[Media, Future[None]]]


def _digest(examples: Sequence[Example]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for segment in (segment for example in examples for segment in example.segments):
        digest.update(segment.tokens.tobytes() + "".join(item.key for item in segment.media).encode())
    return digest.hexdigest()


class Loader:
    """Every rank makes the same calls: for each of `steps`, `micro_batches` and then `skip_damaged`."""

    def __init__(self, execution: ExecutionPlan, cache: FeatureCache, world: World) -> None:
        self.execution, self.cache, self.world = execution, cache, world

    def steps(self, source: ExampleSource, task: Task, first: int, last: int) -> Iterator[Step]:
        """Of one source at a time."""
        self._source, self._task, self._last = source, task, last
        self._damaged: set[int] = set()
        self._start(first)
        try:
            yield from map(self._open, range(first, last + 1))
        finally:
            self._stop()

    def again(self, step: Step) -> Step:
        """The current step from its start, as `execution` now divides it, and without records found damaged."""
        self._stop()
        self._start(step.number)
        return self._open(step.number)

    def micro_batches(self, step: Step) -> Iterator[MicroBatch]:
        """Media that can't be decoded are blank in them, so that the ranks stay in step."""
        for number in range(step.micro_batches):
            yield self._finish(self._take()) if number < self._share.micro_batches else MicroBatch.of([])

    def skip_damaged(self) -> set[int]:
        """The records of this step, on any rank, whose media were blank. If there are any, its results are void."""
        self.cache.forget(list(self._blank_media))
        self._damaged |= (found := self._report(self.world.gather(self._faults)))
        return found

    def _start(self, first: int) -> None:
        # Threads will do: decoding, resizing and tokenising all release the GIL.
        device = self.world.device
        options: dict[str, Any] = {"initializer": partial(claim_device, device.index or 0)}  # to pin memory for it
        self._workers = ThreadPoolExecutor(1 if device.type == "cpu" else 8, "vltrain-loader", **options)
        self._packer = ThreadPoolExecutor(1, "vltrain-packer")
        self._stream = self._prepare(first, set(self._damaged))  # a copy: peers' threads are unequally far ahead
        self._ahead = deque(self._packer.submit(next, self._stream, None) for _ in range(MICRO_BATCHES_AHEAD))

    def _stop(self) -> None:
        for pool in (self._packer, self._workers):
            pool.shutdown(cancel_futures=True)
        self._ahead.clear()
        self._stream = iter(())

    def _take(self) -> Any:
        self._ahead.append(self._packer.submit(next, self._stream, None))
        return self._ahead.popleft().result()

    def _prepare(self, first: int, damaged: set[int]) -> Iterator[_Share | _Decoding]:
        """On the packer's thread: each step's share, and then its micro-batches."""
        for number in range(first, self._last + 1):
            examples, faults = self._source.examples(number, damaged, self._workers)
            lengths = [example.item.tokens for example in examples]
            bins = self.execution.micro_batches(lengths, [example.item.patches for example in examples])
            weight = sum(self._task.weight(example.item) for example in examples)
            media = sum(example.learns_from_media for example in examples)
            loss_tokens = sum(self._task.loss_tokens(example.item) for example in examples)
            digest = _digest(examples) if self.world.mesh.tensor.size > 1 else ""
            yield _Share(faults, len(bins), (len(examples), sum(lengths), weight, media, loss_tokens), digest)
            for items in bins:
                yield self._begin([examples[item] for item in items])

    def _begin(self, examples: Sequence[Example]) -> _Decoding:
        """The micro-batch gets copies of the media, so that their pixels go with it."""
        micro = MicroBatch.of(examples)
        media = [replace(item) for item in micro.batch.media]
        decoding = [(item, self._workers.submit(self._decode, item)) for item in media if item.key not in self.cache]
        return _Decoding(replace(micro, batch=replace(micro.batch, media=media)), examples, decoding)

    def _decode(self, item: Media) -> None:
        values, pins = torch.as_tensor(item.load()), self.world.device.type == "cuda"
        if pins or values.dtype != self.execution.dtype:
            item.values = torch.empty(values.shape, dtype=self.execution.dtype, pin_memory=pins).copy_(values)

    def _finish(self, decoding: _Decoding) -> MicroBatch:
        for item, future in decoding.media:
            try:
                future.result()
            except UserError as fault:  # some damage shows only in a full decode
                self._blank_media[item.key] = str(fault)
        # One that an earlier micro-batch found damaged may have seemed cached, and so was not decoded again.
        for item in (item for item in decoding.micro.batch.media if item.key in self._blank_media):
            tower = self.execution.folder.config.tower
            assert tower
            item.values = torch.zeros(sum(map(math.prod, item.grids)), math.prod(tower.patch_shape))
            for index in (each.index for each in decoding.examples if any(own.key == item.key for own in each.media)):
                self._faults[index] = f"{self._source.where(index)}: {self._blank_media[item.key]}"
        return decoding.micro

    def _open(self, number: int) -> Step:
        self._share: _Share = self._take()
        self._faults: Faults = {}
        self._blank_media: dict[str, str] = {}  # the faults, by key
        ranks = self.world.gather(self._share)
        self._report([share.faults for share in ranks])
        peers = self.world.mesh.tensor.size
        if any(share.digest != ranks[rank - rank % peers].digest for rank, share in enumerate(ranks)):
            raise UserError(
                f"tensor-parallel ranks made different inputs from the records of step {number}. A data.transform must "
                "draw all that is random from its second argument, and every host must have the same media."
            )
        shares = ranks[::peers]
        records, tokens, weight, media, loss_tokens = map(sum, zip(*(share.counts for share in shares), strict=True))
        most = max(share.micro_batches for share in shares)
        return Step(number, self._source.records_of(number), most, records, tokens, weight, media > 0, loss_tokens)

    def _report(self, ranks: Sequence[Faults]) -> set[int]:
        """Stop at the ranks' faults, or note that their records are skipped."""
        peers = self.world.mesh.tensor.size
        for rank, own in enumerate(ranks):
            if lone := set(own.values()) ^ set(ranks[rank - rank % peers].values()):
                raise UserError(f"{min(lone)} Another rank could read it, so run the same command again.")
        faults = {index: fault for own in ranks for index, fault in own.items()}
        for fault in faults.values():
            self._source.report(fault)
        return set(faults)
