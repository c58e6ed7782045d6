"""The three input types, and the few float32 facts that the other modules share."""

from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]
# One of the three input types, by name or as the dtype of any framework.
FloatType: TypeAlias = Literal["float32", "bfloat16", "float16"] | Any

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}
# torch.compile traces `float_name`, and cannot read a dict that holds ml_dtypes' types.
_FLOAT_NAMES = tuple(FLOAT_TYPES)

ONE = np.float32(1)
LARGEST = np.finfo(np.float32).max
LEAST_NORMAL = np.float32(2.0**-126)
LEAST_SUBNORMAL = np.float32(2.0**-149)

EXPONENT_FIELD = np.uint32(0x7F80_0000)


def type_name(dtype: Any) -> str:
    """Return the plain name of a numpy, CuPy or torch dtype, such as "bfloat16"."""
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def float_name(dtype: Any, argument: str) -> str:
    """Return the name of one of the three input types, or raise TypeError about `argument`."""
    name = type_name(dtype)
    if name not in _FLOAT_NAMES:
        raise TypeError(f"{argument} is {name}; expected float32, bfloat16 or float16")
    return name


def float_type(dtype: Any, argument: str) -> np.dtype[Any]:
    """Return one of the three input types as a numpy dtype, or raise TypeError about `argument`."""
    return FLOAT_TYPES[float_name(dtype, argument)]


def round_to(dtype: np.dtype[Any], values: Floats) -> Floats:
    """Return the nearest values of `dtype`, ties to even, held as float32 again."""
    return np.asarray(values).astype(dtype, copy=False).astype(np.float32, copy=False)


def with_canonical_nan(values: NDArray[Any]) -> NDArray[Any]:
    """Make every NaN 0x7FFFFFFF, or 0x7FFF in 16 bits, since hardware disagrees on payloads."""
    unsigned = np.dtype(f"u{values.itemsize}")
    canonical = unsigned.type(np.iinfo(unsigned).max >> 1)
    return np.where(np.isnan(values), canonical, values.view(unsigned)).view(values.dtype)
