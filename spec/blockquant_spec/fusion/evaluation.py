"""The value of an expression."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._support.arrays import Array, host_array
from .._support.float_mode import in_default_float_mode
from .._support.floats import FLOAT_TYPES, Floats, FloatType, round_to, with_canonical_nan
from .._support.fused_arguments import input_list, signature
from . import elementary
from .fma import fma
from .tracing import Program, is_number, to_float32, trace

# Elements are evaluated this many at a time, since every instruction's values are kept meanwhile.
_CHUNK = 1 << 15


def _minimum(a: Floats, b: Floats) -> Floats:
    """Return IEEE 754's minimum: it is NaN if either operand is, and -0 is below +0."""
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
    function: Callable[..., Any] | Program, inputs: Array, *, dtype: FloatType | None = None
) -> NDArray[Any]:
    """Compute a pointwise function of arrays in float32, and round the result once.

    Args:
        function: A function over `ops` with one argument for each input, or its traced Program.
        inputs: An array, or a tuple of arrays and numbers. The arrays are float32, bfloat16 or
            float16, and are broadcast together.
        dtype: The result's type. It defaults to that of the arrays, or to float32 if they differ.

    Returns:
        A row-major array with the broadcast shape of the inputs that the function uses.
    """
    return rounded(*evaluate_unrounded(function, inputs, dtype))


@np.errstate(all="ignore")
def rounded(values: Floats, dtype: str) -> NDArray[Any]:
    """Round float32 values to the result's dtype, with canonical NaNs."""
    return with_canonical_nan(values.astype(FLOAT_TYPES[dtype], order="C"))


@np.errstate(all="ignore")
def evaluate_unrounded(
    function: Callable[..., Any] | Program, inputs: Any, dtype: Any
) -> tuple[Floats, str]:
    """Return the float32 values, and the name of the dtype that they are to be rounded to."""
    arrays = [_array(index, given) for index, given in enumerate(input_list(inputs))]
    program = trace(function, len(arrays))
    result = signature(program, [a.shape for a in arrays], [a.dtype.name for a in arrays], dtype)
    # Two leaves may read the same window, and numpy's iterator takes only so many operands.
    windows = list(dict.fromkeys(result.windows))
    views = [
        arrays[argument][..., start : start + shape[-1]] if shape else arrays[argument]
        for argument, start, shape in windows
    ]
    values = np.empty(result.shape, np.float32)
    with np.nditer(
        [values, *views],
        ["buffered", "external_loop", "zerosize_ok"],
        [["writeonly"], *[["readonly"]] * len(views)],  # type: ignore[list-item]
        [np.float32] * (1 + len(views)),
        buffersize=_CHUNK,
    ) as chunks:
        for _ in chunks:
            out, *read = chunks[:]
            out[...] = _run(program, [read[windows.index(window)] for window in result.windows])
    return values, result.dtype


def _run(program: Program, leaves: list[Floats]) -> Floats:
    """Return the value of the program's last instruction, given those of its leaves."""
    values: list[Floats] = []
    for opcode, operands in program.instructions:
        if opcode == "leaf":
            value = leaves[operands[0]]
        elif opcode == "constant":
            value = np.array(operands[0], np.uint32).view(np.float32)
        else:
            value = OPERATIONS[opcode](*(values[position] for position in operands))
        values.append(np.asarray(value, np.float32))
    return values[-1]


def _array(index: int, given: Any) -> NDArray[Any]:
    """Return an input on the host. A scalar becomes a float32 array with no axes."""
    if is_number(given):
        return np.asarray(to_float32(given))
    array = host_array(f"inputs[{index}]", given)
    if not array.ndim and not is_number(array[()]):
        raise TypeError(f"inputs[{index}] is {given!r}; expected an array or a number")
    return array if array.ndim else np.asarray(to_float32(array))
