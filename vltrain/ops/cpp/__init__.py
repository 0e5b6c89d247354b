"""The CPU's tuned kernels: C++ that is compiled for the host on first use."""
