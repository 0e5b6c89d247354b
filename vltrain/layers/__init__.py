"""Tensor-parallel building blocks."""
