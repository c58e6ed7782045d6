"""Modules whose products run on `matmul`."""
