"""Generation: scheduler, paged KV cache, media cache and sampler."""
