"""blockquant's casts as PyTorch operators, which torch.compile and torch.export can trace."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "blockquant.torch needs PyTorch: pip install 'blockquant[torch]'", name="torch"
    ) from None

from .casts import amax, convert_scales, dequantize, fake_quantize, quantize, quantize_grouped
from .dtypes import from_views, scaled_mm_operands, views
from .fusion import quantize_fused, transpose, transpose_fused
from .sharded import gather, quantize_sharded

__all__ = [
    "amax",
    "convert_scales",
    "dequantize",
    "fake_quantize",
    "from_views",
    "gather",
    "quantize",
    "quantize_fused",
    "quantize_grouped",
    "quantize_sharded",
    "scaled_mm_operands",
    "transpose",
    "transpose_fused",
    "views",
]
