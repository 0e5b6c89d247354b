"""One model that callers can name, with or without an adapter: how their input becomes requests."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from vltrain.engine.core.block_pool import BLOCK_TOKENS
from vltrain.engine.core.grammar import Constraint, Grammars
from vltrain.engine.core.request import Listener, Request
from vltrain.engine.core.token_biases import TokenBiases
from vltrain.engine.frontend.detokenizer import StopStrings, TextStream
from vltrain.engine.frontend.generation_config import GenerationConfig
from vltrain.engine.frontend.sampling_params import Sampling
from vltrain.engine.frontend.tool_call_parser import CallReader
from vltrain.engine.worker.runner import NO_ADAPTER, Adapter
from vltrain.errors import TooLong, UserError
from vltrain.inputs.conversation import Conversation
from vltrain.inputs.encoded import Encoded
from vltrain.inputs.pipeline import Pipeline
from vltrain.inputs.tools import CALL_END, CALL_START
from vltrain.models.batch import Media
from vltrain.models.heads import ScoreConfig


@dataclass(frozen=True)
class ServedModel:
    """Any thread may use it."""

    pipeline: Pipeline
    grammars: Grammars
    device: torch.device
    max_input: int  # tokens, for a score or an embedding
    max_length: int  # tokens of prompt and answer, which the pool may limit further
    shares_prefixes: bool = True
    adapter: Adapter = NO_ADAPTER
    weights_version: int = 0
    default_max_tokens: int | None = None  # for a request that sets none, in place of the generation config's

    @staticmethod
    def alone(pipeline: Pipeline, device: torch.device, max_input: int, pool_tokens: int = 0) -> "ServedModel":
        return ServedModel(pipeline, Grammars(pipeline), device, max_input, min(max_input, pool_tokens or max_input))

    def score_head(self) -> ScoreConfig:
        folder = self.pipeline.folder
        if not folder.config.decoder.score:
            raise UserError(f"{folder.name} has no score head. Train one with task: reward or task: classify.")
        return folder.config.decoder.score

    @cached_property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig.read(self.pipeline.folder)

    @cached_property
    def _biases(self) -> TokenBiases:
        size = self.pipeline.folder.config.decoder.vocabulary
        return TokenBiases(self.generation_config, size, self.pipeline.format.stop_ids, self.device)

    def sampling(self, options: Mapping[str, Any], choices: int = 1) -> Sampling:
        folder = self.pipeline.folder
        if folder.config.decoder.score:
            raise UserError(
                f"{self.adapter.path or folder.name} has a score head, and so writes no text. Use /classify, vltrain "
                "score or Engine.score."
            )
        sampling, size = self.generation_config.sampling(options, choices), folder.config.decoder.vocabulary
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(sampling, name):
                if not 0 <= token < size:
                    raise UserError(f"{name} names token {token}. This model's ids run from 0 to {size - 1}.", name)
        return sampling

    def prompt(self, conversation: Conversation, sampling: Sampling) -> Encoded:
        """Refuses a conversation that can't fit."""
        if sampling.max_tokens == 0:
            raise UserError("max_tokens must be at least 1 for a chat.", "max_tokens")
        prompt = self.pipeline.encode_prompt(conversation, sampling.framing, self.max_length)
        self._answer_limit(prompt, sampling)
        return prompt

    def _answer_limit(self, prompt: Encoded, sampling: Sampling) -> int:
        room = self.max_length - len(prompt)
        wanted = max(1, sampling.min_tokens) if sampling.max_tokens is None else sampling.max_tokens
        if wanted > room:
            raise TooLong(
                f"the prompt's {len(prompt)} tokens and {wanted} for the answer exceed the limit of {self.max_length}. "
                "Shorten the prompt or lower max_tokens; the limit is the smaller of max_model_len and kv_cache_tokens."
            )
        if sampling.min_tokens > wanted:
            raise UserError(
                f"min_tokens ({sampling.min_tokens}) exceeds max_tokens ({wanted}). Lower it.", "min_tokens"
            )
        if sampling.max_tokens is not None:
            return wanted
        stated = self.default_max_tokens or self.generation_config.longest_answer(len(prompt))
        return min(room, max(stated, wanted)) if stated else room

    def media(self, encoded: Encoded, scope: str = "") -> list[Media]:
        """Their keys also cover the weights that will encode them, and whose they are."""
        weights = f"{self.weights_version}:{self.adapter.number if self.adapter.changes_vision else NO_ADAPTER.number}"
        is_plain = not (
            self.weights_version or self.adapter.changes_vision or scope
        )  # as the trainer's cache knows them
        return [
            item if is_plain else replace(item, key=f"{item.key}:{weights}:{scope}")
            for item in self.pipeline.media(encoded)
        ]

    def compile(self, sampling: Sampling, is_chat: bool = True) -> Constraint | None:
        """The result is cached, so a caller may choose the thread that does the slow part."""
        return self.grammars.constraint(sampling, self._gap(sampling, is_chat))

    def _gap(self, sampling: Sampling, is_chat: bool) -> str:
        return self.pipeline.format.answer_gap if is_chat and sampling.framing.generation_prompt else ""

    def requests(
        self, prompt: Encoded, sampling: Sampling, listeners: Sequence[Listener], is_chat: bool = True
    ) -> list[Request]:
        """An answer for each listener. They share the prompt's blocks, even where other requests may not."""
        chat, vocabulary, limit = self.pipeline.format, self.pipeline.vocabulary, self._answer_limit(prompt, sampling)
        opens = is_chat and sampling.framing.generation_prompt
        gap, names = self._gap(sampling, is_chat), {function["name"] for function in sampling.callable}
        tags = {vocabulary.id_of(tag) for tag in (CALL_START, CALL_END) if names and tag in vocabulary.added}
        hidden = vocabulary.special_ids - tags if sampling.skip_special_tokens else frozenset()
        stop_ids = frozenset([*sampling.stop_token_ids, *([] if sampling.ignore_eos else chat.stop_ids)])
        root: bytes | None = ascii((self.weights_version, self.adapter.number, sampling.cache_scope)).encode()
        if not self.shares_prefixes:
            root = secrets.token_bytes() if len(listeners) > 1 else None
        constraint, media = self.compile(sampling, is_chat), self.media(prompt, sampling.cache_scope)
        config = self.generation_config.under(sampling)
        stops = (*sampling.stop, *config.stop_strings)
        requests: list[Request] = []
        for index, listener in enumerate(listeners):
            generator = torch.Generator(self.device)
            generator.seed() if sampling.seed is None else generator.manual_seed((sampling.seed + index) % 2**64)
            before = None if opens else int(prompt.tokens[-1])
            text = TextStream(vocabulary, stops, hidden, gap, sampling.include_stop_str_in_output, before)
            stop_strings = StopStrings(vocabulary, config.stop_strings, prompt.tokens) if config.stop_strings else None
            calls = CallReader(names, sampling.may_call_several) if names else None
            own = constraint.copy() if constraint and index else constraint
            keys = list(requests[0].block_keys(len(prompt) // BLOCK_TOKENS)) if index else []
            requests.append(
                Request(
                    *(prompt, media, self.adapter, sampling, config, self._biases, limit, stop_ids, vocabulary),
                    *(text, stop_strings, calls, own, generator, listener, root, keys),
                )
            )
        requests[0].block_keys(len(prompt) // BLOCK_TOKENS)  # here, rather than on the engine's thread
        return requests
