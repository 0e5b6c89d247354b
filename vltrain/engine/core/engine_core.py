"""The generation loop, one step at a time. Serving drives it from a thread, and evaluation directly."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vltrain.data.packing import Segment
from vltrain.engine.core.block_pool import blocks_for
from vltrain.engine.core.request import Request
from vltrain.engine.core.sampler import Logprobs, rewind, sample
from vltrain.engine.core.scheduler import Scheduler, Stretch
from vltrain.engine.frontend.outputs import OVERFLOWED, Answer, Logprob, Overflow, ToolCall
from vltrain.engine.options import EngineOptions
from vltrain.engine.worker.graphs import Carried
from vltrain.engine.worker.runner import NO_ADAPTER, Adapter, Pending, Work
from vltrain.errors import UserError
from vltrain.models.batch import Media
from vltrain.models.media_encoder import FeatureCache
from vltrain.platform.transfer import fetch, send

logger = logging.getLogger(__name__)

_ALL_BANNED = (
    "every token that the request allows next is banned by the model's generation config, through suppress_tokens, "
    "bad_words_ids or the like. Allow other answers, or remove the ban from that config."
)


class _Rows(NamedTuple):
    """What one request asked of a pass."""

    request: Request
    scored: range
    length: int | None  # the request's at the time, if the pass gives the logits of its next token
    guesses: Sequence[int]  # each has a further row
    blocks: list[int]

    def guessed_right(self, depth: int) -> bool:
        request = self.request
        if depth >= len(self.guesses) or request.is_over:
            return False
        return request.known_length - 1 - depth == self.length and request.output[-1] == self.guesses[depth]


class _Drawn(NamedTuple):
    """One pass's tokens, on their way to the host."""

    requests: Sequence[Request]
    tokens: Callable[[], Tensor]  # [2, requests]: above the highest scores, in float32, which holds any id exactly
    logprobs: Logprobs | None  # a row for each request that wants them


