"""The value of an expression."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support.float_mode import in_default_float_mode
from .._support.floats import FLOAT_TYPES, Floats, round_to, with_canonical_nan
from .._support.fused_arguments import input_list, signature
from . import elementary
from .fma import fma
from .tracing import Program, is_number, to_float32, trace


def _minimum(a: Floats, b: Floats) -> Floats:
    """IEEE 754's: NaN if either is, and -0 is below +0."""
    return np.where(np.isnan(a) | (a < b) | ((a == b) & np.signbit(a)), a, b)


def _maximum(a: Floats, b: Floats) -> Floats:
    return np.where(np.isnan(a) | (a > b) | ((a == b) & np.signbit(b)), a, b)


# Each takes float32 arrays, and its result is held as float32.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "minimum": _minimum,
    "maximum": _maximum,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "fma": fma,
    "where": lambda condition, yes, no: np.where(condition == 0, no, yes),
    "negate": np.negative,
    "abs": np.abs,
    "to_bfloat16": lambda x: round_to(FLOAT_TYPES["bfloat16"], x),
    "to_float16": lambda x: round_to(FLOAT_TYPES["float16"], x),
    "exp": elementary.exp,
    "tanh": elementary.tanh,
    "sigmoid": elementary.sigmoid,
}


@in_default_float_mode
def evaluate(
    function: Callable[..., Any] | Program, inputs: Any, *, dtype: Any = None
) -> NDArray[Any]:
    """The function of its inputs, in float32 and then rounded once.

    `dtype` defaults to that of the inputs, or to float32 if they differ. Scalars do not count.
    """
    return rounded(*evaluate_unrounded(function, inputs, dtype))


@np.errstate(all="ignore")
def rounded(values: Floats, dtype: str) -> NDArray[Any]:
    return with_canonical_nan(values.astype(FLOAT_TYPES[dtype], order="C"))


@np.errstate(all="ignore")
def evaluate_unrounded(
    function: Callable[..., Any] | Program, inputs: Any, dtype: Any
) -> tuple[Floats, str]:
    """The float32 values, and the dtype that they are to be rounded to."""
    arrays = [_array(index, given) for index, given in enumerate(input_list(inputs))]
    program = trace(function, len(arrays))
    result = signature(program, [a.shape for a in arrays], [a.dtype.name for a in arrays], dtype)
    values: list[Floats] = []
    for opcode, operands in program.instructions:
        if opcode == "leaf":
            argument, start, shape = result.windows[operands[0]]
            value = arrays[argument][..., start : start + shape[-1]] if shape else arrays[argument]
        elif opcode == "constant":
            value = np.array(operands[0], np.uint32).view(np.float32)
        else:
            value = OPERATIONS[opcode](*(values[position] for position in operands))
        values.append(np.asarray(value, np.float32))
    return values[-1], result.dtype


def _array(index: int, given: Any) -> NDArray[Any]:
    if not is_number(given):
        array = np.asarray(given)
        if array.ndim:
            return array
        if not is_number(array[()]):
            raise TypeError(f"inputs[{index}] is {given!r}; expected an array or a number")
    return np.asarray(to_float32(given))
