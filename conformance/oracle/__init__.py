"""`explain`, `check` and their commands."""
