"""What a run can learn, with a file for each task."""
