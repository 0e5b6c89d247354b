"""A recipe on some hardware, with the micro-batch size and activation checkpointing chosen for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.data.dataset import Dataset
from vltrain.data.plan import fill_bins
from vltrain.models.model import Model
from vltrain.parallel.mesh import Mesh
from vltrain.platform.gpus import GPUS, Gpu
from vltrain.training.batching.cost import patch_cost
from vltrain.training.distributed.buckets import Buckets
from vltrain.training.preflight.sizing import auto
from vltrain.training.preflight.sizing.auto import Choice
from vltrain.training.preflight.sizing.parameters import Held, held_parameters, judge_bytes
from vltrain.training.preflight.sizing.records import Load, Records, Share, Size, Steps
from vltrain.training.preflight.sizing.stacks import Layer, layers_of, stack_bytes
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tuning.parameters import adds_gradients_in_place, trainable_skeleton

# A CPU gains little from larger micro-batches, and pays for them in page faults and in gaps in its heap.
_MOST_KEPT_ON_A_CPU = 1e9  # bytes
_OF_THE_MODEL = ("mesh", "skeleton", "parameters", "judge_bytes", "buckets", "decoder_layers", "tower_layers")


@dataclass(frozen=True)
class ExecutionPlan:
    """It reads nothing from the device, so ranks that give the same arguments come to the same choice."""

    recipe: Recipe
    folder: ModelFolder
    ranks: int
    device: torch.device
    dtype: torch.dtype
    data: Dataset | Size | None = None  # or every record's size; by default the largest that the recipe allows
    capacity: float | None = None  # the bytes that one rank may have
    gpu: Gpu | None = None  # whose speed is assumed; by default an H100's
    nodes: int = 1
    judge: ModelFolder | None = None  # eval.reward_model
    trainable_tokens: Sequence[int] = ()
    fixed: Choice | None = None  # in place of the recipe's

    def __str__(self) -> str:
        tokens, layers = self.micro_batch_tokens, self.recomputed_layers
        held = "one record" if tokens == 1 else f"up to {tokens:,} tokens"
        return (
            f"A micro-batch holds {held}, and {layers or 'none'} of {self.depth} layers "
            f"{'is' if layers == 1 else 'are'} recomputed: {self.choice.reason}."
        )

    @cached_property
    def choice(self) -> Choice:
        return self.fixed or auto.choose(self)

    @property
    def micro_batch_tokens(self) -> int:
        return self.choice.tokens

    @property
    def recomputed_layers(self) -> int:
        """The first so many of the decoder, and of a tower that trains."""
        return self.choice.layers

    def micro_batches(self, tokens: Sequence[int], patches: Sequence[int]) -> list[list[int]]:
        """Of records with these sizes, by their places. Every rank comes to the same result."""
        rooms = self._room(np.array(tokens), np.array(patches)).tolist() if self._stops_sooner else tokens
        return fill_bins(rooms, self.micro_batch_tokens)

    def safer(self) -> "ExecutionPlan | None":
        """What to try after running out of memory, if anything is left."""
        return self.using(choice) if (choice := auto.safer(self)) else None

    def small_batch_warning(self) -> str | None:
        """If a larger batch would keep the devices busier, a sentence that says so."""
        return auto.small_batch_warning(self)

    def using(self, choice: Choice) -> "ExecutionPlan":
        # A CPU's steps depend on the count of tokens, but not on the layers.
        has_same_steps = not self._stops_sooner or (self.fixed is not None and self.fixed.tokens == choice.tokens)
        return self._sharing(("records", "steps") if has_same_steps else ("records",), fixed=choice)

    def changed(self, **keys: Any) -> "ExecutionPlan":
        """With other values in the recipe, such as `parallel={"zero": 3}`. What they don't touch is not built again."""
        sections = {name: getattr(self.recipe, name).model_copy(update=values) for name, values in keys.items()}
        recipe = self.recipe.model_copy(update=sections)
        old, new = self.recipe.parallel, recipe.parallel
        if (old.tensor, old.expert, self.recipe.tune) != (new.tensor, new.expert, recipe.tune):
            return replace(self, recipe=recipe, fixed=None)
        has_same_steps = not self.is_cpu and recipe.train.batch_size == self.recipe.train.batch_size
        return self._sharing(("records", "steps") if has_same_steps else (), recipe=recipe, fixed=None)

    def _sharing(self, also: Sequence[str], **changes: Any) -> "ExecutionPlan":
        changed = replace(self, **changes)
        vars(changed).update({name: getattr(self, name) for name in (*_OF_THE_MODEL, *also)})
        return changed

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh.on_paper(self.ranks, self.recipe.parallel.tensor, self.recipe.parallel.expert)

    @cached_property
    def skeleton(self) -> Model:
        return trainable_skeleton(self.folder, self.recipe, self.mesh, self.trainable_tokens)

    @cached_property
    def parameters(self) -> list[Held]:
        return held_parameters(self.skeleton, self.recipe, self.folder, self.dtype)

    @cached_property
    def judge_bytes(self) -> int:
        return judge_bytes(self.judge, self.mesh, self.dtype) if self.judge else 0

    @cached_property
    def buckets(self) -> Buckets:
        return Buckets.of(self.skeleton)

    @cached_property
    def decoder_layers(self) -> list[Layer]:
        return layers_of(self.skeleton.decoder.layers, self.dtype.itemsize, not self.is_cpu)

    @cached_property
    def tower_layers(self) -> list[Layer]:
        if not self.folder.config.tower:
            return []
        return layers_of(self.skeleton.tower.layers, self.dtype.itemsize, not self.is_cpu)

    @property
    def trains_tower(self) -> bool:
        return bool(self.folder.config.tower) and self.recipe.tune.vision != "frozen"

    @property
    def is_quantised(self) -> bool:
        return bool(self.recipe.tune.quantize or self.folder.quantisation)

    @property
    def depth(self) -> int:
        """The most layers that can be recomputed."""
        return max(len(self.decoder_layers), len(self.tower_layers) * self.trains_tower)

    @property
    def asked_layers(self) -> int | None:
        """What the recipe says of recomputation, unless that is `auto`."""
        asked = self.recipe.train.activation_checkpointing
        return None if asked == "auto" else self.depth if asked is True else min(int(asked), self.depth)

    @property
    def assumed_gpu(self) -> Gpu:
        return self.gpu or GPUS["h100"]

    @cached_property
    def records(self) -> Records:
        if isinstance(self.data, Size):
            return Records.alike(self.recipe, self.data)
        return Records.of(self.data, self.recipe) if self.data else Records.largest(self.folder.config, self.recipe)

    @cached_property
    def steps(self) -> Steps:
        room = self._room if self._stops_sooner else None
        return Steps(self.records, self.mesh.data.size, patch_cost(self.folder.config, self.recipe), room)

    @cached_property
    def load(self) -> Load:
        return self.steps.load(self.micro_batch_tokens)

    @cached_property
    def share(self) -> Share:
        return self.steps.share(self.micro_batch_tokens)

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def ranks_per_host(self) -> int:
        return self.ranks // self.nodes

    @property
    def _stops_sooner(self) -> bool:
        # To reduce a whole model's gradient once more costs more than the fresh memory saved.
        is_full = "full" in self.recipe.tune.trained().values()
        return self.is_cpu and (not is_full or adds_gradients_in_place(self.recipe, self.mesh))

    def _room(self, tokens: np.ndarray, patches: np.ndarray) -> np.ndarray:
        """Of `micro_batch_tokens`. Layers that are recomputed for want of memory must not lengthen a micro-batch."""
        recomputed = self.asked_layers or 0
        kept = tokens * stack_bytes(self.decoder_layers, 1, recomputed).kept
        if self.trains_tower:
            kept = kept + patches * stack_bytes(self.tower_layers, 1, recomputed).kept
        return np.maximum(tokens, np.ceil(kept / _MOST_KEPT_ON_A_CPU * self.micro_batch_tokens).astype(np.int64))
