"""What a fused function may use. blockquant_spec.ops defines it all."""

from blockquant_spec.ops import *  # noqa: F403