class Core:
    def __init__(
        self, start: Callable[[Work], Pending], blocks: int, cache: FeatureCache, options: EngineOptions, overlaps: bool
    ) -> None:
        """`start` begins a pass on all ranks.

        If it `overlaps`, a step begins before the host has the last one's tokens, so that the device never waits.
        """
        self.overlaps, self.speculates = overlaps, bool(options.speculative)
        self._start, self.cache, self._stages = start, cache, options.pipeline_parallel_size
        self.scheduler = Scheduler(blocks, options.max_num_seqs, options.max_num_batched_tokens, self._stages)
        self.encoded_media = self.guessed_tokens = self.confirmed_tokens = 0
        self._under_way: deque[tuple[list[_Rows], Pending]] = deque()
        self._drawn: deque[_Drawn] = deque()

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or bool(self._under_way or self._drawn)

    def add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.scheduler.add(request)

    def end(self, requests: Iterable[Request]) -> None:
        """Whether finished or abandoned; ending one twice is harmless."""
        for request in requests:
            if not request.is_over:
                request.is_over = True
                self.scheduler.remove(request)

    def step(self) -> None:
        by_pass: dict[int, list[Stretch]] = defaultdict(list)
        step = self.scheduler.schedule()
        guesses = self.scheduler.guess(step) if self.speculates else {}
        for stretch in sorted(step, key=lambda each: each.request.adapter.number):
            adapter = stretch.request.adapter
            by_pass[NO_ADAPTER.number if adapter.mixes else adapter.number].append(stretch)
        # All are laid out before any begins, since finishing an earlier pass changes its requests.
        for rows, work in [self._lay_out(stretches, guesses) for stretches in by_pass.values()]:
            self._under_way.append((rows, self._start(work)))
            if len(self._under_way) == self._stages:
                self._finish_oldest()
        if not by_pass and self._under_way:
            self._finish_oldest()
        elif not by_pass:
            self._deliver()

    def settle(self) -> None:
        """Finish the passes that are on their way through the stages or the device."""
        while self._under_way:
            self._finish_oldest()
        self._deliver()

    def run(self, work: Work, adapter: Adapter) -> Tensor:
        """A pass that needs no pool, once the core has settled."""
        self._encode(work.segments, [adapter] * len(work.segments))
        return self._start(replace(work, adapters=[adapter.number]))().cpu()

    def _encode(self, segments: Sequence[Segment], adapters: Sequence[Adapter]) -> None:
        """Swap the pixels that the segments need for features. No later chunk or preemption then runs the tower."""
        missing: dict[int, dict[str, list[Media]]] = defaultdict(lambda: defaultdict(list))
        for segment, adapter in zip(segments, adapters, strict=True):
            for item in segment.shown():
                if not self.cache.supply(item):
                    missing[adapter.number if adapter.changes_vision else NO_ADAPTER.number][item.key].append(item)
        for number, by_key in missing.items():
            media = [alike[0] for alike in by_key.values()]
            for item in media:
                item.load()
            features = self._start(Work((), media_alone=media, adapters=[number]))()
            self.encoded_media += len(media)
            for (key, alike), own in zip(by_key.items(), features.split([item.tokens for item in media]), strict=True):
                if (own := own.clone()).sum(dtype=torch.float32).isfinite():
                    self.cache.put(key, own, copy=False)
                for item in alike:
                    item.values, item.encoded = own, True

    def _lay_out(self, stretches: Sequence[Stretch], guesses: Mapping[Request, list[int]]) -> tuple[list[_Rows], Work]:
        rows, segments, owners, awaited, tokens = [], list[Segment](), list[Request](), {}, 0
        for request, start, stop in stretches:
            is_last, guessed = stop == request.length, guesses.get(request, [])
            rows.append(
                _Rows(request, request.scored_in(start, stop), stop if is_last else None, guessed, request.blocks)
            )
            segments += [request.segment(start, stop), *(request.guessed_segments(guessed) if guessed else ())]
            owners += [request] * (1 + len(guessed))
            tokens += stop - start + len(guessed)
            self.guessed_tokens += len(guessed)
            if is_last and request.awaited is not None:
                awaited[tokens - 1] = request.awaited
        adapters = [request.adapter for request in owners]
        self._encode(segments, adapters)
        blocks = [
            request.blocks[: blocks_for(each.start + len(each.tokens))]
            for request, each in zip(owners, segments, strict=True)
        ]
        carried = Carried(list(awaited), torch.stack(list(awaited.values()))) if awaited else None
        return rows, Work(segments, blocks, adapters=[adapter.number for adapter in adapters], carried=carried)

    def _finish_oldest(self) -> None:
        rows, pending = self._under_way.popleft()
        self._deliver()  # penalties and grammars need the tokens before these
        ready, output = [], pending()
        sizes = [len(each.scored) + (each.length is not None) + len(each.guesses) for each in rows]
        # A request may have been abandoned meanwhile, or preempted and begun again.
        for each, logits in zip(rows, output.split(sizes), strict=True):
            request, scored = each.request, each.scored
            if not request.is_over and (wanted := request.scored_in(scored.start, scored.stop)):
                following = request.prompt.tokens[wanted.start + 1 : wanted.stop + 1]
                own, top = logits[wanted.start - scored.start : len(scored)], request.sampling.prompt_logprobs or 0
                logprobs = Logprobs(own, send(following, own.device), top)
                entries = [logprobs.of(row, top, request.vocabulary) for row in range(len(own))]
                request.prompt_logprobs += entries
                if not all(math.isfinite(entry.logprob) for entry in entries):
                    self._overflowed(request, may_retry=False)  # a prompt that is scored reads nobody's blocks
            if not request.is_over and each.length == request.length:
                ready.append((each, logits[len(scored) :]))
        # Each token is drawn just as it would be without guesses. A right guess only means that the next row is there.
        depth = 0
        while ready:
            logits = output if len(ready) == len(output) else torch.stack([own[depth] for _, own in ready])
            self._draw([each.request for each, _ in ready], logits)
            ready = [(each, own) for each, own in ready if each.guessed_right(depth)]
            for each, _ in ready:
                self.scheduler.confirm(each.request, each.blocks)
            self.confirmed_tokens += len(ready)
            depth += 1

    def _draw(self, requests: Sequence[Request], logits: Tensor) -> None:
        (tokens, highest), logprobs = sample(logits, requests), None
        if wanting := [row for row, request in enumerate(requests) if request.sampling.logprobs]:
            rows, top = send(np.array(wanting), logits.device), max(each.sampling.top_logprobs for each in requests)
            logprobs = Logprobs(logits.index_select(0, rows), tokens.index_select(0, rows), top)
        self._drawn.append(_Drawn(requests, fetch(torch.stack([tokens, highest])), logprobs))
        if not self.overlaps:
            self._deliver()
            return
        for request, token in zip(requests, tokens, strict=True):
            if len(request.output) + 1 < request.max_tokens:  # a last token needs no pass
                request.awaited = token

    def _deliver(self) -> None:
        while self._drawn:
            (requests, tokens, logprobs), rows = self._drawn.popleft(), count()
            for request, token, highest in zip(requests, *tokens().tolist(), strict=True):
                request.awaited, own = None, []
                if logprobs and request.sampling.logprobs:
                    own = [logprobs.of(next(rows), request.sampling.top_logprobs, request.vocabulary)]
                if request.is_over:
                    continue
                if not highest < math.inf:
                    self._overflowed(request)
                    continue
                try:
                    piece = UserError(_ALL_BANNED) if highest == -math.inf else _extend(request, int(token), own)
                except UserError as error:  # its grammar has run into a limit
                    piece = error
                if isinstance(piece, UserError) or piece.finish_reason:
                    self.end([request])
                request.listener(piece)

    def _overflowed(self, request: Request, may_retry: bool = True) -> None:
        """A NaN also spoils the blocks before it in its pass, since a masked weight of 0 doesn't hide it.

        So the fault may be that of another request with the same prefix. Only one that overflows on blocks of its own
        has failed.
        """
        self.scheduler.blocks.unpublish(request.keys)
        if may_retry and request.root_key is not None:
            request.root_key, request.keys, request.hit_tokens = None, [], 0
            rewind(request)
            self.scheduler.preempt(request)
            return
        logger.error("A request has failed, as the model's output for it is not finite.")
        self.end([request])
        request.listener(Overflow(OVERFLOWED))


