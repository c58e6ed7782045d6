"""4-bit weights and their matrix product, on the CPU kernels. blockquant_spec defines every result.

Weights may come from any CPU array, and are held, and given back, as numpy arrays.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import Int4Weights
from blockquant_spec._support import checks
from blockquant_spec.products.int4 import INT4_RECIPES, int4_parts, int4_product_shape
from blockquant_spec.records import int4_weights
from blockquant_spec.records.int4_weights import CODE_TILE, PARAMETER_TILE, checked_weights

from ._arrays.base import HOST, NumpyPlace
from ._native import operands
from ._native.library import Struct, check, ffi, lib
from .dispatch import context
from .tiling import locate_on_cpu, output, pack, unpack

_new_weights = Struct("bq_int4_weights")
_ADDRESS = ffi.typeof("uintptr_t")
_NUMPY = NumpyPlace(HOST, None)


def quantize_int4(
    weights: Any, *, group_size: int = 128, symmetric: bool = False, threads: int | None = None
) -> Int4Weights:
    """Quantize [outputs, inputs] weights to the nearest of 16 levels per group, and pack them."""
    weights, view, place = locate_on_cpu("quantize_int4", "weights", weights)
    operands.float_type("weights", view)
    shape = int4_weights.weights_shape("weights' shape", view.shape)
    checks.choice("symmetric", symmetric, (False, True))
    packed = Int4Weights.empty(shape, int4_weights.checked_group_size(group_size))
    keep: list[Any] = []
    matrix = operands.input_matrix(weights, view, place, *shape, keep)
    call = context("quantize_int4", place, threads)
    check(lib.bq_quantize_int4(call, matrix, symmetric, _struct(packed)))
    return packed


def pack_int4(
    codes: Any,
    scales: Any,
    zeros: Any,
    *,
    group_size: int | None = None,
    threads: int | None = None,
) -> Int4Weights:
    """Pack [N, K] codes from 0 to 15 with their [N, groups] scales and zero points.

    A zero point is a float, in units of codes; one number stands for all. Without `group_size`,
    it is the least that gives this many groups.
    """
    given = _to_numpy("codes", codes), _to_numpy("scales", scales), _to_numpy("zeros", zeros)
    codes, scales, zeros, size = int4_parts(*given, group_size)
    packed = Int4Weights.empty(codes.shape, size)
    pack(codes, CODE_TILE, out=packed.data, threads=threads)
    pack(scales, PARAMETER_TILE, out=packed.scales, threads=threads)
    pack(zeros, PARAMETER_TILE, out=packed.zeros, threads=threads)
    return packed


def unpack_int4(
    weights: Int4Weights, *, threads: int | None = None
) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.float32]]:
    """The codes, scales and zero points that `pack_int4` takes."""
    per_group = checked_weights(weights).shape[0], weights.groups
    return (
        unpack(weights.data, weights.shape, dtype="uint4", threads=threads).view(np.uint8),
        unpack(weights.scales, per_group, threads=threads),
        unpack(weights.zeros, per_group, threads=threads),
    )


def dequantize_int4(weights: Int4Weights, *, out: Any = None, threads: int | None = None) -> Any:
    """The [N, K] float32 values, (code - zero) * scale."""
    out, address = output(_NUMPY, out, checked_weights(weights).shape, "float32")
    call = context("dequantize_int4", _NUMPY, threads)
    check(lib.bq_dequantize_int4(call, _struct(weights), address))
    return out


def matmul_int4(
    x: Any,
    weights: Int4Weights,
    *,
    recipe: str = "i16",
    out: Any = None,
    threads: int | None = None,
) -> Any:
    """x[..., K] times the transpose of the [N, K] weights, as float32 [..., N]."""
    x, view, place = locate_on_cpu("matmul_int4", "x", x)
    shape = int4_product_shape(view.shape, weights, recipe)
    rows, cols = math.prod(shape[:-1]), weights.shape[1]
    keep: list[Any] = []
    matrix = operands.input_matrix(x, view, place, rows, cols, keep)
    out, address = output(place, out, shape, "float32")
    workspace = np.empty(max(0, lib.bq_matmul_int4_workspace_size(rows, cols)), np.uint8)
    call, code = context("matmul_int4", place, threads), INT4_RECIPES.index(recipe)
    buffers = address, _address(workspace), workspace.size
    check(lib.bq_matmul_int4(call, code, matrix, _struct(weights), *buffers))
    return out


def _struct(w: Int4Weights) -> Any:
    data = _address(w.data), w.data.nbytes
    parameters = _address(w.scales), _address(w.zeros), w.scales.nbytes
    return _new_weights(lib.BQ_INT4_LAYOUT_VERSION, *w.shape, w.group_size, *data, *parameters)


def _address(array: NDArray[Any]) -> int:
    """Several times quicker than array.ctypes.data."""
    return int(ffi.cast(_ADDRESS, ffi.from_buffer(array)))


def _to_numpy(argument: str, array: Any) -> Any:
    """Through the array's bytes, since numpy cannot import another framework's bfloat16."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        return array
    array, _, place = locate_on_cpu("pack_int4", argument, array)
    array, view = place.read(argument, array)
    size = math.prod(view.shape) * np.dtype(view.dtype).itemsize
    data = ffi.buffer(ffi.cast("char *", view.address), size)[:] if size else b""
    return np.frombuffer(data, view.dtype).reshape(view.shape)
