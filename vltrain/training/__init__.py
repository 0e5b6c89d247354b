"""Recipes, the training loop and evaluation, on DeepSpeed."""