def _extend(request: Request, token: int, logprobs: list[Logprob]) -> Answer:
    is_forced = bool(request.forced_tokens)
    sampling, tokens = request.sampling, [token] if request.max_tokens else []
    prompt_logprobs = () if request.output else request.prompt_logprobs
    request.output += tokens
    is_stop, is_full = bool(tokens) and token in request.stop_ids, len(request.output) == request.max_tokens
    shown = token if tokens and (sampling.include_stop_str_in_output or not is_stop) else None
    may_stop = len(request.output) >= sampling.min_tokens
    is_stop &= not (is_forced and is_full)  # the limit ended it, and not the model
    is_stop |= bool(tokens and request.stop_strings and request.stop_strings.end_in(token) and may_stop)
    text = request.text.add(shown, is_stop or is_full, may_stop)
    reason = "stop" if is_stop or request.text.stopped else "length" if is_full else None
    calls: Sequence[ToolCall] = ()
    if request.calls:
        text, calls = request.calls.add(text, last=reason is not None)
        reason = "tool_calls" if request.calls.is_done or (request.calls.count and reason == "stop") else reason
    if request.constraint and not reason:
        request.constraint.advance(token)
    logprobs = logprobs[: len(tokens)]
    return Answer(text, tokens, logprobs, reason, len(request.prompt), request.hit_tokens, calls, prompt_logprobs)
