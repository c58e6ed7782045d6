"""blockquant in PyTorch: operators that compilers can trace, layers, and whole models."""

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
from .layers.linear import Linear
from .models.loading import load
from .models.quantizing import quantize_model
from .products import matmul
from .records import load_file
from .sharded import gather, quantize_sharded

__all__ = [
    "Linear",
    "amax",
    "convert_scales",
    "dequantize",
    "fake_quantize",
    "from_views",
    "gather",
    "load",
    "load_file",
    "matmul",
    "quantize",
    "quantize_fused",
    "quantize_grouped",
    "quantize_model",
    "quantize_sharded",
    "scaled_mm_operands",
    "transpose",
    "transpose_fused",
    "views",
]
