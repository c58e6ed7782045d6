"""The spec's expressions: their accuracy against float64, their meaning, and their limits."""

import operator

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant._native.library import lib
from blockquant_spec import ops
from blockquant_spec._support import fused_arguments
from blockquant_spec.fusion import evaluation, tracing
from blockquant_spec.fusion import fused as fusion
from support import cases, fusion_cases
from support.devices import assert_same_bits

X = np.random.default_rng(0).standard_normal((6, 8), np.float32)
SIGMOID_FLOOR = -87.3  # the true value is subnormal from about here down


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# The formulas in the literature, for float64 or complex128.
FORMULAS = {
    "relu": lambda x: x * (x.real > 0),
    "squared_relu": lambda x: x * x * (x.real > 0),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}
GATED = dict(
    zip(
        ["reglu", "squared_reglu", "geglu", "quick_geglu", "swiglu", "glu"],
        FORMULAS,
        strict=False,
    )
)
ULP_BOUNDS = {"exp": (np.exp, 2), "tanh": (np.tanh, 2), "sigmoid": (sigmoid, 6.2)}


@np.errstate(all="ignore")
def worst_ulps(name, x, got):
    """In units of the true value's own float32 spacing. Inf counts as 2^128."""
    want = ULP_BOUNDS[name][0](x.astype(np.float64))
    assert np.array_equal(np.isnan(got), np.isnan(want))
    spacing = np.ldexp(1.0, np.maximum(np.frexp(np.clip(abs(want), 1e-45, 3e38))[1] - 24, -149))
    errors = np.abs(np.minimum(got, 2.0**128, dtype=np.float64) - np.minimum(want, 2.0**128))
    if name == "sigmoid":
        assert (errors[x < SIGMOID_FLOOR] < 2.0**-126).all()
        errors[x < SIGMOID_FLOOR] = 0
    return np.nanmax(errors / spacing, initial=0)


