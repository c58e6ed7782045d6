"""Brings any framework's arrays to numpy, without importing one, and walks over large ones."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import checks
from .floats import type_name

# A numpy, torch, CuPy or JAX array. They have no base class in common.
Array: TypeAlias = Any

# Large arrays are worked on in pieces of this size, which bounds the memory of temporaries.
BAND_ELEMENTS = 1 << 18


def is_torch(array: Array) -> bool:
    """Return whether an array is a torch tensor."""
    return hasattr(array, "detach")


def is_cupy(array: Array) -> bool:
    """Return whether an array is CuPy's."""
    return hasattr(array, "get") and hasattr(array, "__cuda_array_interface__")


def to_numpy(argument: str, array: Array) -> tuple[NDArray[Any], str]:
    """Return an array on the host, and the name of its own dtype. Errors name `argument`.

    Memory that is already on the host is shared. A torch tensor of a one-byte type arrives as
    uint8, since numpy does not have all of those types.
    """
    if not hasattr(array, "dtype"):
        raise TypeError(f"{argument} is a {type(array).__name__}; expected an array")
    checks.element_count(argument, array.shape)
    name = type_name(array.dtype)
    if is_torch(array):
        torch, tensor = sys.modules["torch"], array.detach().cpu().resolve_neg()
        if name == "bfloat16":
            return tensor.view(torch.int16).numpy().view(name), name
        return (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).numpy(), name
    return np.asarray(array.get() if is_cupy(array) else array), name


def host_array(argument: str, values: Array) -> NDArray[Any]:
    """Return `values` as a numpy array of their own dtype: `np.asarray` for every framework."""
    array, name = to_numpy(argument, values if hasattr(values, "dtype") else np.asarray(values))
    return array.view(name) if array.dtype == np.uint8 and name in np.sctypeDict else array


def zeros(shape: Sequence[int], dtype: str, beside: Array) -> Array:
    """Return an array of zeros in the framework of another array, and on its device."""
    if is_torch(beside):
        return beside.new_zeros(shape, dtype=getattr(sys.modules["torch"], dtype))
    if is_cupy(beside):
        with beside.device:
            return sys.modules["cupy"].zeros(shape, dtype)
    return np.zeros(shape, dtype)


def moved_beside(values: Array, beside: Array) -> Array:
    """Return an array in the framework of another array, and on its device."""
    if is_torch(beside):
        return sys.modules["torch"].as_tensor(values, device=beside.device)
    if is_cupy(beside):
        with beside.device:
            return sys.modules["cupy"].asarray(values)
    return np.asarray(values)


def joined(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Concatenate arrays of any one framework into a new, contiguous one."""
    first = arrays[0]
    if is_torch(first):
        return sys.modules["torch"].cat(list(arrays), axis).contiguous()
    module = sys.modules["cupy"] if is_cupy(first) else np
    return module.ascontiguousarray(module.concatenate(arrays, axis))


def indices(rows: int, cols: int) -> tuple[NDArray[np.intp], ...]:
    """Return a matrix's row numbers and column numbers, as arrays that broadcast to its shape.

    An empty matrix may be 2^42 long the other way, so then neither array has any element.
    """
    if rows and cols:
        return tuple(np.indices((rows, cols), sparse=True))
    return (np.empty((rows, cols), np.intp),) * 2


def bands(rows: int, cols: int, elements: int = BAND_ELEMENTS) -> Iterator[slice]:
    """Cut a matrix into bands of whole rows, of about this many elements. An empty one has none."""
    step = max(1, elements // max(1, cols))
    return (slice(top, min(top + step, rows)) for top in range(0, rows if cols else 0, step))
