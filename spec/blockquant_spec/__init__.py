"""The executable definition of block-scaled quantization, in numpy and ml_dtypes."""

from .float_mode import default_float_mode

# The modules round their constants as they load.
with default_float_mode():
    from . import ops, testing
    from .casts import amax, convert_scales, dequantize, quantize
    from .evaluation import evaluate
    from .formats import E2M1, E2M3, E3M2, E4M3, E5M2, FORMATS, INT8, ElementFormat
    from .fusion import quantize_fused, transpose, transpose_fused
    from .grouped import Grouped
    from .grouped_casts import quantize_grouped
    from .int4 import dequantize_int4, matmul_int4, pack_int4, quantize_int4, unpack_int4
    from .int4_weights import Int4Weights
    from .oracle import Report, check, explain
    from .quantized import Quantized
    from .recipes import RECIPES, Recipe, recipe
    from .scaled_matmul import ScaledProduct, scaled_matmul
    from .stochastic import philox
    from .tiled_matmul import mmt4d
    from .tiling import pack, unpack
    from .tracing import Program, trace

__version__ = "0.1.0"

__all__ = [
    "E2M1",
    "E2M3",
    "E3M2",
    "E4M3",
    "E5M2",
    "FORMATS",
    "INT8",
    "RECIPES",
    "ElementFormat",
    "Grouped",
    "Int4Weights",
    "Program",
    "Quantized",
    "Recipe",
    "Report",
    "ScaledProduct",
    "amax",
    "check",
    "convert_scales",
    "dequantize",
    "dequantize_int4",
    "evaluate",
    "explain",
    "matmul_int4",
    "mmt4d",
    "ops",
    "pack",
    "pack_int4",
    "philox",
    "quantize",
    "quantize_fused",
    "quantize_grouped",
    "quantize_int4",
    "recipe",
    "scaled_matmul",
    "testing",
    "trace",
    "transpose",
    "transpose_fused",
    "unpack",
    "unpack_int4",
]
