"""From a row, in the shape that some tool gave it, to a conversation and a label."""
