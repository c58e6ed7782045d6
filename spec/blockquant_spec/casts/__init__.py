"""The standard for casts: formats, recipes, scales, rounding and layouts."""
