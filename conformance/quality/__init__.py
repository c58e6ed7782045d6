"""`evaluate` and `convert --calibrate`, on tiny random models."""
