"""CuPy arrays. CuPy is taken from sys.modules, so that importing this file costs nothing."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec._support.arrays import Array

from .base import ArrayBackend, View, dtype_name


class CupyBackend(ArrayBackend):
    module, array_class = "cupy", "ndarray"
    address = attrgetter("data.ptr")
    layout_source = "{0}.shape, {0}.strides, {0}.dtype, {0}.device.id"

    @staticmethod
    def view(array: Array) -> View:
        strides = None if array.flags.c_contiguous else array.strides
        dtype, device = dtype_name(array.dtype), array.device.id
        return View(array, CupyBackend, array.data.ptr, array.shape, dtype, device, strides, True)

    def empty(self, shape: Sequence[int], dtype: str, zeroed: bool = False) -> Array:
        cupy = sys.modules["cupy"]
        with self.on_stream():
            return (cupy.zeros if zeroed else cupy.empty)(shape, np.dtype(dtype))

    def contiguous(self, array: Array) -> Array:
        with self.on_stream():
            return array.copy(order="C")

    def upload(self, array: NDArray[Any]) -> Array:
        with self.on_stream():
            return sys.modules["cupy"].asarray(array)

    def stream(self) -> int:
        if self.given_stream is not None:
            return self.given_stream
        return sys.modules["cupy"].cuda.get_current_stream(self.device).ptr

    def on_stream(self) -> AbstractContextManager[object]:
        cuda, handle, stack = sys.modules["cupy"].cuda, self.given_stream, ExitStack()
        stack.enter_context(cuda.Device(self.device))
        if handle is not None and hasattr(cuda.Stream, "from_external"):
            foreign = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            stack.enter_context(cuda.Stream.from_external(foreign))
        elif handle is not None:  # CuPy 13 has only this class, which CuPy 14 deprecates.
            stack.enter_context(cuda.ExternalStream(handle, self.device))
        return stack

    def is_capturing(self) -> bool:
        return bool(sys.modules["cupy"].cuda.runtime.streamIsCapturing(self.stream()))

    def synchronize(self) -> None:
        sys.modules["cupy"].cuda.Device(self.device).synchronize()

    @staticmethod
    def gpu_count() -> int:
        cuda = sys.modules["cupy"].cuda
        return cuda.runtime.getDeviceCount() if cuda.is_available() else 0
