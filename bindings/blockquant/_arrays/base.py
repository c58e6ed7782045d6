"""Where a call runs: a kind of array, a device and a stream. One small class per framework."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from blockquant_spec._support import checks
from blockquant_spec._support.floats import type_name

from . import dlpack

HOST = -1

# Kernels stream large outputs past the caches, but only in whole lines, which numpy does not align.
_STREAMING_BYTES = 1 << 18
_CACHE_LINE = 64


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str
    device: int  # a CUDA ordinal, or HOST
    strides: tuple[int, ...] | None  # in bytes; None if the array is C-contiguous


class Place(ABC):
    """Makes and reads arrays for one call. Its allocations are ordered on the call's stream."""

    def __init__(self, device: int, stream: Any) -> None:
        self.device = device
        self.on_gpu = device != HOST
        self._stream_is_given = stream is not None
        if stream is None:
            self.stream = self._current_stream() if self.on_gpu else 0
        elif self.on_gpu:
            self.stream = _stream_handle(stream)
        else:
            raise ValueError(f"stream is {stream!r}, but the input is on the CPU; expected None")

    @staticmethod
    @abstractmethod
    def view(array: Any) -> View: ...

    address: Callable[[Any], int]

    def stream_now(self) -> int:
        """The stream of a later call with the same `stream` argument."""
        return self.stream if self._stream_is_given else self._current_stream()

    @staticmethod
    def plain(array: Any) -> Any:
        """An array whose memory holds its values as the machine reads them."""
        return array

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str, zeroed: bool = False) -> Any: ...

    @abstractmethod
    def contiguous(self, array: Any) -> Any:
        """A C-contiguous copy of an array of this kind."""

    @abstractmethod
    def upload(self, array: np.ndarray[Any, Any]) -> Any: ...

    def _current_stream(self) -> int:
        return 0

    def read(self, argument: str, array: Any) -> tuple[Any, View]:
        """Any array on this device, made contiguous. Keep the first result until the call ends."""
        array, kind = adopt(argument, array)
        view = self._on_this_device(argument, kind.view(array))
        if view.strides is not None:
            array = kind(self.device, self.stream if self.on_gpu else None).contiguous(array)
            view = kind.view(array)
        return array, view

    def input_address(
        self,
        argument: str,
        array: Any,
        shape: tuple[int, ...],
        dtype: str,
        keep: list[Any],
        view: View | None = None,
    ) -> int:
        """`view` is for an array that `locate` has already viewed."""
        if view is None or view.strides is not None:
            array, view = self.read(argument, array)
        keep.append(array)
        return _matching(argument, view, shape, dtype).address

    def output_address(self, argument: str, array: Any, shape: tuple[int, ...], dtype: str) -> int:
        view = self.output_view(argument, array)
        if view.strides is not None:
            raise ValueError(f"{argument} has strides {view.strides}; expected a contiguous array")
        if view.shape != shape or view.dtype != dtype:
            _matching(argument, view, shape, dtype)
        return view.address

    def output_view(self, argument: str, array: Any) -> View:
        kind = _KINDS.get(type(array)) or _kind_of(array)
        if kind is None:
            raise TypeError(
                f"{argument} is a {type(array).__name__}; expected a numpy, torch or CuPy array"
            )
        if kind is NumpyPlace and not (array.flags.writeable and array.dtype.isnative):
            raise ValueError(f"{argument} is read-only or byte-swapped; expected a plain array")
        if kind is TorchPlace and array.is_neg():
            raise ValueError(f"{argument} is a lazily negated view; expected a plain tensor")
        return self._on_this_device(argument, kind.view(array))

    def _on_this_device(self, argument: str, view: View) -> View:
        if view.device != self.device:
            raise ValueError(
                f"{argument} is on {_device_name(view.device)}; expected "
                f"{_device_name(self.device)}, where the input is"
            )
        return view


class NumpyPlace(Place):
    address = attrgetter("ctypes.data")

    @staticmethod
    def view(array: Any) -> View:
        strides = None if array.flags.c_contiguous else array.strides
        return View(array.ctypes.data, array.shape, _dtype_name(array.dtype), HOST, strides)

    @staticmethod
    def plain(array: Any) -> Any:
        array = np.asarray(array)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def empty(self, shape: Sequence[int], dtype: str, zeroed: bool = False) -> Any:
        make = np.zeros if zeroed else np.empty
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _STREAMING_BYTES:
            return make(shape, dtype)
        buffer = make(size + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _CACHE_LINE)

    def contiguous(self, array: Any) -> Any:
        return array.copy()

    def upload(self, array: np.ndarray[Any, Any]) -> Any:
        return array


