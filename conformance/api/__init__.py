"""The C and Python interfaces, their limits and the stored formats."""
