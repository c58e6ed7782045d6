"""The kernels of other CPUs, under qemu."""
