"""The manual, the examples, the build and the installation."""