class TorchPlace(Place):
    address = methodcaller("data_ptr")

    @staticmethod
    def view(array: Any) -> View:
        device = array.get_device()
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"a tensor is on {array.device}; expected the CPU or a CUDA device")
        strides = None
        if not array.is_contiguous():
            strides = tuple(stride * array.element_size() for stride in array.stride())
        return View(array.data_ptr(), array.shape, _dtype_name(array.dtype), device, strides)

    @staticmethod
    def plain(array: Any) -> Any:
        return array.resolve_neg().resolve_conj() if array.is_neg() or array.is_conj() else array

    def empty(self, shape: Sequence[int], dtype: str, zeroed: bool = False) -> Any:
        torch = sys.modules["torch"]
        make = torch.zeros if zeroed else torch.empty
        with self._on_stream():
            return make(shape, dtype=getattr(torch, dtype), device=self._torch_device())

    def contiguous(self, array: Any) -> Any:
        with self._on_stream():
            return array.detach().contiguous()

    def upload(self, array: np.ndarray[Any, Any]) -> Any:
        with self._on_stream():
            return sys.modules["torch"].tensor(array, device=self._torch_device())

    def _torch_device(self) -> int | str:
        return self.device if self.on_gpu else "cpu"

    def _current_stream(self) -> int:
        # The public current_stream() builds an object, which costs several microseconds.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(self.device))

    def _on_stream(self) -> AbstractContextManager[Any]:
        if not self._stream_is_given:
            return nullcontext()
        cuda = sys.modules["torch"].cuda
        stream = cuda.default_stream(self.device)
        if self.stream:
            stream = cuda.ExternalStream(self.stream, self.device)
        manager: AbstractContextManager[Any] = cuda.stream(stream)
        return manager


class CupyPlace(Place):
    address = attrgetter("data.ptr")

    @staticmethod
    def view(array: Any) -> View:
        strides = None if array.flags.c_contiguous else array.strides
        name = _dtype_name(array.dtype)
        return View(array.data.ptr, array.shape, name, array.device.id, strides)

    def empty(self, shape: Sequence[int], dtype: str, zeroed: bool = False) -> Any:
        cupy = sys.modules["cupy"]
        with self._on_stream():
            return (cupy.zeros if zeroed else cupy.empty)(shape, np.dtype(dtype))

    def contiguous(self, array: Any) -> Any:
        with self._on_stream():
            return array.copy(order="C")

    def upload(self, array: np.ndarray[Any, Any]) -> Any:
        with self._on_stream():
            return sys.modules["cupy"].asarray(array)

    def _current_stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.device).ptr)

    def _on_stream(self) -> AbstractContextManager[Any]:
        cuda = sys.modules["cupy"].cuda
        stack = ExitStack()
        stack.enter_context(cuda.Device(self.device))
        if self._stream_is_given:
            stack.enter_context(cuda.Stream.from_external(_ForeignStream(self.stream)))
        return stack


class _ForeignStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


_KINDS: dict[type, type[Place]] = {}


def adopt(argument: str, array: Any) -> tuple[Any, type[Place]]:
    """An array of a kind that we know, and that kind. Other DLPack tensors are wrapped."""
    kind = _KINDS.get(type(array)) or _kind_of(array)
    if kind is not None:
        checks.element_count(argument, array.shape)
        return kind.plain(array), kind
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{argument} is a {type(array).__name__}; expected a numpy array or a DLPack tensor"
        )
    return adopt(argument, dlpack.wrap(argument, array))


def locate(argument: str, array: Any, stream: Any) -> tuple[Any, View, Place]:
    """The main input of a call, which decides where the call runs."""
    array, kind = adopt(argument, array)
    view = kind.view(array)
    return array, view, kind(view.device, stream)


def is_on_gpu(value: Any) -> bool:
    """Whether this is an array that the host cannot read without synchronizing."""
    if getattr(value, "is_cuda", False):
        return True
    return hasattr(value, "__dlpack_device__") and dlpack.is_on_gpu(value)


def _kind_of(array: Any) -> type[Place] | None:
    """A framework that has not been imported cannot have made the array, so none is imported."""
    for module, name, kind in (
        ("numpy", "ndarray", NumpyPlace),
        ("torch", "Tensor", TorchPlace),
        ("cupy", "ndarray", CupyPlace),
    ):
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            _KINDS[type(array)] = kind
            return kind
    return None


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if hasattr(stream, "ptr"):
        return int(stream.ptr)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if type(stream) is not int or stream < 0:
        raise TypeError(f"stream is {stream!r}; expected a torch or CuPy stream, or its handle")
    return stream


def _matching(argument: str, view: View, shape: tuple[int, ...], dtype: str) -> View:
    if view.dtype != dtype:
        raise TypeError(f"{argument} is {view.dtype}; expected {dtype}")
    is_scalar = shape == () and all(size == 1 for size in view.shape)
    if view.shape != shape and not is_scalar:
        raise ValueError(f"{argument} has shape {tuple(view.shape)}; expected {shape}")
    return view


def _device_name(device: int) -> str:
    return "the CPU" if device == HOST else f"cuda:{device}"


_dtype_name = cache(type_name)
