"""Time kernels and read counters on the GPU in this machine."""
