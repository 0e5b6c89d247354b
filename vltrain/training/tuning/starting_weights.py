"""The weights that a run starts from: the base's, an adapter's, and new ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from vltrain.checkpoint.adapters.lora import InitialValues
from vltrain.checkpoint.folder import ModelFolder
from vltrain.checkpoint.loading import Weights
from vltrain.errors import located
from vltrain.models.model import Model
from vltrain.ops.linear import Weight
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tuning.adapter import StartingAdapter
from vltrain.training.tuning.parameters import lora_settings


class StartingWeights:
    """Gives this rank's share of each of the `skeleton`'s parameters."""

    def __init__(
        self,
        recipe: Recipe,
        folder: ModelFolder,
        skeleton: Model,
        dtype: torch.dtype,
        device: torch.device,
        adapter: StartingAdapter | None = None,
    ) -> None:
        self._skeleton, self._dtype, self._device, quantize = skeleton, dtype, device, recipe.tune.quantize
        with located(recipe.where("model")):
            self.base = Weights(adapter.as_stored(folder) if adapter else folder, skeleton.mesh, quantize)
        new = InitialValues(skeleton, self.base, lora_settings(recipe), dtype, device, quantize)
        self.trained: Callable[[str], Tensor] = adapter.initial_values(skeleton, folder, new) if adapter else new

    def __call__(self, name: str) -> Weight:
        if not self._skeleton.get_parameter(name).requires_grad:
            return self.base.held(name, self._dtype, self._device)
        return self.trained(name).to(self._device, self._dtype)
