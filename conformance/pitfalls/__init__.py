"""Kinds of fault that users of other quantizers have met, ruled out in every operation."""
