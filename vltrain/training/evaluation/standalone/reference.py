"""The model that a run started from, for a loss that compares with it."""

from dataclasses import dataclass

import numpy as np
import torch

from vltrain.checkpoint.adapters.opening import OpenedModel
from vltrain.checkpoint.loading import Weights
from vltrain.checkpoint.new_tokens import listed_tokens, with_new_tokens
from vltrain.errors import UserError, located
from vltrain.models.media_encoder import FeatureCache, MediaEncoder
from vltrain.models.model import Model
from vltrain.parallel.mesh import SINGLE
from vltrain.platform.device import release_memory
from vltrain.training.evaluation.evaluator import Evaluator
from vltrain.training.evaluation.loss import measure_loss
from vltrain.training.evaluation.readable import Readable
from vltrain.training.recipe.schema import Recipe
from vltrain.training.tasks.base import Task
from vltrain.training.tuning.adapter import StartingAdapter
from vltrain.training.tuning.parameters import trainable_skeleton
from vltrain.training.tuning.starting_weights import StartingWeights


@dataclass(frozen=True)
class Reference:
    """In the place of training's `StartingModel`. It is gone before the trained model loads, so one must fit."""

    opened: OpenedModel
    evaluator: Evaluator
    dtype: torch.dtype

    @torch.no_grad()
    def outputs(self, task: Task, cache_name: str) -> np.ndarray:
        data, world, share = self.evaluator.dataset, self.evaluator.world, self.evaluator.share
        with located("the loss needs the model that the run started from (--task sft does without it)"):
            encoder = MediaEncoder(self._load(), FeatureCache(0))
        results = measure_loss(task, encoder, data, share, Readable(share, world), self.evaluator.pass_tokens).results
        del encoder
        release_memory()
        table = np.full((len(data), max((len(each.outputs) for each in results.values()), default=0)), np.nan, "f")
        for index, result in results.items():
            table[index] = result.outputs
        return table

    def _load(self) -> Model:
        """As training builds it before the first step."""
        run, device = self.opened.run, self.evaluator.world.device
        assert run
        base, name = run.base(self.opened.named_base), run.recipe.get("adapter")
        added, quantize = listed_tokens(self.opened.folder.settings), run.recipe["tune"].get("quantize")
        if not name:
            return Weights(with_new_tokens(base, added), quantisation=quantize).load(self.dtype, device)
        adapter = StartingAdapter(Recipe.model_validate(run.recipe | {"adapter": run.place(name)}), base)
        if adapter.sources != run.facts["sources"].get("adapter"):
            raise UserError(f"the adapter {name} has changed since. Put it back as it was.")
        folder = with_new_tokens(adapter.laid_over(base), added)
        model = trainable_skeleton(folder, adapter.recipe, SINGLE, adapter.tokens)
        weights = StartingWeights(adapter.recipe, folder, model.copy(), self.dtype, device, adapter)
        for parameter in [parameter for parameter, _ in model.named_parameters()]:
            model.set_parameter(parameter, weights(parameter))
        return model
