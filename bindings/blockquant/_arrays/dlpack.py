"""Reads the DLPack tensors of frameworks that have no backend here.

numpy's own importer refuses bfloat16 and FP8, so this file reads the producer's struct itself.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cffi
import numpy as np
from numpy.typing import NDArray

from blockquant_spec._support.arrays import Array

from .base import HOST

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged

# numpy's name for each DLDataTypeCode. The width in bits fills the gap.
_FP8_TYPES = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_TYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_TYPE_NAMES |= {code: f"float8_{name}" for code, name in enumerate(_FP8_TYPES, 7)}

# The layouts of DLPack 1.x. An unversioned capsule's struct begins with its DLTensor.
_ffi: Any = cffi.FFI()
_ffi.cdef("""
    typedef struct { uintptr_t data; int32_t device_type, device_id, ndim; uint8_t code, bits;
                     uint16_t lanes; int64_t *shape, *strides; uint64_t byte_offset; } DLTensor;
    typedef struct { uint32_t major, minor; void *manager_ctx, *deleter; uint64_t flags;
                     DLTensor dl_tensor; } DLManagedTensorVersioned;
""")
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(argument: str, tensor: Array) -> int:
    """Return the CUDA ordinal of a DLPack tensor, or HOST."""
    if isinstance(tensor, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(
            f"{argument} is a JAX tracer, which has no memory; call blockquant outside jax.jit, "
            "jax.grad and jax.vmap, or through jax.pure_callback"
        )
    if not hasattr(tensor, "__dlpack_device__"):
        raise TypeError(
            f"{argument} is a {type(tensor).__name__}; expected a numpy array or a DLPack tensor"
        )
    with naming(argument, tensor):
        kind, ordinal = map(int, tensor.__dlpack_device__())
    if kind not in _HOST_DEVICES + _CUDA_DEVICES:
        raise ValueError(f"{argument} is on DLPack device type {kind}; expected the CPU or CUDA")
    return HOST if kind in _HOST_DEVICES else ordinal


@contextmanager
def naming(argument: str, tensor: Array) -> Iterator[None]:
    """Say which argument it was, if another library refuses to export or import a tensor."""
    try:
        yield
    except (BufferError, RuntimeError) as error:
        kind = f"{type(tensor).__name__} of {getattr(tensor, 'dtype', 'unknown dtype')}"
        raise TypeError(f"{argument} is a {kind}, which DLPack cannot pass on: {error}") from error


def to_numpy(argument: str, tensor: Array) -> NDArray[Any]:
    """Return a read-only numpy array over the memory of a tensor on the host."""
    with naming(argument, tensor):
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1))
        except TypeError:  # The producer is older than DLPack 1.0.
            capsule = tensor.__dlpack__()
    pointer = _capsule_pointer(capsule, kind := _capsule_name(capsule))
    source = _ffi.cast("DLTensor *", pointer)
    if kind == b"dltensor_versioned":
        managed = _ffi.cast("DLManagedTensorVersioned *", pointer)
        if managed.major != 1:
            raise TypeError(f"{argument} has DLPack version {managed.major}; expected 1")
        source = managed.dl_tensor
    name = _TYPE_NAMES.get(source.code, "").format(source.bits)
    if name not in np.sctypeDict or np.dtype(name).itemsize * 8 != source.bits or source.lanes != 1:
        raise TypeError(
            f"{argument} has DLPack type code {source.code}, with {source.lanes} x {source.bits} "
            "bits; expected a number type of whole bytes"
        )
    size, axes = source.bits // 8, range(source.ndim)
    shape = tuple(source.shape[axis] for axis in axes)
    if 0 in shape:  # Its address may be null, which numpy refuses.
        return np.empty(shape, name)
    interface = {
        "version": 3,
        "data": (source.data + source.byte_offset, True),
        "typestr": f"|V{size}",
        "shape": shape,
        "strides": tuple(source.strides[axis] * size for axis in axes) if source.strides else None,
    }
    # The array holds the capsule, whose destructor gives the memory back to the producer.
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(name)
