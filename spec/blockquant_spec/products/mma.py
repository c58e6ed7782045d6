"""The tensor core: one step adds a few exact products to an accumulator, and cuts bits off.

The model is MMA-Sim's (arXiv 2511.10909). Every float64 operation here is exact, and carries NaN
and Inf as the hardware does.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._support import checks
from .._support.arrays import Array, bands, host_array
from .._support.float_mode import in_default_float_mode
from .._support.floats import Floats, with_canonical_nan
from .exact_product import Doubles

UnitName = Literal["sm80", "sm89", "sm90", "sm100"]
Exponents: TypeAlias = NDArray[np.int16]


class Step(NamedTuple):
    """The arithmetic of one kind of instruction."""

    length: int  # L: the products in a step
    aligned_bits: int  # F: the bits that a term keeps below the step's exponent
    least_exponent: int  # Z: the floor of the step's exponent
    result_bits: int = 23  # the fraction bits of the result
    products_per_term: int = 1  # these neighbours are summed exactly before anything is cut


# Each unit's step for each kind of input. An H100 confirmed "sm90". The others are published, not
# verified.
UNITS: dict[str, dict[str, Step]] = {
    "sm80": {"16-bit": Step(8, 24, -132)},
    "sm89": {"16-bit": Step(8, 24, -132), "FP8": Step(16, 13, -132, result_bits=13)},
    "sm90": {"16-bit": Step(16, 25, -133), "FP8": Step(32, 13, -133, result_bits=13)},
    "sm100": {
        "16-bit": Step(16, 25, -133),
        "FP8": Step(32, 25, -133),
        "mxf8f6f4": Step(32, 25, -133),
        "mxf4": Step(64, 35, -139, products_per_term=16),  # mxf4nvf4 too
    },
}

_INPUT_KINDS = {
    "bfloat16": "16-bit",
    "float16": "16-bit",
    "float8_e4m3fn": "FP8",
    "float8_e5m2": "FP8",
}

_FLOAT32_MIN_EXPONENT = -126
_ZERO_EXPONENT = -1000  # so low that a product with a zero never decides a step's exponent
_TILE_PRODUCTS = 1 << 17  # are in work at once, so that they stay in the cache


class Inputs(NamedTuple):
    """One side of a product as a tensor core sees it. Both arrays have one shape."""

    values: Doubles
    exponents: Exponents

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Inputs":
        """Read an array whose dtype is the instruction's input type."""
        values = array.astype(np.float32)
        least = ml_dtypes.finfo(array.dtype.type).minexp  # type: ignore[no-untyped-call]
        return cls.with_exponents(values.astype(np.float64), exponents(values, least))

    @classmethod
    def with_exponents(cls, values: Doubles, exponent: Exponents) -> "Inputs":
        """Pair values with the exponents by which they are aligned. A zero has none."""
        return cls(values, np.where(values == 0, np.int16(_ZERO_EXPONENT), exponent))

    def at(self, index: Any) -> "Inputs":
        """Index both arrays."""
        return Inputs(self.values[index], self.exponents[index])


def exponents(values: NDArray[Any], least: int) -> Exponents:
    """Return floor(log2 |value|). Subnormals are not normalized, so they have `least`."""
    return np.asarray(np.maximum(np.frexp(values)[1] - 1, least), np.int16)


def _step(step: Step, a: Inputs, b: Inputs, c: Floats) -> Floats:
    """Return c plus the products of a and b, which lie along their first axis."""
    # 1. Products are exact and are not normalized: the exponent is the sum of the two inputs'.
    terms, product_exponents = a.values * b.values, a.exponents + b.exponents
    if step.products_per_term > 1:
        terms = terms.reshape(-1, step.products_per_term, *c.shape).sum(axis=1)

    # 2. The step's exponent is the largest among the products and the accumulator.
    c_exponent = np.where(c == 0, step.least_exponent, exponents(c, _FLOAT32_MIN_EXPONENT))
    exponent = np.maximum(product_exponents.max(axis=0, initial=step.least_exponent), c_exponent)

    # 3. Each term is cut toward zero to a whole number of quanta. Those are added exactly.
    per_quantum = np.ldexp(1.0, step.aligned_bits - exponent)
    terms *= per_quantum
    total = (np.trunc(terms, out=terms).sum(axis=0) + np.trunc(c * per_quantum)) / per_quantum

    # 4. The sum is cut toward zero to the result's bits. 2^128 or more is Inf, and -0 is +0.
    last_place = np.ldexp(1.0, exponents(total, _FLOAT32_MIN_EXPONENT) - step.result_bits)
    return np.asarray(np.trunc(total / last_place) * last_place + 0.0, np.float32)


