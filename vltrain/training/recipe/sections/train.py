"""The optimizer, its schedule, and the ranks that run it."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_serializer, field_validator

from vltrain.ops.backends import KernelOverrides
from vltrain.platform.device import Collectives
from vltrain.training.recipe.values import (
    NUMBER,
    Amount,
    Beta,
    Component,
    Count,
    Dtype,
    Place,
    PositiveAmount,
    PositiveCount,
    Section,
    as_list,
)


class Train(Section):
    epochs: Annotated[int | float, NUMBER, Field(gt=0, le=10**6)] = 1
    """The number of passes over the training data. It may be a fraction, such as 0.5."""
    steps: PositiveCount | None = None
    """The number of optimizer steps. It overrides `epochs`, and may span several of them."""
    batch_size: PositiveCount = 8
    """The global batch size: the number of records in one optimizer step, over all ranks. [Gradient
    accumulation](#batch-size-and-gradient-accumulation) is automatic. An epoch's last batch may be smaller."""
    micro_batch_tokens: PositiveCount | Literal["auto"] = "auto"
    """The maximum number of tokens packed into one forward pass. It changes memory and speed, but not the result.
    `auto` fills a GPU. On a CPU, `auto` is 4,096 tokens or about 1 GB of activations, whichever is less."""
    lr: Amount | dict[Component, Amount] | None = None
    """The peak learning rate: one number, or `{vision: ..., connector: ..., language: ..., head: ...}`. The default is
    2e-4 for LoRA and 2e-5 for full fine-tuning. `reward` uses half of those, and `dpo` uses 2e-5 and 1e-6."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """The learning rate schedule after the warmup: `linear`, `cosine` or `constant`."""
    warmup_ratio: Annotated[Amount, Field(le=1)] | None = None
    """The length of the warmup as a share of all steps, rounded up. Give it in place of `warmup_steps`."""
    warmup_steps: Count = 3
    """The length of the warmup. Step n uses n / `warmup_steps` of the learning rate, so the first step already
    learns."""
    max_grad_norm: Amount = 1.0
    """The threshold for gradient clipping. 0 turns clipping off."""
    weight_decay: Amount = 0.0
    """AdamW's weight decay. It applies to matrices, and not to biases or norms."""
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's two betas."""
    adam_eps: PositiveAmount = 1e-8
    """AdamW's epsilon."""
    router_aux_loss: Amount | Literal["auto"] = "auto"
    """The coefficient of an MoE model's [load-balancing loss](families.md#mixtures-of-experts). `auto` takes it from
    the model's config."""
    activation_checkpointing: bool | Count | Literal["auto"] = "auto"
    """Gradient checkpointing: `true`, `false`, or the number of layers to recompute in the backward pass. `auto`
    recomputes as few as memory allows."""
    dtype: Dtype = "auto"
    """The precision: `float32`, `bfloat16`, or `float16` with loss scaling. `auto` is `bfloat16` where the device
    supports it, and otherwise `float32`."""
    kernels: KernelOverrides = "auto"
    """Overrides the automatic choice of [kernels](kernels.md)."""
    seed: Annotated[Count, Field(lt=2**63)] = 0
    """The random seed, which fixes the order of the records and LoRA's initial values."""
    save_every: PositiveCount = 100
    """The number of steps between [checkpoints](checkpoints.md). The last step is always saved."""
    keep_last: PositiveCount | None = None
    """How many of the newest checkpoints to keep. The default is to keep all of them."""
    max_hours: PositiveAmount | None = None
    """[Saves and stops](continuing.md#stopping-early) after this many hours. The same command then resumes the run."""
    resume_from: Place | None = None
    """Another run's checkpoint or folder, to [branch from](continuing.md#from-a-checkpoint) with its optimizer's state.
    The learning rate, schedule, batch size and data may differ."""
    profile: Annotated[list[PositiveCount], BeforeValidator(as_list)] = []
    """The steps to [profile](#profiling), such as `[5, 6]`."""

    @field_validator("warmup_steps")
    @classmethod
    def _one_warmup(cls, steps: int, info: ValidationInfo) -> int:
        if steps and info.data.get("warmup_ratio") is not None:
            raise ValueError("train.warmup_ratio is set too. Keep one of them")
        return steps

    @field_serializer("warmup_steps")
    def _warmup_in_use(self, steps: int) -> int:
        """So that a recipe with its defaults filled in can be read again."""
        return steps if self.warmup_ratio is None else 0


class Parallel(Section):
    tensor: PositiveCount = 1
    """The [tensor-parallel](scaling.md) size: the number of ranks that share one copy of the model."""
    expert: PositiveCount = 1
    """The expert-parallel size: the number of data-parallel ranks that share one copy of the experts."""
    zero: Annotated[Literal[1, 2, 3], NUMBER] = 2
    """The DeepSpeed ZeRO stage: `1`, `2` or `3`."""
    offload: bool = False
    """Offloads the optimizer's state to host memory."""
    collectives: Collectives = "auto"
    """The communication back end: `auto`, `nccl` or `gloo`."""
    timeout: Annotated[float, NUMBER, Field(ge=5)] = 120
    """The job ends when a rank has shown no sign of life for this many seconds. The minimum is 5."""
