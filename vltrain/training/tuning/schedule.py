"""The learning rate over a run."""

import math

from vltrain.data.plan import share_of
from vltrain.training.recipe.sections.train import Train


def learning_rate_factor(settings: Train, step: int, steps: int) -> float:
    """The share of the peak learning rate at a step, counted from 1. It is never zero, so no step is wasted."""
    warmup = settings.warmup_steps if settings.warmup_ratio is None else share_of(settings.warmup_ratio, steps)
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return factors[settings.schedule]
