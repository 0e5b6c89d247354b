"""Exports, adapters and their self-check."""
