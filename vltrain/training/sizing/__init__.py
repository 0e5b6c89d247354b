"""What a layout costs one rank in memory and traffic, worked out from the config alone."""
