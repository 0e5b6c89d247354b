"""One rank's memory at its peak."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD
from vltrain.models.model import Model
from vltrain.training.distributed.buckets import MICRO_BATCHES_AHEAD, norm_piece
from vltrain.training.preflight.sizing.activations import activation_bytes, pixel_bytes
from vltrain.training.preflight.sizing.parameters import Held, held_parameters
from vltrain.training.preflight.sizing.records import patches_per_token
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tuning.parameters import adds_gradients_in_place, frozen_stages

if TYPE_CHECKING:
    from vltrain.training.preflight.sizing.execution_plan import ExecutionPlan

# On a CPU the interpreter with its libraries loaded; on a GPU the CUDA context, and cuBLAS's and NCCL's buffers.
RUNTIME_BYTES = {"cpu": 1.1e9, "cuda": 1.5e9}
_CUDA_PROCESS_BYTES = 3e9  # of host memory, with CUDA's libraries
USABLE_SHARE = 0.9  # the rest is for the allocator's gaps and for uneven routing


class HostMemory(NamedTuple):
    """In bytes, for one rank."""

    pixels: float  # that the loader holds
    features: float  # in the cache
    judge: float  # its weights, between evaluations
    offloaded: float
    process: float  # beside a GPU


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float  # float32 weights and Adam's two moments
    activations: float
    buffers: float  # what is gathered or copied for a moment, beyond the room that the activations leave
    runtime: float
    host: HostMemory
    is_cpu: bool  # the host's memory is then the device's

    @property
    def tensors(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers

    @property
    def total(self) -> float:
        return self.tensors + self.runtime + sum(self.host) * self.is_cpu


def fits(execution: "ExecutionPlan") -> bool:
    return execution.capacity is None or plan_memory(execution).total <= USABLE_SHARE * execution.capacity


def plan_memory(execution: "ExecutionPlan") -> Memory:
    layout, size, buckets = execution.recipe.parallel, execution.dtype.itemsize, execution.buckets
    stage, held, is_cpu = layout.zero, execution.parameters, execution.is_cpu
    trained = [each for each in held if each.is_trained]
    whole = sum(each.copies * each.elements for each in trained)
    own = sum(each.copies * each.elements / each.replicas for each in trained)
    weights = sum(each.copies * each.bytes / (each.replicas if stage == 3 else 1) for each in held)
    is_offloaded = layout.offload and not is_cpu
    gradients = 4 * whole if stage == 1 else 0 if is_offloaded and stage == 3 else 4 * own

    # The head's gradient is summed in float32 before it is rounded; a tied one then waits for the embedding's.
    by_name = {each.name: each for each in held}
    head = by_name.get(TIED_HEAD) or by_name[EMBEDDING]
    largest = max(each.elements for each in trained)
    one_gradient = largest * (size + 4 * (stage == 1 and size < 4))  # stage 1 widens it before adding it
    in_backward: float = size * buckets.gradients * 2 + max(one_gradient, head.is_trained * head.elements * (4 + size))
    sums_apart = size == 4 and not adds_gradients_in_place(execution.recipe, execution.mesh)  # a tensor per parameter
    if stage == 2 and sums_apart and execution.load.micro_batches > 1:
        in_backward += 4 * own  # a micro-batch's gradient stands beside the sum so far
    if stage == 3 and execution.mesh.data.size > 1:
        in_backward += size * max(3 * buckets.prefetch, head.elements + buckets.prefetch)
    # A quantised weight is decoded for the length of a product.
    in_backward += max((size * each.elements for each in held if each.bytes < size * each.elements), default=0)
    # DeepSpeed takes each parameter's norm in float64, and copies the gradients into one float32 tensor.
    copied = {1: own * 4, 2: own * 4 * sums_apart, 3: 4 * min(own, buckets.update + largest)}
    widened = max(each.elements / each.replicas for each in trained)
    widened = widened if layout.offload else min(widened, norm_piece(execution.device))
    in_update = max(8 * widened, copied[stage] * (not layout.offload))
    in_evaluation = _gathered(held, execution.recipe) * bool(execution.recipe.data.validates)
    in_evaluation += 0 if is_cpu else execution.judge_bytes  # a CPU uses the host's copy

    activations = activation_bytes(execution)
    buffers = max(in_backward, in_update - activations, in_evaluation - activations / 2)
    optimizer, offloaded = (0, (16 + size) * own) if is_offloaded else (12 * own, 0)
    process = 0 if is_cpu else _CUDA_PROCESS_BYTES
    host = HostMemory(_loaded_bytes(execution), _cached_bytes(execution), execution.judge_bytes, offloaded, process)
    runtime = RUNTIME_BYTES["cpu" if is_cpu else "cuda"]
    return Memory(weights, gradients, optimizer, activations, buffers, runtime, host, is_cpu)


def _loaded_bytes(execution: "ExecutionPlan") -> float:
    return pixel_bytes(execution, min((1 + MICRO_BATCHES_AHEAD) * execution.load.patches, execution.steps.all_patches))


def _cached_bytes(execution: "ExecutionPlan") -> float:
    config, stages = execution.folder.config, frozen_stages(execution.recipe)
    if not config.tower or not stages:
        return 0
    of_tower = config.tower.width * (1 + len(config.tower.taps))
    per_patch = of_tower if stages == 1 else config.feature_width / patches_per_token(config)
    features = min(execution.steps.all_patches, execution.steps.distinct_patches) * per_patch * execution.dtype.itemsize
    return min(features, execution.recipe.media.feature_cache_mb * 2**20)


def gathered_bytes(skeleton: Model, recipe: Recipe, folder: ModelFolder, dtype: torch.dtype) -> float:
    """What evaluation copies onto each rank: the weights that ZeRO-3 divides, and the experts that are spread."""
    return _gathered(held_parameters(skeleton, recipe, folder, dtype), recipe)


def _gathered(held: Sequence[Held], recipe: Recipe) -> float:
    layout = recipe.parallel
    return sum(
        each.copies * each.bytes * (layout.expert if each.is_spread else layout.zero == 3 and each.replicas > 1)
        for each in held
    )
