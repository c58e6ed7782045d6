"""Wraps, without a copy, DLPack tensors of frameworks that places.py does not know."""

import ctypes
import importlib
import importlib.util
import sys
from typing import Any

import ml_dtypes
import numpy as np

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode

# Where a capsule of each name keeps its DLTensor's type code.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_on_gpu(tensor: Any) -> bool:
    return tensor.__dlpack_device__()[0] in _CUDA_DEVICES


def wrap(argument: str, tensor: Any) -> Any:
    """As numpy on the host. On a GPU, as torch or CuPy, since results need an allocator."""
    device_type = tensor.__dlpack_device__()[0]
    if device_type in _HOST_DEVICES:
        relabelled = _BfloatAsUnsigned(tensor)
        array = np.from_dlpack(relabelled)
        return array.view(ml_dtypes.bfloat16) if relabelled.was_bfloat else array
    if device_type not in _CUDA_DEVICES:
        raise ValueError(
            f"{argument} is on DLPack device type {int(device_type)}; expected the CPU or CUDA"
        )
    for name in sorted(("torch", "cupy"), key=lambda name: name not in sys.modules):
        if importlib.util.find_spec(name):
            return importlib.import_module(name).from_dlpack(tensor)
    raise TypeError(
        f"{argument} is a {type(tensor).__name__} on a GPU; install torch or CuPy, whose "
        "allocator will hold the results"
    )


class _BfloatAsUnsigned:
    """numpy refuses DLPack's bfloat16, so pass it on as uint16."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.was_bfloat = False

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name]
        code = ctypes.c_uint8.from_address(address)
        if code.value == _BFLOAT:
            code.value, self.was_bfloat = _UNSIGNED, True
        return capsule
