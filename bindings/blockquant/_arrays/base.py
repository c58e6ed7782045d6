"""What the bindings need of an array framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, TypeAlias

from numpy.typing import NDArray

from blockquant_spec import Quantized
from blockquant_spec._support.arrays import Array, host_array
from blockquant_spec._support.floats import type_name

HOST = -1

# A torch or CuPy stream, an object with __cuda_stream__, a handle, or None for the current stream.
Stream: TypeAlias = Any

dtype_name = cache(type_name)


@dataclass(slots=True)
class View:
    """Where an array's elements lie in memory. It keeps the array alive."""

    array: Array
    backend: "type[ArrayBackend]"
    address: int
    shape: tuple[int, ...]
    dtype: str
    device: int  # a CUDA ordinal, or HOST
    strides: tuple[int, ...] | None  # in bytes; None if the array is C-contiguous
    is_plain: bool  # False if the memory is byte-swapped, or the values are lazily negated


class ArrayBackend(ABC):
    """One framework on one device and stream. Allocations and copies are ordered on the stream."""

    module: ClassVar[str]  # the framework's name
    array_class: ClassVar[str]  # the name of its arrays' class
    address: Callable[[Array], int]  # gives the address of an array's first element
    # These are Python expressions of an array `{0}`, for function_writer.py. The first changes when
    # anything in `view` but the address does. The second is the address, where `{1}` is `address`.
    layout_source: ClassVar[str]
    address_source: ClassVar[str] = "{1}({0})"

    def __init__(self, device: int = HOST, stream: Stream = None) -> None:
        self.device, self.on_gpu = device, device != HOST
        if stream is not None and not self.on_gpu:
            raise ValueError(f"stream is {stream!r}, but the input is on the CPU; expected None")
        self.given_stream = None if stream is None else stream_handle(stream)

    @property
    def name(self) -> str:
        """The device as a user names it: "cpu" or "cuda:N"."""
        return f"cuda:{self.device}" if self.on_gpu else "cpu"

    @staticmethod
    @abstractmethod
    def view(array: Array) -> View:
        """Describe an array of this framework."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str, zeroed: bool = False) -> Array:
        """Allocate a C-contiguous array."""

    @abstractmethod
    def contiguous(self, array: Array) -> Array:
        """Return an array of this framework as a plain, C-contiguous one."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Array:
        """Return a numpy array as one of this framework, on this device."""

    def output_address(self, out: Array, shape: tuple[int, ...], dtype: str) -> int:
        """Return the address of a plain, contiguous, writable array like this, on this device.

        It is a shortcut for the usual `out`. 0 sends the array through the checks of its `View`.
        """
        return 0

    @staticmethod
    def is_ordinary(kind: type) -> bool:
        """Tell whether arrays of this class are only memory, with no behaviour of their own."""
        return True

    def download(self, array: Array) -> NDArray[Any]:
        """Return an array of this framework as a numpy array."""
        with self.on_stream():
            return host_array("the array", array)

    def stream(self) -> int:
        """Return the handle of the stream that was given, or else of the current one."""
        return 0

    def stream_getter(self) -> Callable[[], int]:
        """Return the quickest way to do `stream` again and again."""
        return self.stream

    def on_stream(self) -> AbstractContextManager[object]:
        """Return a context in which the framework works on this device and stream."""
        return nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work that the device has been given."""

    def allocator(self, like: Array, zeroed: bool) -> Callable[[], Array]:
        """Return the quickest way to repeat the `empty` that made an array, without holding it."""
        return partial(self.empty, tuple(like.shape), dtype_name(like.dtype), zeroed)

    def is_capturing(self) -> bool:
        """Tell whether the call's stream is being captured into a graph."""
        return False

    @staticmethod
    def gpu_count() -> int:
        """Return the number of GPUs that the framework can use."""
        return 0

    @staticmethod
    def write_marker() -> Callable[[Sequence[Array]], None]:
        """Return a function that tells the framework of arrays that a kernel has overwritten."""
        return lambda arrays: None


def transfer(q: Quantized, move: Callable[[Array], Array]) -> Quantized:
    """Return q with `move`, such as a backend's `upload`, applied to its arrays."""
    tensor_scale = None if q.tensor_scale is None else move(q.tensor_scale)
    return Quantized.of(q.geometry, q.shape, move(q.data), move(q.scales), tensor_scale)


def stream_handle(stream: Stream) -> int:
    """Return the cudaStream_t of a framework's stream, or check one that is given as an int."""
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if hasattr(stream, "ptr"):
        return int(stream.ptr)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if type(stream) is not int or stream < 0:
        raise TypeError(f"stream is {stream!r}; expected a torch or CuPy stream, or its handle")
    return stream
