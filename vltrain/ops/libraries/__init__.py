"""Kernels that other libraries provide."""
