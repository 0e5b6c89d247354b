"""The metrics of generated answers. Each takes an answer and a reference, and gives None where it does not apply."""
