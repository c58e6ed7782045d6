"""What `spec.matmul` refuses, and the descriptions of arguments that the bindings share."""

import dataclasses

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec._support import matmul_arguments
from blockquant_spec.casts.geometry import Geometry

X = np.ones((4, 32), np.float32)
Q = spec.quantize(X[:3], "nvfp4")
INT4 = spec.quantize_int4(X[:3], group_size=32)
EXPERTS = spec.quantize_grouped(np.ones((2, 3, 32), np.float32), "nvfp4")
LIMIT = 1 << 30


def floats(*shape):
    return np.broadcast_to(np.float32(1), shape)


def without_bytes(rows, cols):
    """Reading these weights would fail."""
    geometry = Geometry(spec.recipe("mxfp8"), rows, cols)
    return spec.Quantized.of(geometry, (rows, cols), None, None, None)


def quantized(recipe, **options):
    return spec.quantize(X, recipe, **options)


def case(error, message, x=X, q=Q, **options):
    return pytest.param(error, message, x, q, options, id=message)


def counts(error, message, group_rows, **options):
    return case(error, message, q=EXPERTS, group_rows=group_rows, **options)


def untaken(recipe, x, q):
    names = [getattr(each, "recipe", other) for each, other in ((x, "float32"), (q, "int4"))]
    message = "cannot take x in {} with weights in {}; expected".format(*names)
    return case(ValueError, message, x, q, recipe=recipe)


@pytest.mark.parametrize(
    ("error", "message", "x", "q", "options"),
    [
        case(TypeError, "x is a list", x=[1.0] * 32),
        case(TypeError, "x is a Grouped", x=EXPERTS),
        case(TypeError, "x's dtype is float64", x=np.ones(32)),
        case(ValueError, "x has no axes", x=floats()),
        case(TypeError, "the weights are a ndarray", q=X),
        case(ValueError, "x has 31 elements .* has 32; expected the same K", x=X[:, :31]),
        case(ValueError, "x has 4 elements", x=quantized("nvfp4", direction="col"), q=INT4),
        case(ValueError, "hadamard_signs is None for x", q=quantized("nvfp4", hadamard="row")),
        case(
            ValueError,
            "hadamard_signs is 1 for x and 2 for",
            *(quantized("nvfp4", hadamard="row", hadamard_signs=signs) for signs in (1, 2)),
        ),
        case(TypeError, "bias is a list", bias=[0.0] * 3),
        case(TypeError, "bias's dtype is float64", bias=np.zeros(3)),
        case(ValueError, r"bias has shape \(1, 3\); expected \(3,\)", bias=floats(1, 3)),
        counts(ValueError, r"bias has shape \(3,\); expected \(2, 3\)", [1, 1], bias=floats(3)),
        case(TypeError, "dtype is int8", dtype="int8"),
        case(ValueError, "recipe is 'sm_90' .did you mean 'sm90'", recipe="sm_90"),
        untaken("sm90:fp8", X, quantized("fp8_128x128")),
        untaken("sm90:fp8", quantized("fp8_1x128"), quantized("mxfp8")),
        untaken("sm90:fp8", quantized("fp8_1x128"), INT4),
        untaken("sm100:mx", X, Q),
        untaken("sm100:mx", quantized("mxfp4"), Q),
        untaken("sm100:mx", quantized("mxfp8"), quantized("mxint8")),
        untaken("sm100:mx", quantized("fp8_1x128"), quantized("fp8_1x128")),
        case(ValueError, "group_rows was given, but", group_rows=[4]),
        counts(ValueError, "group_rows is None", None),
        counts(ValueError, r"group_rows has shape \(3,\); expected \(2,\)", [1, 1, 1]),
        counts(ValueError, r"group_rows has shape \(1, 2\)", np.ones((1, 2), np.int32)),
        counts(TypeError, "group_rows is uint8", np.ones(2, np.uint8)),
        counts(TypeError, "group_rows is 2; expected a list", 2),
        counts(TypeError, "group_rows holds 1.0", [1.0, 1]),
        counts(ValueError, "gives member 1 the size -1", [1, -1]),
        counts(ValueError, "gives member 1 the size -2", [3, 1], cumulative=True),
        counts(ValueError, "the members need 5 rows; x has 4", [4, 1]),
        counts(ValueError, "the members need 1 rows; x has 0", [0, 1], x=X[:0]),
        counts(ValueError, "cumulative is 1", [1, 1], cumulative=1),
        case(ValueError, "cumulative is True, but there is no group_rows", cumulative=True),
        case(
            ValueError,
            r"expert 0 has shape \(1, 32\) and expert 1 has \(3, 32\)",
            q=spec.quantize_grouped(X, "nvfp4", group_rows=[1, 3]),
            group_rows=[1, 1],
        ),
        case(ValueError, r"M is 2147483648; the limit is 2\^30", x=floats(2, LIMIT, 32)),
        case(ValueError, "N is 1073741825", q=without_bytes(LIMIT + 1, 32)),
        case(ValueError, "K is 1073741825", floats(0, LIMIT + 1), without_bytes(0, LIMIT + 1)),
        case(
            ValueError,
            r"experts \* N is 2147483648",
            q=dataclasses.replace(EXPERTS, partition=EXPERTS.partition._replace(rows=LIMIT)),
            group_rows=[1, 1],
        ),
        case(ValueError, r"the limit is 2\^42", floats(LIMIT, 32), without_bytes(4097, 32)),
    ],
)
def test_errors(error, message, x, q, options):
    with pytest.raises(error, match=message):
        spec.matmul(x, q, **options)


def test_an_empty_result_reads_nothing():
    assert spec.matmul(floats(0, 4096), without_bytes(LIMIT, 4096)).shape == (0, LIMIT)
    assert spec.matmul(floats(LIMIT, LIMIT), without_bytes(0, LIMIT)).shape == (LIMIT, 0)


def test_weights_are_described_without_their_bytes():
    transposed = spec.quantize(X.T, "mxfp4", direction="col", hadamard="col", hadamard_signs=5)
    unread = dataclasses.replace(EXPERTS, member_rows=None, member_cols=None, status=None)
    assert set(map(matmul_arguments.describe_weights, (transposed, unread, INT4))) == {
        (spec.recipe("mxfp4"), None, None, 4, 32, 5),
        (spec.recipe("nvfp4"), None, 2, 3, 32, None),
        (None, 32, None, 3, 32, None),
    }
