"""Files of tensors and of test vectors."""
