"""What a layout costs one rank in memory and time, worked out from the config alone, and the settings that suit it."""
