"""What a run trains, what that starts from, and how fast it learns."""
