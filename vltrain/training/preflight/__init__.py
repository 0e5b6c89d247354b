"""`vltrain check`: the data, memory and time of a run, before it starts."""
