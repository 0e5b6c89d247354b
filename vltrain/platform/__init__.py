"""What the hardware offers: device, dtype, memory and threads."""
