"""The generation loop, one step at a time. Serving drives it from a thread, and evaluation directly."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from vltrain.engine.options import EngineOptions, Sampling
from vltrain.engine.outputs import Answer
from vltrain.engine.request import Listener, Request
from vltrain.engine.runner import Runner, Work
from vltrain.engine.sampler import logprob_of, sample
from vltrain.engine.scheduler import BLOCK_TOKENS, Scheduler, slots_of
from vltrain.engine.text_stream import TextStream
from vltrain.errors import UserError
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.pipeline import Pipeline
from vltrain.models.batch import Media

logger = logging.getLogger(__name__)

_NOT_APPLIED: dict[str, Any] = {
    **{"num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "min_length": 0, "min_new_tokens": 0},
    **{
        key: []
        for key in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")
    },
}


class Core:
    def __init__(
        self, runner: Runner, pipeline: Pipeline, options: EngineOptions, announce: Callable[[Work], None] | None = None
    ) -> None:
        """`announce` passes each step to ranks that don't run a core of their own."""
        self.runner, self.pipeline, self._announce = runner, pipeline, announce
        self.scheduler = Scheduler(runner.blocks, options.max_num_seqs, options.max_num_batched_tokens)
        self.max_length = min(runner.max_length, options.kv_cache_tokens or runner.blocks * BLOCK_TOKENS)
        self._generates = not runner.model.config.decoder.score
        self.max_length = self.max_length if self._generates else runner.max_length
        self._tokens = runner.model.config.decoder.vocabulary
        if unused := [
            key
            for key, neutral in _NOT_APPLIED.items()
            if pipeline.folder.generation_config.get(key) not in (None, neutral)
        ]:
            logger.warning("generation_config.json sets %s, which the engine doesn't apply.", ", ".join(unused))

    def sampling(self, options: Mapping[str, Any]) -> Sampling:
        if not self._generates:
            raise UserError(
                f"{self.pipeline.folder.name} has a score head, and so writes no text. Use /classify, vltrain score or "
                "Engine.score."
            )
        sampling = Sampling.for_model(self.pipeline.folder.generation_config, options)
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(sampling, name):
                if not 0 <= token < self._tokens:
                    raise UserError(f"{name} names token {token}. This model's ids run from 0 to {self._tokens - 1}.")
        if sampling.top_logprobs and not sampling.logprobs:
            raise UserError("top_logprobs needs logprobs. Set logprobs to true.")
        return sampling

    def answer_limit(self, prompt: Encoded, sampling: Sampling) -> int:
        """The most tokens that the answer may have. A request that can't fit is refused."""
        room = self.max_length - len(prompt)
        wanted = sampling.max_tokens or max(1, sampling.min_tokens)
        if wanted > room:
            raise UserError(
                f"the prompt's {len(prompt)} tokens and {wanted} for the answer exceed the limit of {self.max_length}. "
                "Shorten the prompt or lower max_tokens; the limit is the smaller of max_model_len and kv_cache_tokens."
            )
        if sampling.min_tokens > wanted:
            raise UserError(f"min_tokens ({sampling.min_tokens}) exceeds max_tokens ({wanted}). Lower it.")
        return sampling.max_tokens or room

    def request(self, prompt: Encoded, sampling: Sampling, listener: Listener, media: Sequence[Media]) -> Request:
        """Ready for the scheduler. Any thread may call this."""
        generator = torch.Generator(self.runner.device)
        generator.seed() if sampling.seed is None else generator.manual_seed(sampling.seed % 2**64)
        chat = self.pipeline.format
        stop_ids = frozenset([*sampling.stop_token_ids, *([] if sampling.ignore_eos else chat.stop_ids)])
        text = TextStream(self.pipeline.vocabulary, sampling.stop, sampling.skip_special_tokens, chat.answer_gap)
        limit = self.answer_limit(prompt, sampling)
        return Request(prompt, media, sampling, limit, stop_ids, text, generator, listener)

    def step(self) -> None:
        scheduled = self.scheduler.schedule()
        work = Work(
            [request.next_segment(count) for request, count in scheduled],
            [slots_of(request, request.cached + count) for request, count in scheduled],
        )
        if self._announce:
            self._announce(work)
        logits = self.runner.run(work)
        for request, count in scheduled:
            request.cached += count
        ready = [request for request, _ in scheduled if request.cached == request.length]
        for request, row, token in zip(ready, logits, sample(logits, ready), strict=True):
            self._extend(request, token, row)

    def _extend(self, request: Request, token: int, logits: torch.Tensor) -> None:
        sampling = request.sampling
        request.output.append(token)
        is_stop, is_full = token in request.stop_ids, len(request.output) == request.max_tokens
        text = request.text.add(
            None if is_stop else token, is_stop or is_full, len(request.output) >= sampling.min_tokens
        )
        reason = "stop" if is_stop or request.text.stopped else "length" if is_full else None
        logprobs = (
            [logprob_of(logits, token, sampling.top_logprobs, self.pipeline.vocabulary)] if sampling.logprobs else []
        )
        if reason:
            self.scheduler.remove(request)
        request.listener(Answer(text, [token], logprobs, reason, len(request.prompt)))
