"""The model that is being trained: this rank's part of it, under DeepSpeed."""

from collections.abc import Sequence
from pathlib import Path

import torch

from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.runs.state import write_state
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.models.model import Model
from vltrain.ops.quantised import Quantised
from vltrain.training.distributed.world import World
from vltrain.training.distributed.zero import Zero
from vltrain.training.objective import Objective
from vltrain.training.recipe.schema import Recipe
from vltrain.training.run.checkpoints import Checkpoint
from vltrain.training.tuning.adapter import StartingAdapter
from vltrain.training.tuning.parameters import (
    frozen_stages,
    parameter_groups,
    trainable_skeleton,
    under_zero,
)
from vltrain.training.tuning.starting_weights import StartingWeights


class TrainingModel:
    def __init__(
        self,
        recipe: Recipe,
        folder: ModelFolder,
        dtype: torch.dtype,
        cache: FeatureCache,
        world: World,
        tokens: Sequence[int],
        adapter: StartingAdapter | None = None,
    ) -> None:
        """The rows of the `tokens` are trained beside LoRA."""
        self.folder, self.dtype, self._world = folder, dtype, world
        self.skeleton = trainable_skeleton(folder, recipe, world.mesh, tokens)
        start = world.together(lambda: StartingWeights(recipe, folder, self.skeleton, dtype, world.device, adapter))
        start.base.log_skipped()
        self._base = start.base.skeleton
        self.zero = world.together(lambda: Zero(self.skeleton, recipe, dtype, start))
        self.encoder = MediaEncoder(self.zero.model, cache, frozen_stages(recipe))
        balancing = recipe.train.router_aux_loss
        if balancing == "auto":
            balancing = folder.config.decoder.balancing_weight
        objective = Objective(self.encoder, balancing, under_zero(self.zero.model, recipe))
        self.zero.start(objective, parameter_groups(self.skeleton, recipe))
        # The optimizer has copied the rounded weights, and 16 bits may not hold a small update of the adapter's.
        for name, first, (master, *_) in self.zero.fragments() if adapter and dtype != torch.float32 else ():
            master.copy_(start.trained(name).flatten()[first : first + len(master)])

    def inference_view(self) -> Model:
        return self.zero.model.inference_view(self.zero.read)

    def weight_bytes(self) -> int:
        """This rank's share of the base model, before ZeRO divides it."""
        total = 0
        for name, blank in self._base.named_parameters():
            held = self.zero.model.value_of(name)
            total += held.nbytes if isinstance(held, Quantised) else blank.numel() * self.dtype.itemsize
        return total

    def is_finite(self) -> bool:
        """Of this rank's trained weights."""
        weights = [fragment.values[0] for fragment in self.zero.fragments()]
        extremes = [torch.stack(each.aminmax()) for each in weights if len(each)]
        return not extremes or bool(torch.stack(extremes).isfinite().all())

    def write_state(self, path: Path) -> str:
        return write_state(path, self.skeleton, self.zero.fragments())

    def restore(self, checkpoint: Checkpoint) -> None:
        def fill() -> None:
            state = checkpoint.state()
            for fragment in self.zero.fragments():
                state.fill(self.skeleton, fragment)

        self._world.together(fill)
        self.zero.resume(checkpoint.manifest.progress.updates)
