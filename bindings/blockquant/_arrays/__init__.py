"""The array frameworks that a call can take its operands from."""
