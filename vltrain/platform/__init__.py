"""What the machine offers: device, dtype, memory, threads and paths."""
