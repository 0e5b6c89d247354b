"""The learning rate over a run."""

import math

from vltrain.training.recipe.sections.train import Train


def learning_rate_factor(settings: Train, step: int, steps: int) -> float:
    """The share of the peak learning rate at a step, counted from 1. It is never zero, so no step is wasted."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return factors[settings.schedule]
