"""The cases and checks of the matrix products."""
