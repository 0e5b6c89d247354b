"""From a step's examples to micro-batches."""
