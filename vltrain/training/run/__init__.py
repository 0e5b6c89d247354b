"""The run folder, its checkpoints, and what may change when a run resumes."""
