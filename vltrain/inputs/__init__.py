"""The one path from a conversation to tokens, positions, labels and media."""
