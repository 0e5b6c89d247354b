"""All contact with DeepSpeed. The private attributes used here are why its version is pinned."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Left to itself DeepSpeed warns on every CPU start, and takes a host with a driver but no usable GPU for CUDA.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")

import deepspeed
from deepspeed.utils import safe_get_full_fp32_param

from vltrain.errors import UserError
from vltrain.parallel.mesh import Mesh
from vltrain.training.recipe import Recipe

_BUCKET_ELEMENTS = 50_000_000


@dataclass(frozen=True)
class ParameterGroup:
    component: str
    parameters: Sequence[nn.Parameter]
    weight_decay: float


@dataclass(frozen=True)
class StepResult:
    grad_norm: float  # global, before clipping; not finite when the update was skipped
    component_norms: dict[str, float]


class _MeshView:
    """Our mesh, under the names that DeepSpeed asks an `mpu` for."""

    def __init__(self, mesh: Mesh) -> None:
        for name, group in (("model", mesh.tensor), ("data", mesh.data)):
            for field, value in (("group", group.handle), ("rank", group.rank), ("world_size", group.size)):
                setattr(self, f"get_{name}_parallel_{field}", lambda value=value: value)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("this device can't train in float16. Use bfloat16 or float32.")


def mark_sharded(parameter: nn.Parameter, counted_here: bool) -> None:
    """Unmarked, a parameter counts towards the gradient norm only on the first tensor-parallel rank."""
    parameter.tensor_model_parallel = counted_here  # type: ignore[attr-defined]


def engine_config(recipe: Recipe, dtype: torch.dtype, trained_elements: int) -> dict[str, Any]:
    stage = recipe.parallel.zero
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": min(trained_elements, _BUCKET_ELEMENTS),
        "memory_efficient_linear": False,  # it would replace torch's linear in the caller's process, for good
    }
    if recipe.parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        # A step is then any number of backward calls, closed by step(). With a fixed count of one instead,
        # some versions keep only the last call's gradients.
        "managed_gradient_accumulation": False,
        "gradient_clipping": recipe.train.max_grad_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own Adam needs a compiler
    }
    if stage > 1:  # in stage 1 this setting selects another optimizer altogether
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


class Zero:
    """A module under DeepSpeed's engine, with AdamW."""

    def __init__(
        self, module: nn.Module, groups: Sequence[ParameterGroup], recipe: Recipe, mesh: Mesh, dtype: torch.dtype
    ) -> None:
        self.module, self.partitions_weights = module, recipe.parallel.zero == 3
        self._components = [group.component for group in groups]
        self._adam = torch.optim.AdamW(
            [{"params": list(group.parameters), "weight_decay": group.weight_decay} for group in groups],
            betas=recipe.train.adam_betas,
            eps=recipe.train.adam_eps,
            fused=True,
        )
        # Its shared-memory collectives would be compiled at start-up.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.utils.logger.setLevel(logging.ERROR)
        # It calls collectives by their older names, which a user can do nothing about.
        warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)
        elements = sum(parameter.numel() for group in groups for parameter in group.parameters)
        config = engine_config(recipe, dtype, elements)
        self._engine = deepspeed.initialize(model=module, optimizer=self._adam, mpu=_MeshView(mesh), config=config)[0]
        self._group_norms: list[Tensor] = []
        self._watch_norms()

    def _watch_norms(self) -> None:
        """DeepSpeed takes one norm per group, in order, on its way to the global one, and keeps none of them."""
        optimizer = self._engine.optimizer

        def watched(measure: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def measure_and_keep(*args: Any, **kwargs: Any) -> Tensor:
                norm = measure(*args, **kwargs)
                self._group_norms.append(norm / optimizer.loss_scale)
                return norm

            return measure_and_keep

        for name in ("get_grad_norm_direct", "complete_grad_norm_calculation_for_cpu_offload"):
            setattr(optimizer, name, watched(getattr(optimizer, name)))

    def __call__(self, *inputs: Any) -> Any:
        return self._engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        """Gradients add up over calls, and are averaged over the data-parallel ranks."""
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self, rates: dict[str, float]) -> StepResult:
        for group, component in zip(self._adam.param_groups, self._components, strict=True):
            group["lr"] = rates[component]
        self._group_norms.clear()
        self._engine.step()
        if self._engine.optimizer.overflow:
            return StepResult(float("inf"), {})
        squares = dict.fromkeys(self._components, 0.0)
        for index, norm in enumerate(self._group_norms):
            owner = self._engine.optimizer.sub_group_to_group_id[index] if self.partitions_weights else index
            # A negative norm is DeepSpeed's mark for one that isn't finite.
            squares[self._components[owner]] += float(norm) ** 2 if norm >= 0 else float("inf")
        return StepResult(sum(squares.values()) ** 0.5, {name: square**0.5 for name, square in squares.items()})

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, the module's parameters hold their values. Every rank must enter, and none may call the module."""
        with deepspeed.zero.GatheredParameters(list(self.module.parameters()), enabled=self.partitions_weights):
            yield

    def read(self, parameter: nn.Parameter) -> Tensor:
        """A parameter's value, from its float32 master copy if it has one. Every rank must call this."""
        if parameter.requires_grad:
            return safe_get_full_fp32_param(parameter).detach()
        if not hasattr(parameter, "ds_id"):
            return parameter.detach()
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    def close(self) -> None:
        self._engine.destroy()
