"""Datasets, the batch plan and packing."""
