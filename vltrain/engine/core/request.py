"""One answer in the making, as the core sees it. All of its state lives here, none on the model."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from vltrain.data.packing import Segment
from vltrain.engine.core.block_keys import hash_blocks
from vltrain.engine.core.block_pool import BLOCK_TOKENS
from vltrain.engine.core.grammar import Constraint
from vltrain.engine.core.messages import CoreRequest, TokenLogprobs
from vltrain.engine.core.ngram_proposer import NgramProposer
from vltrain.engine.core.token_biases import TokenBiases


class Request:
    def __init__(
        self, message: CoreRequest, biases: TokenBiases, constraint: Constraint | None, device: torch.device
    ) -> None:
        self.id, self.prompt, self.media, self.adapter = message.id, message.prompt, message.media, message.adapter
        self.sampling, self.max_tokens, self.stop_ids = message.sampling, message.max_tokens, message.stop_ids
        self.cache_key, self.keys = message.cache_key, list(message.block_keys)
        self.biases, self.constraint, self.generator = biases, constraint, torch.Generator(device)
        if message.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(message.seed)
        self.output: list[int] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.cached = 0  # tokens whose keys and values are in the pool
        self.blocks: list[int] = []
        self.started: float | None = None  # when it first left the queue
        self.hit_tokens = 0
        self.is_over = False
        self.awaited: torch.Tensor | None = None  # its newest token, while only the device knows it

    @property
    def length(self) -> int:
        return self.known_length + (self.awaited is not None)

    @property
    def known_length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def unscored(self) -> range:
        """The rows whose logits are still wanted for the prompt's logprobs."""
        return range(len(self.prompt_logprobs), 0 if self.sampling.prompt_logprobs is None else len(self.prompt) - 1)

    @property
    def forced_tokens(self) -> Sequence[int]:
        """Those among which the generation config has its next token chosen, if it does."""
        sampling = self.sampling
        if sampling.forced_eos_token_ids and len(self.output) + 1 == self.max_tokens:
            return sampling.forced_eos_token_ids
        if sampling.forced_bos_token_id is not None and self.known_length == 1:
            return [sampling.forced_bos_token_id]
        return ()

    def scored_in(self, start: int, stop: int) -> range:
        return range(max(start, self.unscored.start), min(stop, self.unscored.stop))

    def segment(self, start: int, stop: int) -> Segment:
        rows = np.array([*self.scored_in(start, stop), *[stop - 1] * (stop == self.length)], np.int64) - start
        if start >= self.prompt.media_end:
            return Segment(*self._tokens_and_positions(start, stop), rows, start)
        return Segment(*self._tokens_and_positions(start, stop), rows, start, self.prompt.spans, self.media)

    def propose(self) -> list[int]:
        """Draft tokens. The last token that an answer has room for needs no pass, and so no draft."""
        return self._proposer.propose(self.output)[: max(0, self.max_tokens - len(self.output) - 1)]

    def draft_segments(self, drafts: Sequence[int]) -> list[Segment]:
        """One for each token, as if of so many sequences that share blocks, so that a recorded step can run them."""
        first, row = self._first_later_position + len(self.output), np.zeros(1, np.int64)
        return [
            Segment(np.array([token]), np.full((3, 1), first + index), row, self.length + index)
            for index, token in enumerate(drafts)
        ]

    @cached_property
    def _proposer(self) -> NgramProposer:
        return NgramProposer(self.prompt.tokens.tolist())

    def block_keys(self, count: int) -> Sequence[bytes]:
        """Those of its first `count` known blocks or more, or none."""
        start, stop = len(self.keys) * BLOCK_TOKENS, min(count * BLOCK_TOKENS, self.known_length)
        if self.cache_key is not None and start + BLOCK_TOKENS <= stop:
            previous = self.keys[-1] if self.keys else self.cache_key
            tokens, positions = self._tokens_and_positions(start, stop)
            self.keys += hash_blocks(previous, tokens, positions, self.prompt.spans, self.media, start)
        return self.keys

    def _tokens_and_positions(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """After a preemption they may run from the prompt into the answer."""
        prompt = self.prompt
        generated = range(max(0, start - len(prompt)), stop - len(prompt))
        # 0 stands in for the awaited token.
        answer = np.array([self.output[i] if i < len(self.output) else 0 for i in generated], np.int64)
        later = np.array([[self._first_later_position + i for i in generated]] * 3, np.int64)
        if start >= len(prompt):
            return answer, later
        tokens = np.concatenate([prompt.tokens[start:stop], answer])
        return tokens, np.concatenate([prompt.positions[:, start:stop], later], axis=1)

    @cached_property
    def _first_later_position(self) -> int:
        return int(self.prompt.positions.max()) + 1
