"""Says where a record's arrays are, and moves them. A framework is imported only to reach a GPU."""

import importlib
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from .._support.arrays import Array, host_array, is_cupy, is_torch

_DLPACK_CUDA = 2


def device_of(array: Array) -> str:
    """Return the name of an array's device, such as "cpu" or "cuda:0"."""
    if is_torch(array):
        return str(array.device)
    if is_cupy(array):
        return f"cuda:{array.device.id}"
    kind, ordinal = array.__dlpack_device__()
    return f"cuda:{ordinal}" if kind == _DLPACK_CUDA else "cpu"


def moved(record: Any, names: tuple[str, ...], device: Any) -> dict[str, Array]:
    """Return a record's arrays of these names on a device. Those already there are not copied."""
    arrays = {name: array for name in names if (array := getattr(record, name)) is not None}
    move = _mover(str(device), device, any(map(is_cupy, arrays.values())))
    return {name: move(name, array) for name, array in arrays.items()}


def array_on(array: Array, device: Any) -> Array:
    """Return one array on a device, as `moved` would."""
    return _mover(str(device), device, is_cupy(array))("the array", array)


def _mover(name: str, device: Any, has_cupy: bool) -> Callable[[str, Array], Array]:
    if not re.fullmatch(r"(cpu|cuda)(:[0-9]+)?", name):
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or one such as 'cuda:0'")
    if name.startswith("cpu"):
        return _to_host
    for framework in ("cupy",) if has_cupy else ("torch", "cupy"):
        with suppress(ModuleNotFoundError):
            move = _to_torch if framework == "torch" else _to_cupy
            return partial(move, importlib.import_module(framework), name)
    raise ModuleNotFoundError(
        f"arrays on {name} are held by torch or CuPy, and neither is installed"
    )


def _to_host(argument: str, array: Array) -> Array:
    return array.cpu() if is_torch(array) else host_array(argument, array)


def as_tensor(torch: Any, argument: str, array: Array) -> Array:
    """Return any array as a tensor. It shares a contiguous numpy array's memory."""
    if is_torch(array):
        return array
    # torch takes bfloat16 only as integers, and wants memory that it could write to.
    plain = _plain(argument, array)
    return torch.from_numpy(plain.view(f"i{plain.itemsize}")).view(getattr(torch, plain.dtype.name))


def _to_torch(torch: Any, device: str, argument: str, array: Array) -> Array:
    if not torch.cuda.is_available():
        raise RuntimeError(f"device is {device!r}, but torch {torch.__version__} finds no GPU")
    return as_tensor(torch, argument, array).to(device)


def _to_cupy(cupy: Any, device: str, argument: str, array: Array) -> Array:
    ordinal = device.partition(":")[2]
    with cupy.cuda.Device(int(ordinal)) if ordinal else nullcontext():
        return cupy.asarray(array if is_cupy(array) else _plain(argument, array))


def _plain(argument: str, array: Array) -> Array:
    """Return a contiguous, writable numpy array in the machine's byte order."""
    host = host_array(argument, array)
    return np.require(host, host.dtype.name, ("C", "W"))
