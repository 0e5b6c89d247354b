"""Kernels, as functions of plain tensors."""
