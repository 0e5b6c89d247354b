"""What a run starts from: its model, an adapter, another run's checkpoint, and its records."""
