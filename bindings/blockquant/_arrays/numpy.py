"""numpy arrays."""

import math
from collections.abc import Callable, Sequence
from ctypes import c_size_t
from functools import partial
from typing import Any

import cffi
import numpy as np
from numpy.typing import DTypeLike, NDArray

from .base import HOST, ArrayBackend, View, dtype_name

# Kernels write large outputs with non-temporal stores, which need whole cache lines. numpy does
# not align its arrays to those, so `empty` does.
_MIN_ALIGNED_BYTES = 1 << 18
_CACHE_LINE = 64

# In numpy's C ABI, the address of the elements comes straight after an array's object header.
_DATA_OFFSET = object.__basicsize__

_ffi: Any = cffi.FFI()
_ADDRESS = _ffi.typeof("uintptr_t")


class NumpyBackend(ArrayBackend):
    module, array_class = "numpy", "ndarray"
    layout_source = "{0}.shape, {0}.strides, {0}.dtype, {0}.flags.writeable"

    @staticmethod
    def view(array: NDArray[Any]) -> View:
        strides = None if array.flags.c_contiguous else array.strides
        address, dtype = NumpyBackend.address(array), array.dtype
        name = dtype_name(dtype)
        return View(array, NumpyBackend, address, array.shape, name, HOST, strides, dtype.isnative)

    @staticmethod
    def address(array: NDArray[Any]) -> int:
        # This is PyArray_DATA. `array.ctypes.data` takes six times as long.
        return c_size_t.from_address(id(array) + _DATA_OFFSET).value

    @staticmethod
    def buffer_address(array: NDArray[Any]) -> int:
        """Return the address of an array that must be contiguous, or raise if it is not."""
        return int(_ffi.cast(_ADDRESS, _ffi.from_buffer(array)))

    def output_address(self, out: NDArray[Any], shape: tuple[int, ...], dtype: str) -> int:
        fits = out.flags.carray and out.shape == shape and dtype_name(out.dtype) == dtype
        return self.address(out) if fits and out.dtype.isnative else 0

    def empty(self, shape: Sequence[int], dtype: DTypeLike, zeroed: bool = False) -> NDArray[Any]:
        make = np.zeros if zeroed else np.empty
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _MIN_ALIGNED_BYTES:
            return make(shape, dtype)
        buffer = make(size + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, buffer, -self.address(buffer) % _CACHE_LINE)

    def allocator(self, like: NDArray[Any], zeroed: bool) -> Callable[[], NDArray[Any]]:
        if like.flags.owndata:  # It was too small to be aligned.
            return partial(np.zeros if zeroed else np.empty, like.shape, like.dtype)
        return partial(self.empty, like.shape, like.dtype, zeroed)

    def contiguous(self, array: NDArray[Any]) -> NDArray[Any]:
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        return np.array(array, dtype, order="C")

    def upload(self, array: NDArray[Any]) -> NDArray[Any]:
        return array
