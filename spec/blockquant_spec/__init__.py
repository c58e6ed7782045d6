"""The executable definition of block-scaled quantization, in numpy and ml_dtypes.

These files define the bytes. Each part is listed in its order of reading.

A cast, in casts/:
    1. formats.py: the element formats, and the rounding of a value to a code.
    2. recipes.py: every choice that decides the bytes, and the named sets of choices.
    3. quantize.py: the steps of quantizing and dequantizing. The next files expand them.
    4. rules.py: the formulas for scales, each with its source.
    5. scales.py: how a formula's result is clamped, stored and decoded.
    6. candidates.py: the choice of a scale by its error, in the recipes that try several.
    7. hadamard.py and stochastic.py: the transform, and the random bits.
    8. geometry.py, bit_packing.py and layouts.py: where each code and scale is stored.
    9. partition.py and grouped.py: several matrices in one call.
    10. fake_quantize.py: quantizing and dequantizing in one call.

A fused expression, in fusion/:
    1. evaluation.py: the value of each instruction.
    2. fma.py and elementary.py: the instructions that numpy does not define.
    3. ../ops.py: the activations, as sequences of instructions.
    4. fused.py: the calls that take an expression, and the order of dbias's sums.

A matrix product, in products/:
    1. mma.py: the step of a tensor core.
    2. matmul_recipes.py, operands.py and matmul.py: the product of quantized operands.
    3. tiling.py and mmt4d.py: data tiling, and the integer product of tiles.
    4. int4.py: 4-bit weights, and their product with 16-bit activations.
    5. exact_product.py, error_bound.py and scaled_matmul.py: the oracle for a GEMM.

The rest defines no arithmetic. records/ holds results, and fusion/tracing.py and program_text.py
turn functions into programs and text. _support/ checks arguments and reads other frameworks'
arrays. oracle/ and testing.py compare someone else's bytes with the definition.
"""

from ._support.float_mode import default_float_mode
from ._support.pickles import alias_moved_modules

# The modules round constants as they load, so even the imports need the default mode.
with default_float_mode():
    from . import ops, testing
    from .casts.fake_quantize import fake_quantize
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
    from .products.matmul import matmul
    from .products.mma import mma
    from .products.mmt4d import mmt4d
    from .products.scaled_matmul import ScaledProduct, scaled_matmul
    from .products.tiling import pack, unpack
    from .records.grouped import Grouped
    from .records.int4_weights import Int4Weights
    from .records.quantized import Quantized
    from .records.rows import concatenate, stack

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
    "concatenate",
    "convert_scales",
    "dequantize",
    "dequantize_int4",
    "evaluate",
    "explain",
    "fake_quantize",
    "matmul",
    "matmul_int4",
    "mma",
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
    "stack",
    "testing",
    "trace",
    "transpose",
    "transpose_fused",
    "unpack",
    "unpack_int4",
]
