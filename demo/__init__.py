"""`make demo`: SmolVLM learns to read shipping labels into JSON."""
