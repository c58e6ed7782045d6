"""Carries a file's arrays to the device that will do the work, and the results back."""

import importlib
import importlib.util
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockquant_spec import Quantized
from blockquant_spec._support import checks
from blockquant_spec._support.floats import FLOAT_TYPES, type_name

from .._native.library import UnsupportedError
from ..dispatch import kernels

FRAMEWORKS = ("torch", "cupy")


class Device:
    """The CPU, where nothing needs carrying."""

    name = "cpu"

    def upload(self, array: NDArray[Any]) -> Any:
        return array

    def download(self, array: Any) -> NDArray[Any]:
        return array

    def synchronize(self) -> None:
        """Wait for the calls made so far."""

    def upload_quantized(self, q: Quantized) -> Quantized:
        return _carried(q, self.upload)

    def download_quantized(self, q: Quantized) -> Quantized:
        return _carried(q, self.download)


class TorchDevice(Device):
    """Arrays cross as bytes, since torch and numpy share no bfloat16."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._torch = importlib.import_module("torch")

    @staticmethod
    def gpu_count() -> int:
        return int(importlib.import_module("torch").cuda.device_count())

    def upload(self, array: NDArray[Any]) -> Any:
        carried = self._torch.tensor(array.reshape(-1).view(np.uint8), device=self.name)
        return carried.view(getattr(self._torch, array.dtype.name)).reshape(array.shape)

    def download(self, array: Any) -> NDArray[Any]:
        carried = array.reshape(-1).view(self._torch.uint8).cpu().numpy()
        name = type_name(array.dtype)
        return carried.view(FLOAT_TYPES.get(name, name)).reshape(array.shape)

    def synchronize(self) -> None:
        self._torch.cuda.synchronize(self.name)


class CupyDevice(Device):
    def __init__(self, name: str) -> None:
        self.name = name
        self._cupy = importlib.import_module("cupy")
        self._device = self._cupy.cuda.Device(int(name.partition(":")[2]))

    @staticmethod
    def gpu_count() -> int:
        cuda = importlib.import_module("cupy").cuda
        return int(cuda.runtime.getDeviceCount()) if cuda.is_available() else 0

    def upload(self, array: NDArray[Any]) -> Any:
        with self._device:
            return self._cupy.asarray(array)

    def download(self, array: Any) -> NDArray[Any]:
        with self._device:
            return array.get()

    def synchronize(self) -> None:
        self._device.synchronize()


def open_device(name: str, framework: str | None = None, default_gpu: int = 0) -> Device:
    """`name` is "cpu", "cuda" or "cuda:N". A GPU's memory comes from torch or from CuPy."""
    checks.choice("framework", framework, (None, *FRAMEWORKS))
    if name == "cpu":
        return Device()
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise ValueError(f"device is {name!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    if obstacle := cuda_obstacle():
        raise UnsupportedError(f"device is {name!r}, but {obstacle}")
    wanted = FRAMEWORKS if framework is None else (framework,)
    for each in filter(importlib.util.find_spec, wanted):
        kind = TorchDevice if each == "torch" else CupyDevice
        if count := kind.gpu_count():
            ordinal = default_gpu % count if match[1] is None else int(match[1])
            if ordinal >= count:
                raise ValueError(f"device is {name!r}; the last GPU is cuda:{count - 1}")
            return kind(f"cuda:{ordinal}")
    raise UnsupportedError(f"device is {name!r}, which needs a CUDA build of {' or '.join(wanted)}")


def cuda_obstacle() -> str | None:
    """Why no CUDA kernel can run here, or None if one can."""
    on_gpu = [kernel for kernel in kernels() if kernel.backend == "cuda"]
    if any(kernel.runnable for kernel in on_gpu):
        return None
    return on_gpu[0].reason if on_gpu else "this library was built without nvcc"


def _carried(q: Quantized, carry: Any) -> Quantized:
    tensor_scale = None if q.tensor_scale is None else carry(q.tensor_scale)
    return Quantized.of(q.geometry, q.shape, carry(q.data), carry(q.scales), tensor_scale)
