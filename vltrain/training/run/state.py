"""Moved to `checkpoint.runs.state`."""

from vltrain.checkpoint.runs.state import KINDS, Fragment, SavedState, write_state

__all__ = ["KINDS", "Fragment", "SavedState", "write_state"]
