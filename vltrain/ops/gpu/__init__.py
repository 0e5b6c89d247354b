"""The tuned kernels of CUDA and ROCm devices: our own in Triton, and those of flash-attn and torch."""
