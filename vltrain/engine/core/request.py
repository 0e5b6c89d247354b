"""One answer in the making. All of its state lives here, none on the model."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from vltrain.data.packing import Segment
from vltrain.engine.core.block_pool import BLOCK_TOKENS
from vltrain.engine.core.grammar import Constraint
from vltrain.engine.core.ngram_proposer import Lookup
from vltrain.engine.core.token_biases import TokenBiases
from vltrain.engine.frontend.detokenizer import StopStrings, TextStream
from vltrain.engine.frontend.generation_config import GenerationConfig
from vltrain.engine.frontend.outputs import Answer, Logprob
from vltrain.engine.frontend.sampling_params import Sampling
from vltrain.engine.frontend.tool_call_parser import CallReader
from vltrain.engine.worker.runner import Adapter
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.tokenizer import Vocabulary
from vltrain.models.batch import Media

Listener = Callable[[Answer | BaseException], None]


@dataclass(eq=False)
class Request:
    prompt: Encoded
    media: Sequence[Media]
    adapter: Adapter
    sampling: Sampling
    config: GenerationConfig
    biases: TokenBiases
    max_tokens: int
    stop_ids: frozenset[int]
    vocabulary: Vocabulary
    text: TextStream
    stop_strings: StopStrings | None
    calls: CallReader | None
    constraint: Constraint | None
    generator: torch.Generator
    listener: Listener
    root_key: bytes | None  # stands for its weights, adapter and salt; without one it shares no blocks
    keys: list[bytes] = field(default_factory=list)
    output: list[int] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached: int = 0  # tokens whose keys and values are in the pool
    blocks: list[int] = field(default_factory=list)
    started: float | None = None  # when it first left the queue
    hit_tokens: int = 0
    is_over: bool = False
    awaited: torch.Tensor | None = None  # its newest token, while only the device knows it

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
        config = self.config
        if config.forced_eos_token_id and len(self.output) + 1 == self.max_tokens:
            return config.forced_eos_token_id
        return [config.forced_bos_token_id] if config.forced_bos_token_id is not None and self.known_length == 1 else ()

    def scored_in(self, start: int, stop: int) -> range:
        return range(max(start, self.unscored.start), min(stop, self.unscored.stop))

    def segment(self, start: int, stop: int) -> Segment:
        rows = np.array([*self.scored_in(start, stop), *[stop - 1] * (stop == self.length)], np.int64) - start
        if start >= self.prompt.media_end:
            return Segment(*self._tokens_and_positions(start, stop), rows, start)
        return Segment(*self._tokens_and_positions(start, stop), rows, start, self.prompt.spans, self.media)

    def guess(self) -> list[int]:
        """Tokens that may come next. The last one that an answer has room for needs no pass, and so no guess."""
        return self._lookup.guess(self.output)[: max(0, self.max_tokens - len(self.output) - 1)]

    def guessed_segments(self, guesses: Sequence[int]) -> list[Segment]:
        """One for each token, as if of so many sequences that share blocks, so that a recorded step can run them."""
        first, row = self._first_later_position + len(self.output), np.zeros(1, np.int64)
        return [
            Segment(np.array([token]), np.full((3, 1), first + index), row, self.length + index)
            for index, token in enumerate(guesses)
        ]

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.prompt.tokens.tolist())

    def block_keys(self, count: int) -> Sequence[bytes]:
        """Those of its first `count` known blocks or more, or none. Each covers tokens, positions and media so far."""
        first, spans, count = len(self.keys), self.prompt.spans, min(count, self.known_length // BLOCK_TOKENS)
        if self.root_key is None or count <= first:
            return self.keys
        by_token = np.vstack(self._tokens_and_positions(first * BLOCK_TOKENS, count * BLOCK_TOKENS)).T
        for index, block in enumerate(by_token.reshape(count - first, -1), first):
            key, start = hashlib.sha256((self.keys or [self.root_key])[-1] + block.tobytes()), index * BLOCK_TOKENS
            begun = (
                bisect_right(spans, edge - 1, key=lambda span: span.start) for edge in (start, start + BLOCK_TOKENS)
            )
            for span in spans[slice(*begun)]:
                key.update(f"{self.media[span.media].key}:{span.offset}:{span.start}:{span.length}".encode())
            self.keys.append(key.digest())
        return self.keys

    def _tokens_and_positions(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """After a preemption they may run from the prompt into the answer."""
        prompt = self.prompt
        generated = np.arange(max(start, len(prompt)), stop) - len(prompt)
        answer = [self.output[i] if i < len(self.output) else 0 for i in generated]  # 0 stands in for the awaited one
        tokens = np.concatenate([prompt.tokens[start:stop], np.array(answer, np.int64)])
        later = np.broadcast_to(self._first_later_position + generated, (3, len(generated)))
        return tokens, np.concatenate([prompt.positions[:, start:stop], later], axis=1)

    @cached_property
    def _first_later_position(self) -> int:
        return int(self.prompt.positions.max()) + 1
