"""`vltrain compare`: two evaluations, on the records that they have in common."""
