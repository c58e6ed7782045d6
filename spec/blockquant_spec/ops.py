"""What a fused function may use, besides + - * /, unary minus, abs(), comparisons, &, | and ~.

Every operation is float32 and rounds once, so each definition here fixes its bits. A comparison
gives 1 or 0. A derivative is that of the activation alone: multiply it by the gradient.

An operand is a number, an argument of the fused function, or the result of another operation.
Each function returns such a result, which stands for one float32 of each element.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from ._support.floats import FloatType, float_name
from .fusion.tracing import Value, apply, lift

__all__ = [
    "abs",
    "cast",
    "clamp",
    "clamped_swiglu",
    "dgelu",
    "dquick_gelu",
    "drelu",
    "dsigmoid",
    "dsilu",
    "dsquared_relu",
    "dtanh",
    "exp",
    "fma",
    "geglu",
    "gelu",
    "glu",
    "halves",
    "max",
    "maximum",
    "min",
    "minimum",
    "neg",
    "quick_geglu",
    "quick_gelu",
    "reglu",
    "relu",
    "sigmoid",
    "silu",
    "squared_reglu",
    "squared_relu",
    "swiglu",
    "tanh",
    "where",
]

Operand: TypeAlias = Value | float

# GELU's tanh form, 0.5 x (1 + tanh(u)), is x sigmoid(2u), which keeps its precision for x < 0.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
_QUICK_GELU = 1.702


def neg(x: Operand) -> Value:
    """Return -x."""
    return apply("negate", x)


def abs(x: Operand) -> Value:
    """Return |x|."""
    return apply("abs", x)


def minimum(a: Operand, b: Operand) -> Value:
    """Return the lesser of a and b, or NaN if either is NaN. -0 is below +0."""
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """Return the greater of a and b, or NaN if either is NaN. +0 is above -0."""
    return apply("maximum", a, b)


min, max = minimum, maximum


def clamp(x: Operand, low: Operand | None = None, high: Operand | None = None) -> Value:
    """Return x raised to `low` and then lowered to `high`. A bound of None is not applied."""
    raised = lift(x) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def where(condition: Operand, yes: Operand, no: Operand) -> Value:
    """Return `no` where the condition is zero, and `yes` elsewhere."""
    return apply("where", condition, yes, no)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """Return a * b + c, rounded once. Nothing else is ever fused."""
    return apply("fma", a, b, c)


def cast(x: Operand, dtype: FloatType) -> Value:
    """Return x rounded to `dtype` (float32, bfloat16 or float16), held as a float32 again."""
    name = float_name(dtype, "dtype")
    return lift(x) if name == "float32" else apply(f"to_{name}", x)


def exp(x: Operand) -> Value:
    """Return e^x, with the same bits on every backend."""
    return apply("exp", x)


def tanh(x: Operand) -> Value:
    """Return tanh(x), with the same bits on every backend."""
    return apply("tanh", x)


def sigmoid(x: Operand) -> Value:
    """Return 1 / (1 + e^-x), with the same bits on every backend."""
    return apply("sigmoid", x)


# Activations


def relu(x: Operand) -> Value:
    """Return max(x, 0)."""
    return maximum(x, 0)


def squared_relu(x: Operand) -> Value:
    """Return max(x, 0)^2."""
    return relu(x) * relu(x)


def gelu(x: Operand) -> Value:
    """Return GELU in its tanh form: x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2."""
    return x * _gelu_gate(lift(x))


def quick_gelu(x: Operand) -> Value:
    """Return x * sigmoid(1.702 x)."""
    return x * sigmoid(lift(x) * _QUICK_GELU)


def silu(x: Operand) -> Value:
    """Return x * sigmoid(x)."""
    return x * sigmoid(x)


def _gelu_gate(x: Value) -> Value:
    return sigmoid(x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR))


# Derivatives


def dsigmoid(x: Operand) -> Value:
    """Return the derivative of `sigmoid` at x."""
    s = sigmoid(x)
    return fma(neg(s), s, s)


def dtanh(x: Operand) -> Value:
    """Return the derivative of `tanh` at x."""
    t = tanh(x)
    return fma(neg(t), t, 1)


def drelu(x: Operand) -> Value:
    """Return the derivative of `relu` at x: 1 above zero, and 0 elsewhere."""
    return apply("less", 0, x)


def dsquared_relu(x: Operand) -> Value:
    """Return the derivative of `squared_relu` at x."""
    return relu(x) * 2


def dgelu(x: Operand) -> Value:
    """Return the derivative of `gelu` at x."""
    x = lift(x)
    s = _gelu_gate(x)
    # Capping x * x avoids 0 * Inf, and changes nothing else: the gate is 0 or 1 long before.
    slope = fma(minimum(x * x, 256), 3 * _GELU_CUBIC, _GELU_LINEAR)
    return fma(fma(neg(s), s, s) * x, slope, s)


def dquick_gelu(x: Operand) -> Value:
    """Return the derivative of `quick_gelu` at x."""
    z = lift(x) * _QUICK_GELU
    return fma(dsigmoid(z) * x, _QUICK_GELU, sigmoid(z))


def dsilu(x: Operand) -> Value:
    """Return the derivative of `silu` at x."""
    return fma(dsigmoid(x), x, sigmoid(x))


# Gated forms


def halves(x: Operand) -> tuple[Value, Value]:
    """Return the first and the second half of x along its last axis, whose size must be even."""
    return Value("half", (lift(x),), 0), Value("half", (lift(x),), 1)


def _gate_and_value(a: Operand, b: Operand | None) -> tuple[Value, Value]:
    return halves(a) if b is None else (lift(a), lift(b))


def _gated(activation: Callable[[Value], Value], a: Operand, b: Operand | None) -> Value:
    gate, value = _gate_and_value(a, b)
    return activation(gate) * value


def glu(a: Operand, b: Operand | None = None) -> Value:
    """Return sigmoid(a) * b. Given one operand, a and b are its halves."""
    return _gated(sigmoid, a, b)


def reglu(a: Operand, b: Operand | None = None) -> Value:
    """Return relu(a) * b. Given one operand, a and b are its halves."""
    return _gated(relu, a, b)


def squared_reglu(a: Operand, b: Operand | None = None) -> Value:
    """Return squared_relu(a) * b. Given one operand, a and b are its halves."""
    return _gated(squared_relu, a, b)


def geglu(a: Operand, b: Operand | None = None) -> Value:
    """Return gelu(a) * b. Given one operand, a and b are its halves."""
    return _gated(gelu, a, b)


def quick_geglu(a: Operand, b: Operand | None = None) -> Value:
    """Return quick_gelu(a) * b. Given one operand, a and b are its halves."""
    return _gated(quick_gelu, a, b)


def swiglu(a: Operand, b: Operand | None = None) -> Value:
    """Return silu(a) * b. Given one operand, a and b are its halves."""
    return _gated(silu, a, b)


def clamped_swiglu(
    a: Operand, b: Operand | None = None, *, limit: Operand = 7.0, alpha: Operand = _QUICK_GELU
) -> Value:
    """Compute the gated activation of gpt-oss.

    Args:
        a: The gate. Without `b`, its halves are the two operands.
        b: The value that is gated.
        limit: The upper bound of a, and the bound of b either way.
        alpha: The slope inside the sigmoid.

    Returns:
        a * sigmoid(alpha * a) * (b + 1), of the bounded operands.
    """
    a, b = _gate_and_value(a, b)
    a = minimum(a, limit)
    return a * sigmoid(a * alpha) * (clamp(b, -limit, limit) + 1)
