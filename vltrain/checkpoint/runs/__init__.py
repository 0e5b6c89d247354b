"""What a training run has stored, read in place and without the trainer."""
