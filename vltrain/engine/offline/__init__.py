"""Generating and scoring whole files."""
