"""The standard for matrix products and the data tiling that they use."""
