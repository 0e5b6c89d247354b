"""Token ids only: the scheduler, the KV cache, sampling, grammar masks and draft tokens."""
