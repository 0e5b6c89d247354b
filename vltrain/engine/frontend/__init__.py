"""Text in and out: building requests, detokenising, stop strings and tool calls."""
