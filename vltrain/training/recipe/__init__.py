"""The recipe: its schema, its file, and `vltrain init`."""
