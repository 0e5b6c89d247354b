"""The shared model blocks, and one short file per family."""
