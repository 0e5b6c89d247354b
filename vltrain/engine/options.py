"""What a caller may set for the engine as a whole."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.quantisation import choose_scheme
from vltrain.errors import UserError, suggestion
from vltrain.inputs.response_format import REASONING_PARSERS, TOOL_CALL_PARSERS
from vltrain.models.media_encoder import DEFAULT_CACHE_MB
from vltrain.models.model import ModelConfig
from vltrain.ops.backends import KernelOverrides
from vltrain.platform.device import Collectives, check_quantisation


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """Later layers win, and None leaves a setting as it was."""
        try:
            return cls.model_validate({k: value for layer in layers for k, value in layer.items() if value is not None})
        except ValidationError as invalid:
            error = max(invalid.errors(), key=lambda each: len(each["loc"]))  # of a union, the nearest reading
            path = [str(step)[:80] for step in error["loc"]]
            name = ".".join(step for step in path if not ("[" in step or step[:1].isupper())) or ".".join(path)
            if error["type"] == "extra_forbidden":
                cure = suggestion(name, cls.model_fields) if len(path) == 1 else "Leave it out."
                raise UserError(f"the option '{name}' is not supported. {cure}", name) from None
            if error["type"] == "value_error":
                raise UserError(str(error["ctx"]["error"]), name or None) from None
            if error["type"] == "missing":
                raise UserError(f"{name} is missing. Give it.", name) from None
            raise UserError(f"{name}: {error['msg']}, but is {reprlib.repr(error['input'])}.", name or None) from None


class EngineOptions(Options):
    revision: str | None = None
    base_model: str | Path | None = None
    dtype: str = "auto"
    quantization: str | None = None
    speculative: Literal["ngram"] | None = None
    kernels: KernelOverrides = "auto"
    collectives: Collectives = "auto"
    max_model_len: PositiveInt | None = None
    max_num_seqs: PositiveInt = 64
    max_num_batched_tokens: PositiveInt = 2048
    kv_cache_tokens: PositiveInt | None = None
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    tensor_parallel_size: PositiveInt = 1
    pipeline_parallel_size: PositiveInt = 1
    enable_expert_parallel: bool = False
    max_image_tokens: PositiveInt | None = None
    chat_template: Path | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    enforce_eager: bool = False
    async_scheduling: bool | None = None
    enable_prefix_caching: bool = True
    encoder_cache_mb: NonNegativeInt = DEFAULT_CACHE_MB
    lora_modules: dict[str, str | Path] = Field(default_factory=dict)
    allow_other_base: bool = False

    @field_validator("reasoning_parser", "tool_call_parser")
    @classmethod
    def _is_known(cls, name: str | None, field: ValidationInfo) -> str | None:
        known = REASONING_PARSERS if field.field_name == "reasoning_parser" else TOOL_CALL_PARSERS
        if name is not None and name not in known:
            raise ValueError(
                f"the {field.field_name} '{name}' is not supported. Choose from {', '.join(known)}, or leave it out to "
                "go by the chat template."
            )
        return name

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def max_length(self, config: ModelConfig) -> int:
        positions = config.decoder.max_length
        if (self.max_model_len or 0) > positions:
            raise UserError(
                f"max_model_len is {self.max_model_len}, but the model has {positions} positions. Lower it."
            )
        return self.max_model_len or positions

    def overlaps(self, device: torch.device) -> bool:
        """Whether a step is scheduled while the last one runs. A CPU does both with the same cores."""
        if self.async_scheduling is None:
            return device.type != "cpu" and self.pipeline_parallel_size == 1 and not self.speculative
        return self.async_scheduling

    def check_quantisation(self, folder: ModelFolder, device: torch.device) -> None:
        choose_scheme(self.quantization, folder.quantisation)
        check_quantisation(folder.quantisation.scheme if folder.quantisation else self.quantization, device)

    def check_layout(self, config: ModelConfig) -> None:
        if self.async_scheduling and self.pipeline_parallel_size > 1:
            raise UserError("pipeline stages already overlap their steps. Leave out --async-scheduling.")
        if self.speculative and self.async_scheduling:
            raise UserError("--speculative needs a step's tokens to plan the next. Leave out --async-scheduling.")
        if self.speculative and config.decoder.score:
            raise UserError("the model has a score head, and so writes no text. Leave out --speculative.")
        config.check_tensor_parallel(self.tensor_parallel_size)
        config.check_pipeline_parallel(self.pipeline_parallel_size)
        if self.enable_expert_parallel:
            if not config.experts:
                raise UserError("the model has no experts to spread. Leave out --enable-expert-parallel.")
            config.check_expert_parallel(self.tensor_parallel_size)
