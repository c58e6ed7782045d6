"""Records as tensors: their devices, rows, files and pickles."""
