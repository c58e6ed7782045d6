"""torch tensors. torch is taken from sys.modules, so that importing this file costs nothing."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec._support.arrays import Array

from .base import ArrayBackend, View, dtype_name


class TorchBackend(ArrayBackend):
    module, array_class = "torch", "Tensor"
    address = methodcaller("data_ptr")
    address_source = "{0}.data_ptr()"
    layout_source = (
        "{0}.shape, {0}.is_contiguous() or {0}.stride(), {0}.dtype, {0}.device, {0}.is_neg()"
    )

    @staticmethod
    def view(array: Array) -> View:
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"a tensor is on {array.device}; expected the CPU or a CUDA device")
        strides = None
        if not array.is_contiguous():
            strides = tuple(stride * array.element_size() for stride in array.stride())
        address, shape, dtype = array.data_ptr(), tuple(array.shape), dtype_name(array.dtype)
        is_plain = not (array.is_neg() or array.is_conj())
        device = array.get_device()
        return View(array, TorchBackend, address, shape, dtype, device, strides, is_plain)

    def output_address(self, out: Array, shape: tuple[int, ...], dtype: str) -> int:
        found = out.shape, dtype_name(out.dtype), out.is_cuda, out.get_device()
        fits = found == (shape, dtype, self.on_gpu, self.device)
        return out.data_ptr() if fits and out.is_contiguous() and not out.is_neg() else 0

    @staticmethod
    def is_ordinary(kind: type) -> bool:
        return kind in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter)

    def empty(self, shape: Sequence[int], dtype: str, zeroed: bool = False) -> Array:
        torch = sys.modules["torch"]
        make, device = torch.zeros if zeroed else torch.empty, self.device if self.on_gpu else "cpu"
        if self.given_stream is None:  # Even an empty context costs half a microsecond.
            return make(shape, dtype=getattr(torch, dtype), device=device)
        with self.on_stream():
            return make(shape, dtype=getattr(torch, dtype), device=device)

    def allocator(self, like: Array, zeroed: bool) -> Callable[[], Array]:
        if zeroed and self.given_stream is None:
            empty = self.allocator(like, False)
            return lambda: empty().zero_()
        plain = super().allocator(like, zeroed)
        if self.given_stream is not None:
            return plain
        # Inductor's code allocates with these functions, which skip the dispatcher and so take
        # half the time. The one for CUDA knows only the current device.
        torch, device = sys.modules["torch"], self.device
        guards = torch._C._dynamo.guards
        make = guards._empty_strided_cuda if self.on_gpu else guards._empty_strided_cpu
        quick = partial(make, tuple(like.shape), like.stride(), like.dtype)
        if not self.on_gpu or self.gpu_count() == 1:
            return quick
        current_device = torch._C._cuda_getDevice
        return lambda: quick() if current_device() == device else plain()

    def contiguous(self, array: Array) -> Array:
        with self.on_stream():
            return array.detach().resolve_neg().resolve_conj().contiguous()

    def upload(self, array: NDArray[Any]) -> Array:
        torch = sys.modules["torch"]
        with self.on_stream():
            if array.dtype.isbuiltin != 2:
                return torch.tensor(array, device=self.name)
            # torch cannot read the types that ml_dtypes adds to numpy, so they cross as bytes.
            raw = torch.tensor(array.reshape(-1).view(np.uint8), device=self.name)
            return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)

    def stream(self) -> int:
        if self.given_stream is not None or not self.on_gpu:
            return self.given_stream or 0
        # The public current_stream() builds an object, which costs several microseconds.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(self.device)

    def stream_getter(self) -> Callable[[], int]:
        if self.given_stream is not None:
            return self.stream
        return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, self.device)

    def on_stream(self) -> AbstractContextManager[object]:
        if self.given_stream is None:
            return nullcontext()
        cuda = sys.modules["torch"].cuda
        if self.given_stream == 0:
            return cuda.stream(cuda.default_stream(self.device))
        return cuda.stream(cuda.ExternalStream(self.given_stream, self.device))

    def is_capturing(self) -> bool:
        with self.on_stream():
            return self.on_gpu and bool(sys.modules["torch"].cuda.is_current_stream_capturing())

    def synchronize(self) -> None:
        if self.on_gpu:
            sys.modules["torch"].cuda.synchronize(self.device)

    @staticmethod
    def gpu_count() -> int:
        return sys.modules["torch"].cuda.device_count()

    @staticmethod
    def write_marker() -> Callable[[Sequence[Array]], None]:
        # Autograd then refuses a backward pass that needs the values that were overwritten.
        return sys.modules["torch"]._C._increment_version
