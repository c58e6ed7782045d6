"""Block-scaled quantization on CPUs and NVIDIA GPUs, with the bytes of blockquant_spec."""

from blockquant_spec import (
    RECIPES,
    Grouped,
    Int4Weights,
    Program,
    Quantized,
    Recipe,
    __version__,
    concatenate,
    recipe,
    stack,
    trace,
)

from . import ops
from .casts import amax, convert_scales, dequantize, quantize, quantize_grouped
from .dispatch import Kernel, get_threads, kernels, last_kernel, set_threads, use_kernel
from .errors import DeviceError, UnsupportedError
from .fake_quantization import fake_quantize
from .files import load_file, save_file
from .fusion import quantize_fused, transpose, transpose_fused
from .int4 import dequantize_int4, matmul_int4, pack_int4, quantize_int4, unpack_int4
from .plans import Card, MatmulPlan, Plan, plan_for
from .prepacking import PackedWeights, prepack
from .products import matmul, matmul_recipe
from .tiling import mmt4d, mmt4d_tile, pack, unpack

__all__ = [
    "RECIPES",
    "Card",
    "DeviceError",
    "Grouped",
    "Int4Weights",
    "Kernel",
    "MatmulPlan",
    "PackedWeights",
    "Plan",
    "Program",
    "Quantized",
    "Recipe",
    "UnsupportedError",
    "__version__",
    "amax",
    "concatenate",
    "convert_scales",
    "dequantize",
    "dequantize_int4",
    "fake_quantize",
    "get_threads",
    "kernels",
    "last_kernel",
    "load_file",
    "matmul",
    "matmul_int4",
    "matmul_recipe",
    "mmt4d",
    "mmt4d_tile",
    "ops",
    "pack",
    "pack_int4",
    "plan_for",
    "prepack",
    "quantize",
    "quantize_fused",
    "quantize_grouped",
    "quantize_int4",
    "recipe",
    "save_file",
    "set_threads",
    "stack",
    "trace",
    "transpose",
    "transpose_fused",
    "unpack",
    "unpack_int4",
    "use_kernel",
]
