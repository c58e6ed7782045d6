"""The C library, and the structs that its calls take."""
