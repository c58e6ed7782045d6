"""The formulas that a recipe chooses among. Each is one table row, under the name of its source.

Every operator here is one float32 operation, rounded to nearest even. `np.fmin` returns the bound
when the other operand is NaN. The C enums number each table's rows in order, so add a row last.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._support.floats import EXPONENT_FIELD, LARGEST, LEAST_NORMAL, ONE, Floats, round_to
from .formats import ElementFormat

ScaleFormat = Literal["e8m0", "e4m3", "float32"]
TensorScaleKind = Literal["amax", "encode", "decode"]


class Terms:
    """What a formula may use besides its operand, under the names that the manual gives them."""

    def __init__(
        self,
        element: ElementFormat,
        full_range: float,
        dtype: np.dtype[Any],
        in_dtype: bool,
        g: Any,
        d: Any,
    ) -> None:
        self.element, self.dtype = element, dtype  # the formats of the codes and of the input
        self.work_dtype = dtype if in_dtype else np.dtype(np.float32)
        self.max, self.emax = np.float32(element.max_value), element.max_exponent
        self.r = ONE / self.max
        self.range = np.float32(full_range)  # what the tensor's amax is brought to
        self.g, self.d = g, d  # the tensor's encode and decode factors

    def work(self, values: Any) -> Floats:
        """Round an intermediate result, which some libraries keep in the input's dtype."""
        return round_to(self.work_dtype, values)


class ScaleRule(NamedTuple):
    """Turns a block's amax `a` into its scale, which scales.py then clamps and stores.

    The formula gives an E8M0 scale's exponent, an E4M3 scale before it is rounded, or the
    reciprocal of a float32 scale.
    """

    scale_format: ScaleFormat
    formula: Callable[[Floats, Terms], NDArray[Any]]


class TensorRule(NamedTuple):
    """Turns the tensor's amax into a factor: d if the kind is "decode", and otherwise g."""

    kind: TensorScaleKind  # which number is stored
    formula: Callable[[Any, Terms], Any]


class ApplyRule(NamedTuple):
    """Turns a block's rounded scale `s` into the factor that multiplies or divides its elements."""

    formula: Callable[[Floats, Terms], NDArray[Any]]
    divides: bool = False


SCALE = {
    # OCP MX v1.0, section 6.3. The largest element may saturate.
    "floor": ScaleRule("e8m0", lambda a, t: floor_log2(a) - t.emax),
    # gguf, and Microsoft's microxcaling. It steps up for an amax just below a power of two.
    "floor_log": ScaleRule("e8m0", lambda a, t: _via_log2f(a, np.floor, floor_log2) - t.emax),
    # torchao's CEIL mode.
    "ceil": ScaleRule("e8m0", lambda a, t: ceil_log2(a) - t.emax),
    # torchao's EVEN mode, and compressed-tensors' MXFP6.
    "even": ScaleRule("e8m0", lambda a, t: _even(a, t, rounded_to_bits=t.element.mantissa_bits)),
    # compressed-tensors' MXFP4 and MXFP8.
    "even1": ScaleRule("e8m0", lambda a, t: _even(a, t, rounded_to_bits=1)),
    # ROUND_DOWN and ROUND_UP in the PyTorch reference of triton_kernels.
    "rfloor": ScaleRule("e8m0", lambda a, t: floor_log2(a / t.max)),
    "rceil": ScaleRule("e8m0", lambda a, t: ceil_log2(a / t.max)),
    # torchao 0.18's RCEIL mode, and ModelOpt. It misses quotients just above a power of two.
    "rceil_log": ScaleRule("e8m0", lambda a, t: _via_log2f(a / t.max, np.ceil, ceil_log2)),
    # TransformerEngine's MXFP8. Multiplying by 1/max can differ from dividing, by one ulp.
    "rceil_reciprocal": ScaleRule("e8m0", lambda a, t: ceil_log2(a * t.r)),
    # TransformerEngine's NVFP4.
    "a*(g*r)": ScaleRule("e4m3", lambda a, t: a * (t.g * t.r)),
    # vLLM's PyTorch reference.
    "(a*r)*g": ScaleRule("e4m3", lambda a, t: (a * t.r) * t.g),
    # nvFuser and compressed-tensors.
    "(a/max)*g": ScaleRule("e4m3", lambda a, t: t.work(a / t.max) * t.g),
    # torchao.
    "(a/max)/d": ScaleRule("e4m3", lambda a, t: t.work(a / t.max) / t.d),
    # ModelOpt.
    "a/(max*d)": ScaleRule("e4m3", lambda a, t: a / (t.max * t.d)),
    # TransformerEngine's FP8 blocks, with and without scales that are powers of two.
    "power_of_two": ScaleRule("float32", lambda a, t: _drop_fraction(_multiplier(a, t))),
    "free": ScaleRule("float32", lambda a, t: _multiplier(a, t)),
}

