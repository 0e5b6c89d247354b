"""The mesh, collectives with gradients, and shard specs."""