def chains(step: Step, a: Inputs, b: Inputs, segment: int | None, c: Floats | float = 0) -> Floats:
    """Return [segments, M, N]: a[M, K] @ b[N, K].T over each segment of K, as a chain from c.

    K must not be 0. A `segment` of None is all of K.
    """
    a, b = (Inputs(*(_in_steps(array, step, segment) for array in side)) for side in (a, b))
    (steps, _, segments, rows), cols = a.values.shape, b.values.shape[-1]
    sums = np.full((segments, rows, cols), c, np.float32)
    # The step is symmetric, and numpy is fastest when the last axis is the longer one.
    a, b, view = (a, b, sums) if rows <= cols else (b, a, sums.swapaxes(1, 2))
    width = step.length * segments
    for right in bands(view.shape[2], width, _TILE_PRODUCTS):
        for left in bands(view.shape[1], width * (right.stop - right.start), _TILE_PRODUCTS):
            tile = view[:, left, right]
            for k in range(steps):
                a_k, b_k = a.at(np.s_[k, :, :, left, None]), b.at(np.s_[k, :, :, None, right])
                tile = _step(step, a_k, b_k, tile)
            view[:, left, right] = tile
    return sums


def _in_steps(lines: NDArray[Any], step: Step, segment: int | None) -> NDArray[Any]:
    """Rearrange [lines, K] as [steps, step.length, segments, lines], with zeros past K."""
    count, length = lines.shape
    steps = -(-min(segment or length, length) // step.length)
    segments = -(-length // (steps * step.length))
    zero = _ZERO_EXPONENT if lines.dtype == np.int16 else 0
    padded = np.full((count, segments * steps * step.length), zero, lines.dtype)
    padded[:, :length] = lines
    return np.ascontiguousarray(padded.reshape(count, segments, steps, -1).transpose(2, 3, 1, 0))


def tiles(rows: int, cols: int, length: int) -> tuple[list[slice], list[slice]]:
    """Cut both sides of a product into bands, so that their inputs and sums take little memory."""
    width = max(length, 2048)
    return list(bands(rows, width, 1 << 20)), list(bands(cols, width, 1 << 20))


@in_default_float_mode
@np.errstate(all="ignore")
def mma(a: Array, b: Array, c: Array | None = None, unit: UnitName = "sm90") -> Floats:
    """Compute a @ b.T + c as one chain of tensor-core steps along K.

    Args:
        a: [M, K] values in bfloat16, float16, float8_e4m3fn or float8_e5m2. K may be any size: the
            last step is filled with zeros.
        b: [N, K] values of a's type. The two FP8 types may be mixed.
        c: The [M, N] float32 accumulators that the chain starts from, or None for zeros.
        unit: "sm80" (Ampere), "sm89" (Ada), "sm90" (Hopper) or "sm100" (Blackwell). An H100
            confirmed "sm90". The others are published, not verified.

    Returns:
        The [M, N] float32 accumulators after the last step. NaN is 0x7FFFFFFF.
    """
    a, b = host_array("a", a), host_array("b", b)
    step = _checked_step(a, b, unit)
    d = _checked_accumulators(c, (len(a), len(b)))
    if d.size and a.size:
        row_bands, col_bands = tiles(len(a), len(b), a.shape[1])
        for cols in col_bands:
            right = Inputs.of(b[cols])
            for rows in row_bands:
                d[rows, cols] = chains(step, Inputs.of(a[rows]), right, None, d[rows, cols])[0]
    return with_canonical_nan(d)


def _checked_step(a: NDArray[Any], b: NDArray[Any], unit: str) -> Step:
    steps = checks.lookup("unit", unit, UNITS)
    for argument, array in (("a", a), ("b", b)):
        if array.dtype.name not in _INPUT_KINDS:
            raise TypeError(
                f"{argument} is {array.dtype.name}; expected one of {', '.join(_INPUT_KINDS)}"
            )
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(f"a has shape {a.shape} and b has {b.shape}; expected [M, K] and [N, K]")
    kind = _INPUT_KINDS[a.dtype.name]
    if a.dtype.name != b.dtype.name and not kind == _INPUT_KINDS[b.dtype.name] == "FP8":
        raise TypeError(
            f"a is {a.dtype.name} and b is {b.dtype.name}; expected one type, or two FP8 types"
        )
    if kind not in steps:
        others = ", ".join(repr(name) for name, row in UNITS.items() if kind in row)
        raise ValueError(f"unit {unit!r} has no {kind} instruction; expected one of {others}")
    return steps[kind]


def _checked_accumulators(c: Array | None, shape: tuple[int, int]) -> Floats:
    checks.element_count("the result", shape)
    if c is None:
        return np.zeros(shape, np.float32)
    given = host_array("c", c)
    if given.dtype.name != "float32":
        raise TypeError(f"c is {given.dtype.name}; expected float32")
    if given.shape != shape:
        raise ValueError(f"c has shape {given.shape}; expected {shape}, the rows of a and of b")
    return given.astype(np.float32, order="C")
