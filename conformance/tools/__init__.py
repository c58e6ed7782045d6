"""Scripts that check the suite and the GPU kernels from outside pytest."""
