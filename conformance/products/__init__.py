"""`prepack` and `matmul` against the spec."""
