"""A call to make of a kernel and of the spec, and inputs for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES


class Case(NamedTuple):
    """A call that `blockquant` and `blockquant_spec` both take."""

    note: str
    function: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    takes_out: bool = True

    @property
    def label(self) -> str:
        shown = [self.note, *map(_shown, self.arguments)]
        shown += [f"{name}={_shown(value)}" for name, value in self.options.items()]
        return f"{self.function}({', '.join(filter(None, shown))})"

    def call(self, package: Any, put: Callable[[Any], Any], **more: Any) -> Any:
        def placed(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(placed, value))
            return put(value) if isinstance(value, np.ndarray | spec.Quantized) else value

        options = {name: placed(value) for name, value in self.options.items()}
        return getattr(package, self.function)(*map(placed, self.arguments), **options, **more)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if type(value) is tuple:
        return f"({', '.join(map(_shown, value))})"
    return getattr(value, "__name__", repr(value))


def case(function: str, *arguments: Any, **options: Any) -> Case:
    return Case(options.pop("note", ""), function, arguments, options)


def normal(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Draw normal values whose size changes from row to row."""
    random = np.random.default_rng(0)
    sizes = 2.0 ** random.integers(-6, 6, (*shape[:-1], 1))
    return (random.standard_normal(shape, np.float32) * sizes).astype(FLOAT_TYPES[dtype])


def any_bits(shape: tuple[int, ...], dtype: Any, seed: int = 0) -> NDArray[Any]:
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).integers(256, size=(*shape, dtype.itemsize), dtype=np.uint8)
    return raw.view(dtype).reshape(shape)
