"""Pickles that hold only text, bytes and tensors, which `torch.load` opens with its default safety.

torch saves with protocol 2, and by default loads no class and no numpy array. So under that
protocol a record is one call of `unpickled`, which checks all that it is given.
"""

from typing import Any

import numpy as np

from .._support import checks
from .._support.arrays import Array, host_array, is_torch
from .._support.floats import FLOAT_TYPES
from .description import Description, Record, restored, taken_apart

_DTYPES = (*FLOAT_TYPES, "uint8", "int32", "int64")


def reduced(record: Record) -> tuple[Any, ...]:
    """Return what `__reduce_ex__` does."""
    description, arrays = taken_apart(record)
    return unpickled, (description.text(), [_plain(array) for array in arrays])


def unpickled(text: str, arrays: list[Any]) -> Record:
    """Undo `reduced`. Pickles name this function, so it keeps its name and its place."""
    description = Description.from_text(text)
    return restored(description, dict(zip(description.arrays, map(_array, arrays), strict=True)))


def _plain(array: Array) -> Any:
    if is_torch(array):
        return array
    host = host_array("an array", array)
    # Protocol 2 spells empty bytes with a call that torch refuses, so one byte comes first.
    return host.dtype.name, host.shape, b"\0" + host.astype(host.dtype.name, copy=False).tobytes()


def _array(plain: Any) -> Array:
    if is_torch(plain):
        return plain
    dtype, shape, content = plain
    checks.choice("an array's dtype", dtype, _DTYPES)
    return np.frombuffer(content, np.uint8)[1:].copy().view(dtype).reshape(shape)
