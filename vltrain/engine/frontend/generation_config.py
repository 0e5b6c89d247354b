"""What a model's `generation_config.json` asks of every answer, with the meanings that transformers gives it."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from vltrain.checkpoint.folder import ModelFolder
from vltrain.engine.core.messages import BiasRules, Cutoffs, SamplingParams
from vltrain.engine.frontend.sampling_params import Sampling
from vltrain.engine.options import Options
from vltrain.errors import UserError, located

_REQUEST_DEFAULTS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
# Each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "guidance_scale": (1,),
    "token_healing": (False,),
    "force_words_ids": ([],),
    "constraints": ([],),
    "watermarking_config": (),
    "max_time": (),
}
_UNSET_MAX_LENGTH = 20  # transformers' default, which its older versions wrote into every config

Tokens = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class GenerationConfig(Options):
    model_config = ConfigDict(extra="ignore")  # the rest are about speed, the shape of the output, or beams

    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    top_h: float | None = Field(default=None, gt=0, le=1)
    typical_p: PositiveFloat = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0

    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[Tokens, ...] = ()
    sequence_bias: tuple[tuple[Tokens, Annotated[float, Field(allow_inf_nan=True, lt=math.inf)]], ...] = ()
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    encoder_repetition_penalty: PositiveFloat = 1.0
    forced_bos_token_id: NonNegativeInt | None = None

    max_new_tokens: PositiveInt | None = None
    max_length: int | None = None
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    forced_eos_token_id: tuple[NonNegativeInt, ...] = ()
    exponential_decay_length_penalty: tuple[int, PositiveFloat] | None = None

    num_beams: int = 1
    penalty_alpha: float = 0.0
    dola_layers: Any = None

    @field_validator("stop_strings", "forced_eos_token_id", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | int) else given

    @classmethod
    def read(cls, folder: ModelFolder) -> Self:
        """Refuses what no request could be answered under."""
        stated, size = folder.generation_config, folder.config.decoder.vocabulary
        with located(f"the generation config of {folder.name}"):
            for name, neutral in _UNSUPPORTED.items():
                if stated.get(name) not in (None, *neutral):
                    raise UserError(f"{name} is not supported. Remove it, in a copy of the model's folder if need be.")
            config = cls.of(stated)
            named = {
                "bad_words_ids": [token for tokens in config.bad_words_ids for token in tokens],
                "sequence_bias": [token for tokens, _ in config.sequence_bias for token in tokens],
                "forced_bos_token_id": [config.forced_bos_token_id or 0],
                "forced_eos_token_id": config.forced_eos_token_id,
            }
            for name, tokens in named.items():
                if (largest := max(tokens, default=0)) >= size:
                    raise UserError(f"{name} names token {largest}, but the model's ids end at {size - 1}. Correct it.")
        return config

    def sampling(self, options: Mapping[str, Any], choices: int = 1) -> Sampling:
        """A request's settings, with the model's where it gives none."""
        sampling = Sampling.of(self.model_dump(include=_REQUEST_DEFAULTS), options)
        given = {name for name, value in options.items() if value is not None}
        if "temperature" in given:
            return sampling
        if search := self._search:
            raise UserError(
                f"the model's generation config sets {search}, which is not supported. Set temperature, to 0 for "
                f"greedy answers, or remove {search} from that config.",
                "temperature",
            )
        # Many clients always send the values that filter nothing.
        asking = {"top_p": sampling.top_p < 1, "top_k": sampling.top_k > 0, "min_p": sampling.min_p > 0, "seed": True}
        is_asked_for = choices > 1 or any(asking.get(name) for name in given)
        samples = is_asked_for if self.do_sample is None else self.do_sample
        return sampling if samples else sampling.model_copy(update={"temperature": 0.0})

    @property
    def _search(self) -> str | None:
        """The key that asks for something else than greedy decoding or sampling."""
        is_contrastive = self.penalty_alpha > 0 and not self.do_sample and self.top_k not in (0, 1)
        asking = {"num_beams": self.num_beams > 1, "penalty_alpha": is_contrastive, "dola_layers": self.dola_layers}
        return next((name for name, asks in asking.items() if asks), None)

    def under(self, sampling: Sampling) -> Self:
        """Without the rules about where an answer ends that the request decides for itself."""
        unset: dict[str, Any] = {}
        if sampling.ignore_eos or sampling.has_form:
            unset |= {"stop_strings": (), "forced_eos_token_id": (), "exponential_decay_length_penalty": None}
        if sampling.has_form or "min_tokens" in sampling.model_fields_set:
            unset |= {"min_new_tokens": 0}
        return self.model_copy(update=unset)

    def core_params(self, sampling: Sampling, prompt_tokens: int) -> SamplingParams:
        return SamplingParams(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            logit_bias=sampling.logit_bias,
            min_tokens=sampling.min_tokens,
            logprobs=sampling.logprobs,
            top_logprobs=sampling.top_logprobs,
            prompt_logprobs=sampling.prompt_logprobs,
            cutoffs=Cutoffs(self.top_h, self.typical_p, self.epsilon_cutoff, self.eta_cutoff),
            min_new_tokens=self.min_length - prompt_tokens if self.min_new_tokens is None else self.min_new_tokens,
            encoder_repetition_penalty=self.encoder_repetition_penalty,
            exponential_decay_length_penalty=self.exponential_decay_length_penalty,
            forced_bos_token_id=self.forced_bos_token_id,
            forced_eos_token_ids=self.forced_eos_token_id,
        )

    def bias_rules(self, vocabulary_size: int, end_ids: Iterable[int]) -> BiasRules:
        return BiasRules(
            vocabulary_size,
            tuple(end_ids),
            self.suppress_tokens,
            self.begin_suppress_tokens,
            self.bad_words_ids,
            self.sequence_bias,
            self.no_repeat_ngram_size,
            self.encoder_no_repeat_ngram_size,
        )

    def longest_answer(self, prompt_tokens: int) -> int | None:
        if self.max_new_tokens or self.max_length in (None, _UNSET_MAX_LENGTH):
            return self.max_new_tokens
        return max(0, (self.max_length or 0) - prompt_tokens) or None
