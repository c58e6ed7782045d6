"""The standard for expressions, transposes and fused calls."""
