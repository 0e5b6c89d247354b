"""What a caller may set: for the engine as a whole, and for one answer."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from vltrain.errors import UserError, suggestion

_FROM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """Later layers win, and None leaves a setting as it was."""
        try:
            return cls(**{key: value for layer in layers for key, value in layer.items() if value is not None})
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = str(error["loc"][0])
            if error["type"] == "extra_forbidden":
                raise UserError(f"the option '{name}' is not supported. {suggestion(name, cls.model_fields)}") from None
            raise UserError(f"{name}: {error['msg']}, but is {str(error['input'])[:80]}.") from None


class EngineOptions(_Options):
    dtype: str = "auto"
    max_model_len: PositiveInt | None = None
    max_num_seqs: PositiveInt = 64
    max_num_batched_tokens: PositiveInt = 2048
    kv_cache_tokens: PositiveInt | None = None
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    tensor_parallel_size: PositiveInt = 1
    max_image_tokens: PositiveInt | None = None
    enforce_eager: bool = False  # it allows more than eager execution, and asks for nothing more
    enable_prefix_caching: Literal[False] = False


class Sampling(_Options):
    max_tokens: PositiveInt | None = None
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Annotated[tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...], Field(max_length=64)] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def for_model(cls, generation_config: Mapping[str, Any], options: Mapping[str, Any]) -> Self:
        defaults = {key: generation_config.get(key) for key in _FROM_GENERATION_CONFIG}
        return cls.of(defaults, {"temperature": 0} if generation_config.get("do_sample") is False else {}, options)
