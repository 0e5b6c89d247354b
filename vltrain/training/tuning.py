"""What a recipe trains, and how fast."""

import math

from vltrain.checkpoint.lora import LoraSettings, attach_lora
from vltrain.errors import UserError
from vltrain.models.family import Names
from vltrain.models.model import Model
from vltrain.training.recipe import Recipe, Train
from vltrain.training.zero import ParameterGroup, mark_sharded


def lora_settings(recipe: Recipe) -> LoraSettings:
    lora = recipe.tune.lora
    return LoraSettings(lora.rank, lora.alpha, lora.targets, recipe.train.seed)


def make_trainable(model: Model, recipe: Recipe, names: Names) -> list[ParameterGroup]:
    """Unfreeze, or add LoRA to, each component as the recipe says."""
    groups = []
    for component, mode in recipe.tune.trained().items():
        module = model.components()[component]
        if mode == "full":
            module.requires_grad_(True)
        else:
            attach_lora(model, component, names, lora_settings(recipe))
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trained:
            raise UserError(
                f"{recipe.where('tune.lora.targets')}: no layer of the {component} component matches "
                f"tune.lora.targets. Add attention or mlp, or set tune.{component} to frozen or full."
            )
        # Biases and norms don't decay.
        groups.append(ParameterGroup(component, [p for p in trained if p.dim() > 1], recipe.train.weight_decay))
        groups.append(ParameterGroup(component, [p for p in trained if p.dim() == 1], 0.0))
    for name, parameter in model.named_parameters():
        mark_sharded(parameter, model.shard_of(name).counted_here)
    return [group for group in groups if group.parameters]


def frozen_stages(recipe: Recipe) -> int:
    """How many of tower and connector, from the front, never change."""
    return 0 if recipe.tune.vision != "frozen" else 1 if recipe.tune.connector != "frozen" else 2


def rate_factor(settings: Train, step: int, steps: int) -> float:
    """The share of the peak learning rate at a step, counted from 1. It is never zero, so no step is wasted."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        settings.schedule
    ]
