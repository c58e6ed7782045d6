"""One call into the library: its context, and the arrays that it reads and writes.

A binding resolves its main input, makes a `Call`, checks its other arguments, asks the call for
the address of each operand, and runs it. Inputs that need a copy come last, so that a bad argument
is refused before any work is done.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from blockquant_spec._support import checks
from blockquant_spec._support.arrays import Array

from .._arrays import BACKENDS_BY_TYPE, backend_of, view_of
from .._arrays.base import HOST, ArrayBackend, View
from .._arrays.numpy import NumpyBackend
from .library import CData, Struct, check, ffi, lib
from .recording import Allocation, Recording

Shape = tuple[int, ...]


class FloatFormat(NamedTuple):
    code: int  # a bq_dtype
    itemsize: int


@dataclass(frozen=True, eq=False)
class Overrides:
    """What `use_kernel`, `plan_for` and `repeatable` change about the calls of one thread."""

    kernels: Mapping[str, CData] = field(default_factory=dict)  # the forced kernel's name, by op
    card: CData = None  # a bq_card, for which calls are planned instead of being run
    planned: CData = None  # the bq_plan that such a dry run fills
    planned_matmul: CData = ffi.NULL  # the bq_matmul_plan, likewise
    recording: Recording | None = None  # which notes what the calls do


FLOAT_FORMATS = {
    "float32": FloatFormat(lib.BQ_FLOAT32, 4),
    "bfloat16": FloatFormat(lib.BQ_BFLOAT16, 2),
    "float16": FloatFormat(lib.BQ_FLOAT16, 2),
}
NUMPY = NumpyBackend()
overrides = ContextVar("overrides", default=Overrides())  # noqa: B039

_MOST_SCRATCH_BYTES = 1 << 13  # Beside a call with a larger workspace, allocating is cheap.

_new_context, _new_matrix = Struct("bq_context"), Struct("bq_matrix")


class Call:
    """Holds every array whose address it gives out, so that they outlive the C call."""

    def __init__(self, op: str, backend: ArrayBackend, threads: int | None) -> None:
        self.backend = backend
        self.inputs: list[Array] = []
        self._overwritten: dict[type[ArrayBackend], list[Array]] = {}
        self.context = context = _new_context()
        if threads is not None:
            context.threads = checked_threads(threads)
        self.stream = backend.stream() if backend.on_gpu else None
        if backend.on_gpu:
            context.backend, context.device = lib.BQ_CUDA, backend.device
            context.stream = self.stream
        self.overrides = chosen = overrides.get()
        self.recording = chosen.recording
        if op in chosen.kernels:
            context.kernel = chosen.kernels[op]
        if chosen.card:
            context.card, context.planned = chosen.card, chosen.planned

    def run(self, function: Callable[..., int], *arguments: Any, writes: bool = True) -> None:
        """Call a C function with the context and these arguments, and raise if it fails."""
        check(function(self.context, *arguments))
        written = self._overwritten.items() if writes and not self.overrides.card else ()
        for backend, arrays in written:
            backend.write_marker()(arrays)
        if self.recording:
            self.recording.add_step(self.backend, function, (self.context, *arguments))
            self.recording.inputs += self.inputs
            self.recording.written += written

    def prevent_repeats(self) -> None:
        """Say that each call like this must be made in full, as for a warning that it gives."""
        if self.recording:
            self.recording.is_repeatable = False

    def empty(self, shape: Shape, dtype: str, zeroed: bool = False) -> Array:
        """Allocate a result, in the framework and on the device of the call."""
        return self._allocate(self.backend, shape, dtype, zeroed)

    def _allocate(self, backend: ArrayBackend, shape: Shape, dtype: str, zeroed: bool) -> Array:
        array = backend.empty(shape, dtype, zeroed)
        if self.recording:
            self.recording.allocations.append(Allocation(array, backend, zeroed))
        return array

    def view(self, argument: str, array: Array | View) -> View:
        """Describe an array of any framework, which must be on the call's device."""
        if type(array) is not View:
            array = view_of(argument, array, self.stream)
        if array.device != self.backend.device:
            devices = array.device, self.backend.device
            found, wanted = ("the CPU" if index == HOST else f"cuda:{index}" for index in devices)
            raise ValueError(f"{argument} is on {found}; expected {wanted}, where the input is")
        return array

    def read(self, view: View, in_place: bool = False) -> View:
        """Return an input as the kernel will read it, which is a copy unless it is contiguous.

        `in_place` says that the kernel can follow this view's strides.
        """
        if not view.is_plain or (view.strides is not None and not in_place):
            backend = self.backend
            if view.backend is not type(backend):
                backend = view.backend(view.device, self.stream)
            view = backend.view(backend.contiguous(view.array))
        self.inputs.append(view.array)
        return view

    def input(self, argument: str, array: Array | View, shape: Shape, dtype: str) -> int:
        """Check an input, and return the address of its elements in row-major order."""
        return self.read(_matching(argument, self.view(argument, array), shape, dtype)).address

    def input_matrix(self, argument: str, view: View, rows: int, cols: int) -> CData:
        """Return the bq_matrix of an input. It is copied unless its rows are evenly spaced."""
        code, itemsize = float_format(argument, view)
        pitch = _row_pitch(view, cols, itemsize) if view.is_plain else None
        address = self.read(view, in_place=pitch is not None).address
        return _new_matrix(dtype=code, data=address, rows=rows, cols=cols, pitch=pitch or 0)

    def output(self, argument: str, out: Array, shape: Shape, dtype: str) -> tuple[Array, int]:
        """Return the caller's `out`, checked, or a new array if that is None; and its address."""
        if out is None:
            out = self.empty(shape, dtype)
            return out, self.backend.address(out)
        return out, self.output_address(argument, out, shape, dtype)

    def output_address(self, argument: str, out: Array, shape: Shape, dtype: str) -> int:
        """Check a contiguous array of the caller's that the kernel will write."""
        is_own = BACKENDS_BY_TYPE.get(type(out)) is type(self.backend)
        if is_own and (address := self.backend.output_address(out, shape, dtype)):
            self._overwritten.setdefault(type(self.backend), []).append(out)
            return address
        view = self.output_view(argument, out)
        if view.strides is not None:
            raise ValueError(f"{argument} has strides {view.strides}; expected a contiguous array")
        return _matching(argument, view, shape, dtype).address

    def output_view(self, argument: str, out: Array) -> View:
        """Check that the kernel may write an array of the caller's, whatever its strides."""
        backend = backend_of(out)
        if backend is None:
            kind = type(out).__name__
            raise TypeError(f"{argument} is a {kind}; expected a numpy, torch or CuPy array")
        view = self.view(argument, backend.view(out))
        if not view.is_plain or (backend is NumpyBackend and not out.flags.writeable):
            fault = "read-only or byte-swapped" if backend is NumpyBackend else "lazily negated"
            raise ValueError(f"{argument} is {fault}; expected a plain array")
        self._overwritten.setdefault(backend, []).append(out)
        return view

    def upload(self, array: NDArray[Any]) -> Array:
        """Return a small numpy array as an operand. A CPU kernel can read it where it is."""
        return self.backend.upload(array) if self.backend.on_gpu else array

    def workspace(self, size: int) -> int:
        """Allocate this many bytes for the length of the call, and return their address."""
        backend = self.backend if self.backend.on_gpu else NUMPY  # numpy allocates fastest.
        self._workspace = self._allocate(backend, (-(-size // 8),), "int64", False)
        if self.recording and backend is NUMPY and size <= _MOST_SCRATCH_BYTES:
            self.recording.scratch.append(self.recording.allocations.pop().array)
        return backend.address(self._workspace)


@contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    """Change fields of this thread's `Overrides` for the length of a block."""
    token = overrides.set(replace(overrides.get(), **changes))
    try:
        yield
    finally:
        overrides.reset(token)


def checked_threads(threads: int | None) -> int:
    """Return a thread count as the library takes it, where 0 asks for the default."""
    return 0 if threads is None else checks.integer("threads", threads, lib.BQ_MAX_THREADS + 1, 1)


def float_format(argument: str, view: View) -> FloatFormat:
    """Return the format of an operand that must hold floats."""
    if view.dtype not in FLOAT_FORMATS:
        expected = "float32, bfloat16 or float16"
        raise TypeError(f"{argument}'s dtype is {view.dtype}; expected {expected}")
    return FLOAT_FORMATS[view.dtype]


def check_out(view: View, shape: Shape, dtype: str | None) -> None:
    """Refuse an `out` of another shape or dtype. None leaves the dtype to `output_matrix`."""
    if view.shape != shape or view.dtype != (dtype or view.dtype):
        expected = f"{dtype or 'floats'} of shape {shape}"
        raise ValueError(f"out is {view.dtype} of shape {view.shape}; expected {expected}")


def output_matrix(view: View, rows: int, cols: int) -> CData:
    """Return the bq_matrix of an output, whose rows may have gaps between them."""
    code, itemsize = float_format("out", view)
    pitch = _row_pitch(view, cols, itemsize)
    if pitch is None:
        raise ValueError(f"out has strides {view.strides}; expected contiguous rows at one pitch")
    return _new_matrix(dtype=code, data=view.address, rows=rows, cols=cols, pitch=pitch)


def _row_pitch(view: View, cols: int, itemsize: int) -> int | None:
    """Return the bytes from row to row, 0 for a contiguous array, or None if there is no pitch."""
    if view.strides is None:
        return 0
    if view.shape[-1] != cols or (cols > 1 and view.strides[-1] != itemsize):
        return None
    pitch = expected = None
    for size, stride in zip(view.shape[-2::-1], view.strides[-2::-1], strict=True):
        if size == 1:
            continue
        if pitch is None:
            pitch = stride
        elif stride != expected:
            return None
        expected = stride * size
    return pitch if pitch is not None and pitch >= cols * itemsize else None


def _matching(argument: str, view: View, shape: Shape, dtype: str) -> View:
    """Check a view's dtype and shape. Any array of one element will do for a scalar."""
    if view.dtype != dtype:
        raise TypeError(f"{argument} is {view.dtype}; expected {dtype}")
    if view.shape != shape and (shape or math.prod(view.shape) != 1):
        raise ValueError(f"{argument} has shape {view.shape}; expected {shape}")
    return view
