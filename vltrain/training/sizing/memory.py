"""One rank's memory at its peak."""

from dataclasses import dataclass

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.names import EMBEDDING, TIED_HEAD
from vltrain.models.model import Model
from vltrain.training.buckets import Buckets, norm_piece
from vltrain.training.recipe import Recipe
from vltrain.training.sizing.activations import activation_bytes
from vltrain.training.sizing.setting import Setting, held_bytes
from vltrain.training.tuning import adds_gradients_in_place, under_zero

# On a CPU the interpreter with its libraries loaded; on a GPU the CUDA context, and cuBLAS's and NCCL's buffers.
RUNTIME_BYTES = {"cpu": 1.1e9, "cuda": 1.5e9}


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float  # float32 weights and Adam's two moments
    activations: float
    buffers: float  # what is gathered or copied for a moment, beyond the room that the activations leave
    runtime: float
    offloaded: float  # in host memory, beside all of the above

    @property
    def tensors(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers

    @property
    def total(self) -> float:
        return self.tensors + self.runtime


def plan_memory(setting: Setting) -> Memory:
    layout, size, buckets = setting.recipe.parallel, setting.dtype.itemsize, Buckets.of(setting.skeleton)
    stage, held = layout.zero, setting.parameters
    trained = [each for each in held if each.is_trained]
    whole, own = sum(each.elements for each in trained), sum(each.elements / each.replicas for each in trained)
    weights = sum(each.bytes / (each.replicas if stage == 3 else 1) for each in held)
    is_offloaded = layout.offload and setting.device.type != "cpu"
    gradients = size * whole if stage == 1 else 0 if is_offloaded and stage == 3 else 4 * own

    # The head's gradient is summed in float32 before it is rounded; a tied one then waits for the embedding's.
    head = next((each for each in held if each.name == TIED_HEAD), None) or next(
        each for each in held if each.name == EMBEDDING
    )
    largest = max(each.elements for each in trained)
    in_backward: float = size * buckets.gradients * 2 + max(
        size * largest, head.is_trained * head.elements * (4 + size)
    )
    sums_apart = size == 4 and not adds_gradients_in_place(setting.recipe, setting.mesh)  # a tensor per parameter
    if stage == 2 and sums_apart and setting.load.micro_batches > 1:
        in_backward += 4 * own  # a micro-batch's gradient stands beside the sum so far
    if stage == 3 and setting.mesh.data.size > 1:
        in_backward += size * max(3 * buckets.prefetch, head.elements + buckets.prefetch)
    # A quantised weight is decoded for the length of a product.
    in_backward += max((size * each.elements for each in held if each.bytes < size * each.elements), default=0)
    # DeepSpeed takes each parameter's norm in float64, and copies the gradients into one float32 tensor.
    copied = {1: own * (4 + size * (size < 4)), 2: own * 4 * sums_apart, 3: 4 * min(own, buckets.update + largest)}
    widened = max(each.elements / each.replicas for each in trained)
    widened = widened if layout.offload else min(widened, norm_piece(setting.device))
    in_update = max(8 * widened, copied[stage] * (not layout.offload))
    evaluates = bool(setting.recipe.data.validation)
    in_evaluation = gathered_bytes(setting.skeleton, setting.recipe, setting.folder, setting.dtype) * evaluates

    activations = activation_bytes(setting)
    buffers = max(in_backward, in_update - activations, in_evaluation - activations / 2)
    optimizer, offloaded = (0, (16 + size) * own) if is_offloaded else (12 * own, 0)
    return Memory(weights, gradients, optimizer, activations, buffers, RUNTIME_BYTES[setting.device.type], offloaded)


def gathered_bytes(skeleton: Model, recipe: Recipe, folder: ModelFolder, dtype: torch.dtype) -> float:
    """What evaluation copies onto each rank: the weights that ZeRO-3 divides, and the experts that are spread."""
    mesh, sizes = skeleton.mesh, held_bytes(skeleton, recipe, folder, dtype)
    is_divided = recipe.parallel.zero == 3 and mesh.data.size > 1
    divided = {each for module in under_zero(skeleton, recipe) for each in module.parameters()} if is_divided else set()
    return sum(
        sizes[name] * (mesh.expert.size if is_spread else parameter in divided)
        for name, parameter in skeleton.named_parameters()
        for is_spread in [skeleton.shard_of(name).is_spread]
    )