@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_elementary_functions_are_within_their_bounds(name):
    sample = np.arange(0, 2**32, 16411, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate(
        [sample, np.linspace(-4, 4, 200_001, dtype="f4"), *fusion_cases.hard_operands()]
    )
    assert worst_ulps(name, x, spec.evaluate(getattr(ops, name), x)) <= ULP_BOUNDS[name][1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ULP_BOUNDS)
def test_elementary_functions_on_every_float32(device, name):
    worst, low = 0, np.arange(1 << 16, dtype=np.uint32)
    for start in range(0, 1 << 32, len(low)):
        x = (low + np.uint32(start)).view(np.float32)
        got = device.get(bq.transpose_fused(getattr(ops, name), device.put(x)))
        worst = max(worst, worst_ulps(name, x, got))
    print(f"{name}: {worst:.3f} ulp")
    assert worst <= ULP_BOUNDS[name][1]


def test_elementary_functions_at_their_special_values():
    x = np.array([0.0, -0.0, np.inf, -np.inf], np.float32)
    for f, want in [
        (ops.exp, [1, 1, np.inf, 0]),
        (ops.tanh, [0, -0.0, 1, -1]),
        (ops.sigmoid, [0.5, 0.5, 1, 0]),
    ]:
        assert_same_bits(spec.evaluate(f, x), np.array(want, np.float32), f.__name__)


@pytest.mark.parametrize("name", fusion_cases.ACTIVATIONS)
def test_activations_and_derivatives_against_float64(name):
    x = np.linspace(-40, 40, 100_001, dtype=np.float32)
    # A step along the imaginary axis differentiates without cancellation.
    exact = FORMULAS[name](x.astype(np.float64) + 1e-30j)
    value, slope = (spec.evaluate(getattr(ops, op), x) for op in (name, f"d{name}"))
    np.testing.assert_allclose(value, exact.real, rtol=4e-7, atol=2e-8)
    np.testing.assert_allclose(slope, exact.imag * 1e30, rtol=0, atol=3e-6)


@pytest.mark.parametrize("name", ["gelu", "quick_gelu", "silu"])
def test_activations_are_exact_far_from_zero(name):
    x = np.array([200, 1e13, 1e20, 3.4e38], np.float32)
    for f, above in ((getattr(ops, name), x), (getattr(ops, f"d{name}"), 1)):
        assert (spec.evaluate(f, x) == above).all()
        assert (spec.evaluate(f, -x) == 0).all()


@pytest.mark.parametrize("name", GATED)
def test_gated_forms_against_float64(name):
    a, b = np.split(X, 2, axis=1)
    got = spec.evaluate(getattr(ops, name), X)
    np.testing.assert_allclose(got, FORMULAS[GATED[name]](a.astype(np.float64)) * b, rtol=2e-6)
    assert_same_bits(spec.evaluate(getattr(ops, name), (a, b)), got, "two operands")


def test_clamped_swiglu_against_float64():
    a, b = np.split(X.astype(np.float64), 2, axis=1)
    a, b = np.minimum(a, 0.5), np.clip(b, -0.5, 0.5)
    got = spec.evaluate(lambda x, limit: ops.clamped_swiglu(x, limit=limit), (X, 0.5))
    np.testing.assert_allclose(got, a * sigmoid(1.702 * a) * (b + 1), rtol=2e-6)


def test_operators_are_numpys_on_float32():
    names = ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne")
    for f in (getattr(operator, name) for name in names):
        for g in (
            lambda a, b, f=f: f(a, b),
            lambda a, b, f=f: f(np.float32(0.3), a) - f(b, 2) * np.float32(1),
        ):
            assert_same_bits(spec.evaluate(g, (X, X[0])), g(X, X[0]).astype(np.float32), f.__name__)

    def logic(x):
        return ((x > 0) & (x < 1)) | ~(abs(-x) < 1.5)

    assert np.array_equal(spec.evaluate(logic, X), logic(X))


@pytest.mark.parametrize("flag", [True, False, np.True_])
def test_a_flag_may_stand_left_of_a_condition(flag):
    for join in (operator.and_, operator.or_):
        got = spec.evaluate(lambda x, join=join: join(flag, x > 0), X)
        assert np.array_equal(got, join(flag, X > 0))


@pytest.mark.parametrize("package", [bq, spec])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e8m0fnu", "int4", "bfloat16", "g"])
def test_a_scalar_of_any_real_type(package, dtype):
    two = np.array(2, dtype)
    for scalar in (two, two[()]):
        assert_same_bits(package.transpose_fused(operator.mul, (X, scalar)), X.T * 2, dtype)


def test_zeros_and_nans_have_one_answer():
    a = np.array([0.0, -0.0, -np.nan, 1], np.float32)
    b = np.array([-0.0, 0.0, 1, np.nan], np.float32)
    nan = 0x7FFFFFFF
    assert spec.evaluate(ops.min, (a, b)).view("u4").tolist() == [1 << 31, 1 << 31, nan, nan]
    assert spec.evaluate(ops.max, (a, b)).view("u4").tolist() == [0, 0, nan, nan]
    assert spec.evaluate(ops.relu, a.astype("f2")).view("u2").tolist() == [0, 0, 0x7FFF, 0x3C00]
    assert spec.evaluate(lambda a: ops.where(a, 1, 2), a).tolist() == [2, 2, 1, 1]


def test_the_result_is_rounded_once_to_the_inputs_dtype():
    one, small = np.ones(1, cases.BFLOAT16), 3 * 2.0**-10
    assert spec.evaluate(lambda x: x + small + small, one) == 1 + 2.0**-7
    assert spec.evaluate(lambda x: ops.cast(x + small, "bfloat16") + small, one) == 1
    for other, dtype in [
        (one, "bfloat16"),
        (np.ones(1, "f2"), "float32"),
        (np.array(2.0), "bfloat16"),
        (np.float32(2), "bfloat16"),
    ]:
        assert spec.evaluate(operator.add, (one, other)).dtype == dtype
    assert spec.evaluate(ops.neg, one, dtype="float16").dtype == "float16"


def test_halves_of_an_expression_are_halves_of_its_value():
    inputs = X, X[0], X[:, :1], 0.5

    def whole(x, b, column, k):
        return (x + b) * column - k

    def quarter(*arguments):
        return ops.halves(ops.halves(whole(*arguments))[1])[0]

    assert_same_bits(
        spec.evaluate(quarter, inputs), spec.evaluate(whole, inputs)[:, 4:6], "quarter"
    )


def test_a_program_shares_repeated_work_and_stands_for_its_function():
    program = spec.trace(lambda x, b: (x + b) * (x + b) - 2)
    assert str(program).splitlines() == [
        "v0 = inputs[0]",
        "v1 = inputs[1]",
        "v2 = add(v0, v1)",
        "v3 = multiply(v2, v2)",
        "v4 = 2.0",
        "v5 = subtract(v3, v4)",
    ]
    assert np.array_equal(bq.transpose_fused(program, (X, 1.0)), (X.T + 1) ** 2 - 2)


def test_a_function_is_traced_afresh_so_its_closure_may_change():
    factor = [2]

    def scale(x):
        return x * factor[0]

    for factor[0] in (2, 3, 0.0, -0.0):
        assert_same_bits(bq.transpose_fused(scale, X), X.T * np.float32(factor[0]), "scaled")


def test_the_spec_and_the_header_agree():
    opcodes = {
        name.removeprefix("BQ_OP_").lower() for name in dir(lib) if name.startswith("BQ_OP_")
    }
    assert opcodes == {"input", "scalar", "constant", *evaluation.OPERATIONS}
    used = {step.opcode for step in spec.trace(fusion_cases.any_primitive).instructions}
    assert used >= set(evaluation.OPERATIONS)
    for module in (tracing, fused_arguments, fusion):
        for name in (name for name in vars(module) if name.startswith(("MAX_", "DBIAS_"))):
            assert getattr(lib, f"BQ_{name}") == getattr(module, name)


def endless(x):
    while True:
        x = x + 1


def bushy(x):
    values = [x + k for k in range(64)]
    while len(values) > 1:
        values = [a * b for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def leaking(x):
    return spec.trace(lambda y: x + y)


@pytest.mark.parametrize("package", [bq, spec])
@pytest.mark.parametrize(
    ("f", "inputs", "error", "words"),
    [
        (endless, X, ValueError, "limit is 128 instructions"),
        (bushy, X, ValueError, "limit is 128 instructions"),
        (lambda *x: sum(x), [X] * 9, ValueError, "9 arrays, counting each half; the limit is 8"),
        (lambda *x: ops.glu(sum(x)), [X] * 5, ValueError, "10 arrays"),
        (lambda *x: sum(x), [X, *range(17)], ValueError, "17 scalars; the limit is 16"),
        (ops.neg, np.ones((1,) * 7, "f4"), ValueError, "7 axes; the limit is 6"),
        (operator.add, (X, X.T), ValueError, r"\(6, 8\), \(8, 6\)\], which do not broadcast"),
        (ops.swiglu, X[:, :7], ValueError, "last axis of even size"),
        (ops.swiglu, X[:, :1], ValueError, "last axis of even size"),
        (
            lambda a, b: ops.glu(a + b),
            (X[:, :4], X[:, :2]),
            ValueError,
            "expected them to broadcast",
        ),
        (lambda x: x + ops.glu(1), X, ValueError, "halves are taken of a constant"),
        (ops.neg, X.astype("f8"), TypeError, r"inputs\[0\].* is float64"),
        (operator.add, (X, "1"), TypeError, r"inputs\[1\] is"),
        (operator.add, (X, np.array(1j)), TypeError, "expected an array or a number"),
        (ops.neg, 1.0, ValueError, "inputs has no array"),
        (lambda x: x if x > 0 else 0, X, TypeError, "use ops.where"),
        (lambda x: max(x, 0), X, TypeError, "use ops.where"),
        (lambda x: np.where(x > 0, x, 0), X, TypeError, "numpy's where cannot be traced"),
        (lambda x: x**2, X, TypeError, r"use products such as x \* x"),
        (lambda x: 2**x, X, TypeError, "or ops.exp"),
        (lambda x: x[:, :4], X, TypeError, "use ops.halves"),
        (lambda x: x + X, X, TypeError, "Arrays go in `inputs`"),
        (lambda x: None, X, TypeError, "the function's result is a NoneType"),
        (lambda x: ops.cast(x, "int8"), X, TypeError, "dtype is int8"),
        (leaking, X, ValueError, "another trace"),
        ("relu(x)", X, TypeError, "function is a str"),
        (spec.trace(ops.relu), (X, X), TypeError, "2 inputs; the program takes 1"),
    ],
)
def test_bad_expressions(package, f, inputs, error, words):
    with pytest.raises(error, match=words):
        package.transpose_fused(f, inputs)
    with pytest.raises(error, match=words):
        package.quantize_fused(f, inputs, "mxfp8")


def test_ops_is_a_module_of_blockquant():
    from blockquant.ops import relu

    assert relu is spec.ops.relu
    assert set(vars(bq.ops)) >= set(spec.ops.__all__)
