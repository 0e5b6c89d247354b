"""One rank: its runner, graphs and memory profile."""
