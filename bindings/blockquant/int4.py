"""4-bit weights and their matrix product, on the CPU kernels. blockquant_spec defines every result.

Weights may come from any CPU array, and are held, and given back, as numpy arrays.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import blockquant_spec as spec
from blockquant_spec import Int4Weights
from blockquant_spec._support import checks
from blockquant_spec._support.arrays import Array, host_array
from blockquant_spec._support.docstrings import shares_arguments_with
from blockquant_spec.products.int4 import (
    INT4_RECIPES,
    Int4Recipe,
    int4_parts,
    int4_product_shape,
    search_importance,
)
from blockquant_spec.records import int4_weights
from blockquant_spec.records.int4_weights import CODE_TILE, PARAMETER_TILE, checked_weights

from ._arrays import resolve_cpu_input
from ._native.call import NUMPY, Call, checked_threads, float_format
from ._native.library import lib
from ._native.operands import int4_struct
from .tiling import pack, unpack


@shares_arguments_with(spec.quantize_int4, pack)
def quantize_int4(
    weights: Array,
    *,
    group_size: int = 128,
    symmetric: bool = False,
    search: bool = False,
    importance: Array | Sequence[float] | None = None,
    threads: int | None = None,
) -> Int4Weights:
    """Round weights to the nearest of 16 levels per group, and pack them for `matmul_int4`.

    Returns:
        The packed weights.
    """
    view, backend = resolve_cpu_input("quantize_int4", "weights", weights)
    call = Call("quantize_int4", backend, threads)
    float_format("weights", view)
    shape = int4_weights.weights_shape("weights' shape", view.shape)
    checks.choice("symmetric", symmetric, (False, True))
    costs = search_importance(search, importance, shape[1])
    packed = Int4Weights.empty(shape, int4_weights.checked_group_size(group_size))
    matrix = call.input_matrix("weights", view, *shape)
    if search:
        given = 0, 0
        if costs is not None:
            given = call.input("importance", costs, costs.shape, "float32"), len(costs)
        call.run(lib.bq_quantize_int4_search, matrix, symmetric, *given, int4_struct(call, packed))
    else:
        call.run(lib.bq_quantize_int4, matrix, symmetric, int4_struct(call, packed))
    return packed


@shares_arguments_with(spec.pack_int4, pack)
def pack_int4(
    codes: Array,
    scales: Array,
    zeros: Array | float,
    *,
    group_size: int | None = None,
    threads: int | None = None,
) -> Int4Weights:
    """Pack weights that another library has quantized.

    Returns:
        The packed weights, whose values are (code - zero) * scale.
    """
    checked_threads(threads)
    given = _to_numpy("codes", codes), _to_numpy("scales", scales), _to_numpy("zeros", zeros)
    codes, scales, zeros, size = int4_parts(*given, group_size)
    packed = Int4Weights.empty(codes.shape, size)
    pack(codes, CODE_TILE, out=packed.data, threads=threads)
    pack(scales, PARAMETER_TILE, out=packed.scales, threads=threads)
    pack(zeros, PARAMETER_TILE, out=packed.zeros, threads=threads)
    return packed


@shares_arguments_with(spec.unpack_int4, pack)
def unpack_int4(
    weights: Int4Weights, *, threads: int | None = None
) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.float32]]:
    """Undo `pack_int4`.

    Returns:
        The [N, K] codes, and the [N, groups] scales and zero points.
    """
    per_group = checked_weights(weights).shape[0], weights.groups
    return (
        unpack(weights.data, weights.shape, dtype="uint4", threads=threads).view(np.uint8),
        unpack(weights.scales, per_group, threads=threads),
        unpack(weights.zeros, per_group, threads=threads),
    )


@shares_arguments_with(spec.dequantize_int4, pack)
def dequantize_int4(
    weights: Int4Weights, *, out: Array = None, threads: int | None = None
) -> Array:
    """Decode 4-bit weights.

    Returns:
        The [N, K] float32 values, (code - zero) * scale.
    """
    call = Call("dequantize_int4", NUMPY, threads)
    out, address = call.output("out", out, checked_weights(weights).shape, "float32")
    call.run(lib.bq_dequantize_int4, int4_struct(call, weights), address)
    return out


@shares_arguments_with(spec.matmul_int4, pack)
def matmul_int4(
    x: Array,
    weights: Int4Weights,
    *,
    recipe: Int4Recipe = "i16",
    out: Array = None,
    threads: int | None = None,
) -> Array:
    """Multiply x by the transpose of [N, K] 4-bit weights.

    Returns:
        A float32 [..., N] array of x's kind.
    """
    view, backend = resolve_cpu_input("matmul_int4", "x", x)
    call = Call("matmul_int4", backend, threads)
    shape = int4_product_shape(view.shape, weights, recipe)
    rows, cols = math.prod(shape[:-1]), weights.shape[1]
    float_format("x", view)
    out, address = call.output("out", out, shape, "float32")
    size = max(0, lib.bq_matmul_int4_workspace_size(rows, cols))
    operands = call.input_matrix("x", view, rows, cols), int4_struct(call, weights), address
    call.run(lib.bq_matmul_int4, INT4_RECIPES.index(recipe), *operands, call.workspace(size), size)
    return out


def _to_numpy(argument: str, value: Array) -> Array:
    """Return another framework's array in numpy, and anything else as it is."""
    if not hasattr(value, "__dlpack__"):
        return value
    view, _ = resolve_cpu_input("pack_int4", argument, value)
    return host_array(argument, view.array)
