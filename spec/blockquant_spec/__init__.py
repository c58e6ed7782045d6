"""The executable definition of block-scaled quantization, in numpy and ml_dtypes."""

from ._support.float_mode import default_float_mode
from ._support.pickles import alias_moved_modules

# The modules round their constants as they load.
with default_float_mode():
    from . import ops, testing
    from .casts.formats import E2M1, E2M3, E3M2, E4M3, E5M2, FORMATS, INT8, ElementFormat
    from .casts.grouped import quantize_grouped
    from .casts.quantize import amax, convert_scales, dequantize, quantize
    from .casts.recipes import RECIPES, Recipe, recipe
    from .casts.stochastic import philox
    from .fusion.evaluation import evaluate
    from .fusion.fused import quantize_fused, transpose, transpose_fused
    from .fusion.tracing import Program, trace
    from .oracle import Report, check, explain
    from .products.int4 import dequantize_int4, matmul_int4, pack_int4, quantize_int4, unpack_int4
    from .products.mmt4d import mmt4d
    from .products.scaled_matmul import ScaledProduct, scaled_matmul
    from .products.tiling import pack, unpack
    from .records.grouped import Grouped
    from .records.int4_weights import Int4Weights
    from .records.quantized import Quantized

alias_moved_modules(__name__)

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