TENSOR = {
    # TransformerEngine, which stores the amax and derives g from it.
    "amax": TensorRule("amax", lambda amax, t: np.fmin(t.range / amax, LARGEST)),
    # nvFuser.
    "range/amax": TensorRule("encode", lambda amax, t: np.fmin(t.range / amax, LARGEST)),
    # compressed-tensors, and vLLM's PyTorch reference.
    "(1/amax)*range": TensorRule("encode", lambda amax, t: t.work(t.work(ONE / amax) * t.range)),
    # torchao and ModelOpt.
    "amax/range": TensorRule("decode", lambda amax, t: np.maximum(amax / t.range, LEAST_NORMAL)),
}

APPLY = {
    # Every recipe with no tensor scale. Its scale rule gives the multiplier m, in the place of s.
    "x*m": ApplyRule(lambda m, t: m),
    # TransformerEngine and nvFuser.
    "x*(1/(s*d))": ApplyRule(lambda s, t: ONE / (s * t.d)),
    # vLLM's PyTorch reference.
    "x*(1/(s*d or 1e8))": ApplyRule(lambda s, t: ONE / np.where(s * t.d == 0, 1e8, s * t.d)),
    # torchao.
    "x*(g/s)": ApplyRule(lambda s, t: t.g / s),
    # TransformerEngine's fast math.
    "x*bf16(g/s)": ApplyRule(lambda s, t: _saturate(np.dtype(ml_dtypes.bfloat16), t.g / s)),
    # ModelOpt.
    "x/(s*d)": ApplyRule(lambda s, t: s * t.d, divides=True),
    # compressed-tensors.
    "x/(s/g)": ApplyRule(lambda s, t: s / t.g, divides=True),
}

# The scales that each block tries. A window lists offsets from the code that the scale rule gives.
CANDIDATES = {
    # The scale rule's alone.
    "one": range(0),
    # TransformerEngine's four-over-six: that one, and the one that brings the amax to 4 and not 6.
    "4over6": range(0),
    # For E8M0 scales. None further up can do better, since one step up already clips nothing.
    "-4..1": range(-4, 2),
    # For E4M3 scales. Weighted errors reach far down, where unimportant outliers are clipped.
    "-9..6": range(-9, 7),
}

# What one element's error e adds to its block's.
NORM: dict[str, Callable[[Floats], Floats]] = {"squared": lambda e: e * e, "absolute": np.abs}

# The decoded scale of a block whose E4M3 scale is s, for each kind of stored tensor scale.
DECODE: dict[TensorScaleKind | None, Callable[[Floats, Any, Terms], Floats]] = {
    "amax": lambda s, amax, t: (s * amax) * (ONE / t.range),  # TransformerEngine
    "encode": lambda s, g, t: s / g,  # compressed-tensors
    "decode": lambda s, d, t: s * d,  # torchao
}


def power_of_two(exponent: NDArray[Any]) -> Floats:
    """Return 2^exponent as float32."""
    return np.ldexp(ONE, exponent.astype(np.int32))


def floor_log2(values: Floats) -> NDArray[Any]:
    """Return floor(log2 values): exact for normal values, -127 below them and 128 for Inf."""
    return (values.view(np.uint32) >> 23).astype(np.int32) - 127


def ceil_log2(values: Floats) -> NDArray[Any]:
    """Return ceil(log2 values): exact from 2^-127 up, -127 below that and 128 for Inf."""
    floor = floor_log2(values)
    return floor + (values > power_of_two(floor))


def _via_log2f(values: Floats, to_integer: np.ufunc, exact: Callable[..., Any]) -> NDArray[Any]:
    """Round a correctly rounded float32 log2 to an integer. Subnormals take the `exact` function.

    Near a power of two the float32 logarithm lands on the integer, and so hides the difference.
    """
    log2f = np.log2(values.astype(np.float64)).astype(np.float32)
    return np.where(values < LEAST_NORMAL, exact(values), to_integer(log2f))


def _even(a: Floats, t: Terms, rounded_to_bits: int) -> NDArray[Any]:
    """Apply the floor rule after rounding a's significand, half up, to this many fraction bits."""
    half = np.uint32(1 << (22 - rounded_to_bits))
    exponent = floor_log2((a.view(np.uint32) + half).view(np.float32))
    if t.work_dtype != np.float16:
        return exponent - t.emax
    # compressed-tensors rounds in the weight's dtype, where a subnormal float16 amax becomes 2^-14
    # or zero. A scale of zero is then replaced by 1.
    is_nonzero = a >= 2.0**-14 - 2.0 ** (-15 - rounded_to_bits)
    return np.where(is_nonzero, np.maximum(exponent, -14) - t.emax, 0)


def _multiplier(a: Floats, t: Terms) -> Floats:
    """Return max / a, kept finite and normal. It is 1 for an amax of zero or Inf."""
    m = t.max / a
    m = np.where(np.isinf(m), _saturate(t.dtype, m), m)
    return np.where((a == 0) | np.isinf(a), ONE, np.maximum(m, LEAST_NORMAL))


def _drop_fraction(values: Floats) -> Floats:
    return (values.view(np.uint32) & EXPONENT_FIELD).view(np.float32)


def _saturate(dtype: np.dtype[Any], values: Floats) -> Floats:
    """Round positive values to `dtype`, giving its largest finite value in the place of Inf."""
    largest = np.float32(np.nextafter(dtype.type(np.inf), dtype.type(0)))
    return round_to(dtype, np.fmin(values, largest))
