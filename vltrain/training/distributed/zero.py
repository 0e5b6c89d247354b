"""All contact with DeepSpeed. The private attributes used here are why its version is pinned."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from vltrain.platform.device import device_type

# Left to itself DeepSpeed warns on every CPU start, and takes a host with a driver but no usable GPU for CUDA.
os.environ.setdefault("DS_ACCELERATOR", device_type())

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import groups as deepspeed_groups

from vltrain.checkpoint.runs.state import Fragment
from vltrain.models.model import Model
from vltrain.ops.kernels import kernels_for
from vltrain.ops.linear import Weight
from vltrain.parallel.collective_log import LOG
from vltrain.parallel.collectives import all_gather
from vltrain.parallel.mesh import Mesh
from vltrain.training.distributed.buckets import Buckets, norm_piece
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tuning.parameters import ParameterGroup, adds_gradients_in_place, under_zero

_EXPERTS = "experts"  # DeepSpeed finds the process groups of expert parameters by a name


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


class _ExpertMarker(MoE):
    """Stages 1 and 2 reduce experts over their own group only if the model holds a module of DeepSpeed's class."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.num_experts = 1

    def set_deepspeed_parallelism(self, *settings: Any) -> None:
        pass


class _LoggedBackend:
    """DeepSpeed's back end, with the collectives that its hooks issue in a pass entered in our log."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def all_reduce(self, tensor: Tensor, op: Any, group: Any, async_op: bool) -> Any:
        with LOG.issuing("all_reduce", group, tensor):
            return self.backend.all_reduce(tensor, op, group, async_op)

    def broadcast(self, **call: Any) -> Any:
        with LOG.issuing("broadcast", call["group"], call["tensor"]):
            return self.backend.broadcast(**call)

    def all_gather_into_tensor(self, **call: Any) -> Any:
        with LOG.issuing("all_gather_into_tensor", call["group"], call["output_tensor"]):
            return self.backend.all_gather_into_tensor(**call)

    def reduce_scatter_tensor(self, **call: Any) -> Any:
        with LOG.issuing("reduce_scatter_tensor", call["group"], call["input_tensor"]):
            return self.backend.reduce_scatter_tensor(**call)


def engine_config(recipe: Recipe, dtype: torch.dtype, buckets: Buckets) -> dict[str, Any]:
    stage = recipe.parallel.zero
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": buckets.gradients,
        "memory_efficient_linear": False,  # it would replace torch's linear in the caller's process, for good
    }
    if stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": buckets.prefetch,
            "stage3_max_live_parameters": buckets.prefetch,
            "stage3_max_reuse_distance": 2 * buckets.prefetch,  # a recomputed layer stays for its backward pass
            "stage3_param_persistence_threshold": buckets.kept_whole,
            "stage3_model_persistence_threshold": buckets.prefetch,  # of those, a layer's worth in all
            "sub_group_size": buckets.update,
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
        # We move the scale ourselves: DeepSpeed raises it between a step's backward pass and its unscaling.
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own Adam needs a compiler
        "timers": {"throughput": {"enabled": False}},  # it waits for the device before each micro-batch
    }
    if stage > 1:  # in stage 1 this setting selects another optimizer altogether, so `Zero.start` makes it later
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def _settle_deepspeed(mesh: Mesh) -> None:
    # Its shared-memory collectives would be compiled at start-up.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # It calls collectives by their older names, which a user can do nothing about.
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)
    if device_type() == "cpu":  # torch has float16 on every CPU, if slowly
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(verbose=False)
    if not isinstance(deepspeed.comm.comm.cdb, _LoggedBackend):
        deepspeed.comm.comm.cdb = _LoggedBackend(deepspeed.comm.comm.cdb)
    deepspeed_groups._EXPERT_PARALLEL_GROUP[_EXPERTS] = mesh.expert.handle
    deepspeed_groups._EXPERT_DATA_PARALLEL_GROUP[_EXPERTS] = mesh.expert_data.handle


def _with_equal_norm(gradient: Tensor) -> Tensor:
    """A small stand-in for a large gradient, which DeepSpeed would copy to float64 whole."""
    if gradient.numel() <= (piece := norm_piece(gradient.device)) or hasattr(gradient, "_zero_padding"):
        return gradient
    return torch.stack([torch.linalg.vector_norm(part.double()) for part in gradient.flatten().split(piece)])


class Zero:
    """A model under DeepSpeed's engine, with AdamW. Every rank must make the same calls."""

    def __init__(self, skeleton: Model, recipe: Recipe, dtype: torch.dtype, read: Callable[[str], Weight]) -> None:
        """Fill a copy of the skeleton. Stage 3 divides each parameter as it is read, so no rank holds them all."""
        model = skeleton.copy()
        self.model, self.recipe, self.partitions_weights = model, recipe, recipe.parallel.zero == 3
        self._config = engine_config(recipe, dtype, Buckets.of(skeleton))
        self._group_norms: list[Tensor] = []
        mesh = model.mesh
        _settle_deepspeed(mesh)
        partitioner = deepspeed.zero.Init(
            data_parallel_group=mesh.data.handle, config_dict_or_path=self._config, mpu=_MeshView(mesh), dtype=dtype
        )
        ours = {parameter for module in under_zero(model, recipe) for parameter in module.parameters()}
        for name, blank in list(model.named_parameters()):
            shard = model.shard_of(name)
            parameter: Any = model.set_parameter(name, read(name), blank.requires_grad)
            if parameter is None:  # quantised
                continue
            # Unmarked, a parameter counts towards the gradient norm only on the first tensor-parallel rank.
            parameter.tensor_model_parallel = shard.is_first_copy(mesh.tensor)
            if shard.is_spread:
                parameter.allreduce, parameter.group_name = False, _EXPERTS
                parameter.ds_zero_placement_family, parameter.ds_zero_partition_group_name = "autoep_expert", _EXPERTS
                parameter.ds_zero_partition_process_group = mesh.expert_data.handle
            if self.partitions_weights and blank in ours:
                partitioner._convert_to_deepspeed_param(parameter)
                parameter.partition()

    def start(self, module: nn.Module, groups: Sequence[ParameterGroup]) -> None:
        """`module` computes the loss, and holds the components that `under_zero` names."""
        settings, self._components = self.recipe.train, [group.component for group in groups]
        self._adam = torch.optim.AdamW(
            [
                {
                    "params": [self.model.get_parameter(name) for name in group.names],
                    "weight_decay": group.weight_decay,
                    **({"moe": True, "name": _EXPERTS} if group.is_spread else {}),
                }
                for group in groups
            ],
            betas=settings.adam_betas,
            eps=settings.adam_eps,
            fused=True,
        )
        if not self.partitions_weights and any(group.is_spread for group in groups):
            module.add_module("expert_marker", _ExpertMarker())
        view = _MeshView(self.model.mesh)
        self._engine = deepspeed.initialize(model=module, optimizer=self._adam, mpu=view, config=self._config)[0]
        self._optimizer = self._engine.optimizer
        # Stage 3 takes experts to be whole within a tensor-parallel group, and would leave out the other slices.
        self._optimizer._grad_norm_counts_every_rank = lambda *parameters_and_group: False
        self._watch_norms()
        optimizer, layout = self._optimizer, self.recipe.parallel
        if layout.zero == 1 and optimizer.dtype != torch.float32:
            optimizer.gradient_accumulation_dtype = torch.float32
            optimizer.use_separate_grad_accum = optimizer.use_grad_accum_attribute = True
        if layout.zero == 3 and not layout.offload and (stream := optimizer.reduce_and_partition_stream):
            # After each backward pass the host would wait for the reductions. Only the device needs to.
            stream.synchronize = lambda: deepspeed.get_accelerator().current_stream().wait_stream(stream)
        self._modules_entered = len(parameter_offload.FWD_MODULE_STACK)
        if adds_gradients_in_place(self.recipe, self.model.mesh):
            self._add_gradients_in_place()
        # Made now rather than in the first step, so that a checkpoint can fill it and free memory is known.
        for master in self._masters():
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}

    def _add_gradients_in_place(self) -> None:
        """Straight into stage 2's float32 sums. Its reduction copies each gradient four times, even on one rank."""
        optimizer, kernels = self._optimizer, kernels_for(self.model.decoder.norm.weight)

        def add(parameter: Tensor, group: int) -> None:
            if (gradient := parameter.grad) is not None:
                total = optimizer._get_compact_grad_partition_slice(
                    group, 0, optimizer.get_param_id(parameter), gradient.numel()
                )
                rows = torch.atleast_2d(gradient).flatten(0, -2)
                kernels.accumulate(total.view(rows.shape), rows)
                parameter.grad = None

        def emptied(group: int) -> Any:
            sums = build_once(group)
            sums.flat_partition.zero_()
            return sums

        optimizer._use_compact_grad_partition_buffer = lambda group: True
        optimizer.reduce_ready_partitions_and_remove_grads = add
        if device_type() == "cpu":  # where fresh memory for each step's sums would cost page faults
            build_once = cache(optimizer._build_compact_grad_partition_buffer)
            optimizer._build_compact_grad_partition_buffer = emptied

    def _watch_norms(self) -> None:
        """DeepSpeed takes one norm per group, in order, on its way to the global one, and keeps none of them."""

        def watched(measure: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def measure_and_keep(*args: Any, **kwargs: Any) -> Tensor:
                norm = measure(*args, **kwargs)
                self._group_norms.append(norm / self._optimizer.loss_scale)
                return norm

            return measure_and_keep

        for name in ("get_grad_norm_direct", "complete_grad_norm_calculation_for_cpu_offload"):
            setattr(self._optimizer, name, watched(getattr(self._optimizer, name)))
        of_whole = self._optimizer.get_grad_norm_direct
        self._optimizer.get_grad_norm_direct = lambda gradients, *args, **kwargs: of_whole(
            list(map(_with_equal_norm, gradients)), *args, **kwargs
        )

    def __call__(self, *inputs: Any) -> Any:
        return self._engine(*inputs)

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        """Gradients add up over calls, and are averaged over the data-parallel ranks."""
        self._optimizer.loss_scaler.cur_scale = loss_scale
        self._engine.backward(loss, scale_wrt_gas=False)

    def discard_gradients(self) -> None:
        """Back to the start of the step, from wherever a pass was left. It issues no collective."""
        optimizer = self._optimizer
        self.model.forget_gains()  # ranks may have stopped apart, and summed them with blanks
        self._engine.module.zero_grad()  # stage 3's own way needs a device with streams
        optimizer.zero_grad()
        optimizer._backward_hook_state.backward_active_depth = 0
        optimizer._backward_hook_state.reset_for_new_step()
        if self.partitions_weights:
            optimizer.params_already_reduced = dict.fromkeys(optimizer.params_already_reduced, False)
            for bucket in optimizer.ipg_buckets.values():
                bucket.clear_params()
            self._release_gathered_weights()
            return
        optimizer.params_already_reduced = [False] * len(optimizer.params_already_reduced)
        for bucket in optimizer.ipg_buckets.values():
            bucket.clear()
        optimizer._release_ipg_buffers()
        for sums in (optimizer.extra_large_param_to_reduce, optimizer.averaged_gradients, optimizer.all_grad_tensors):
            sums.clear()
        if self.recipe.parallel.offload:
            optimizer.reset_cpu_buffers()
            for kind in ("accumulated", "partition_only", "unpublished"):
                getattr(optimizer, f"_offload_{kind}_param_ids").clear()

    def _release_gathered_weights(self) -> None:
        """DeepSpeed's own way expects every gather to have been completed, and with the right values."""
        root, coordinator = self._engine.module, self._optimizer._get_param_coordinator()
        root.ds_inflight_param_registry.clear()
        for parameter in root.parameters():
            parameter.ds_active_sub_modules.clear()
            parameter.data, parameter.ds_status = parameter.new_empty(0), ZeroParamStatus.NOT_AVAILABLE
        coordinator.release_backward_leftovers()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        del parameter_offload.FWD_MODULE_STACK[self._modules_entered :]

    def step(self, learning_rates: dict[str, float]) -> StepResult:
        for group, component in zip(self._adam.param_groups, self._components, strict=True):
            group["lr"] = learning_rates[component]
        self._group_norms.clear()
        self._engine.step()
        self.model.forget_gains()
        if self._optimizer.overflow:
            return StepResult(float("inf"), {})
        squares = dict.fromkeys(self._components, 0.0)
        for index, norm in enumerate(self._group_norms):
            owner = self._optimizer.sub_group_to_group_id[index] if self.partitions_weights else index
            # A negative norm is DeepSpeed's mark for one that isn't finite.
            squares[self._components[owner]] += float(norm) ** 2 if norm >= 0 else float("inf")
        return StepResult(sum(squares.values()) ** 0.5, {name: square**0.5 for name, square in squares.items()})

    def read(self, name: str) -> Tensor:
        """A parameter's value on this tensor- and expert-parallel rank."""
        parameter: Any = self.model.get_parameter(name)
        if not hasattr(parameter, "ds_id"):
            return parameter.detach()
        mesh = self.model.mesh
        group = mesh.expert_data if hasattr(parameter, "group_name") else mesh.data
        return all_gather(parameter.ds_tensor.detach(), group)[: parameter.ds_numel].view(parameter.ds_shape)

    def _masters(self) -> list[Tensor]:
        """This rank's flat partitions of the float32 weights, which are what Adam updates."""
        if self.partitions_weights:
            return self._optimizer.fp32_partitioned_groups_flat
        return self._optimizer.single_partition_of_fp32_groups

    def fragments(self) -> Iterator[Fragment]:
        """Views of all the optimizer's state on this rank."""
        masters = self._masters()
        parameter: Any
        for name, parameter in self.model.named_parameters():
            if not parameter.requires_grad:
                continue
            if self.partitions_weights:
                index, offset, length = self._optimizer.grad_position[self._optimizer.get_param_id(parameter)]
                start = min(length * parameter.ds_zero_partition_rank, parameter.ds_numel)
                length = min(length, parameter.ds_numel - start)
            elif mapping := parameter._hp_mapping:
                index, offset = mapping.param_group_index, mapping.hp_fragment_address.start
                start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            else:
                continue
            state = self._adam.state[masters[index]]
            flats = (masters[index].detach(), state["exp_avg"], state["exp_avg_sq"])
            yield Fragment(name, start, tuple(flat.narrow(0, offset, length) for flat in flats))

    @torch.no_grad()
    def resume(self, updates: int) -> None:
        """Once the fragments have been filled: bring Adam's count and the model's own weights into line."""
        self.model.forget_gains()
        for master in self._masters():
            self._adam.state[master]["step"].fill_(updates)
        if not self.partitions_weights:
            self._optimizer.update_lp_params()
            return
        self._optimizer._partition_all_parameters()
        for index in range(len(self._masters())):
            self._optimizer._reassign_or_swap_out_partitioned_parameters(index)

    def close(self) -> None:
        self._engine.destroy()
        for table in (deepspeed_groups._EXPERT_PARALLEL_GROUP, deepspeed_groups._EXPERT_DATA_PARALLEL_GROUP):
            table.pop(_EXPERTS, None)
