"""Planning, run-time compilation and streams."""
