"""The array frameworks that a call can take its operands from.

Each framework has one subclass of `ArrayBackend`. The arrays of any other come in through DLPack.
"""

import importlib.util
import sys

from blockquant_spec._support import checks
from blockquant_spec._support.arrays import Array

from ..errors import UnsupportedError
from . import dlpack
from .base import HOST, ArrayBackend, Stream, View
from .cupy import CupyBackend
from .numpy import NumpyBackend
from .torch import TorchBackend

GPU_BACKENDS = {backend.module: backend for backend in (TorchBackend, CupyBackend)}

BACKENDS_BY_TYPE: dict[type, type[ArrayBackend]] = {}


def backend_of(array: object) -> type[ArrayBackend] | None:
    """Return the backend of an array's own framework, or None if it has none."""
    if type(array) not in BACKENDS_BY_TYPE:
        for backend in (NumpyBackend, *GPU_BACKENDS.values()):
            # A framework that has not been imported cannot have made the array.
            if isinstance(array, getattr(sys.modules.get(backend.module), backend.array_class, ())):
                BACKENDS_BY_TYPE[type(array)] = backend
    return BACKENDS_BY_TYPE.get(type(array))


def view_of(argument: str, array: Array, stream: Stream = None) -> View:
    """Describe an array of any framework, without copying it. Errors name `argument`.

    The producer of a DLPack tensor is asked to make it ready on `stream`.
    """
    backend = BACKENDS_BY_TYPE.get(type(array)) or backend_of(array)
    if backend is None:
        return view_of(argument, as_array(argument, array, stream))
    view = backend.view(array)
    checks.element_count(argument, view.shape)
    return view


def as_array(argument: str, tensor: Array, stream: Stream) -> Array:
    """Wrap a DLPack tensor in numpy, or on a GPU in torch or CuPy, which can allocate results."""
    device = dlpack.device_of(argument, tensor)
    if device == HOST:
        return dlpack.to_numpy(argument, tensor)
    for name in sorted(GPU_BACKENDS, key=lambda name: name not in sys.modules):
        if importlib.util.find_spec(name):
            framework = importlib.import_module(name)
            # Both frameworks give the producer their current stream.
            with GPU_BACKENDS[name](device, stream).on_stream(), dlpack.naming(argument, tensor):
                return framework.from_dlpack(tensor)
    raise TypeError(
        f"{argument} is a {type(tensor).__name__} on a GPU; install torch or CuPy, whose "
        "allocator will hold the results"
    )


def resolve_input(argument: str, array: Array, stream: Stream) -> tuple[View, ArrayBackend]:
    """Describe the main input of a call, and return the backend on which the call runs."""
    view = view_of(argument, array, stream)
    return view, view.backend(view.device, stream)


def resolve_cpu_input(op: str, argument: str, array: Array) -> tuple[View, ArrayBackend]:
    """Do `resolve_input` for an op that has no GPU kernel."""
    view, backend = resolve_input(argument, array, None)
    if backend.on_gpu:
        where = f"{argument} is on {backend.name}"
        raise UnsupportedError(f"{where}, but {op} runs only on the CPU; copy it there")
    return view, backend


def is_on_gpu(argument: str, value: object) -> bool:
    """Tell whether a value is an array that the host cannot read without synchronizing."""
    if hasattr(value, "is_cuda"):
        return bool(value.is_cuda)
    is_foreign = hasattr(value, "__dlpack__") and backend_of(value) is not NumpyBackend
    return is_foreign and dlpack.device_of(argument, value) != HOST
