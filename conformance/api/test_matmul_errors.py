"""What `bq.matmul` and `bq.prepack` refuse. Each error names its cause, and `out` is left alone."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant.selftest.cases import with_each_array
from support.cases import BFLOAT16, random_values
from support.devices import Guarded

X, FLOATS = random_values((5, 64), BFLOAT16, 0), random_values((24, 64), BFLOAT16, 1)
W, EXPERTS = spec.quantize(FLOATS, "nvfp4"), spec.quantize_grouped(np.stack([FLOATS] * 2), "nvfp4")


def transformed(values, signs):
    return spec.quantize(values, "nvfp4", hadamard="row", hadamard_signs=signs)


BAD_CALLS = {
    "K": ((X[:, :48], W), {}, "x has 48 elements .* has 64; expected the same K"),
    "K of a quantized x": ((spec.quantize(X, "mxfp8", direction="col"), W), {}, "x has 5 elements"),
    "no axes": ((X[0, 0, ...], W), {}, "x has no axes"),
    "integers": ((X.view(np.int16), W), {}, "x's dtype is int16"),
    "the bias's length": ((X, W, X[0, :23]), {}, r"bias has shape \(23,\); expected \(24,\)"),
    "one bias for experts": ((X, EXPERTS, X[0, :24]), {"group_rows": [2, 3]}, r"\[experts, N\]"),
    "a transform of the weights": ((X, transformed(FLOATS, 1)), {}, "same Hadamard signs"),
    "a transform of x": ((transformed(X, 1), W), {}, "same Hadamard signs"),
    "other signs": ((transformed(X, 1), transformed(FLOATS, 2)), {}, "is 1 for x and 2 for"),
    "an unknown recipe": ((X, W), {"recipe": "sm75"}, "recipe is 'sm75'.*'sm90'"),
    "a recipe's operands": ((X, W), {"recipe": "sm90:fp8"}, "cannot take x in bfloat16"),
    "an unknown dtype": ((X, W), {"dtype": "int8"}, "dtype is"),
    "another dtype than out's": (
        (X, W),
        {"dtype": "float16"},
        "out is float32 .* expected float16",
    ),
    "fewer rows than out's": ((X[:4], W), {}, r"expected float32 of shape \(4, 24\)"),
    "counts without experts": ((X, W), {"group_rows": [5]}, "not a Grouped"),
    "experts without counts": ((X, EXPERTS), {}, "a row count for each of 2 experts"),
    "too few counts": ((X, EXPERTS), {"group_rows": [5]}, "one for each expert"),
    "counts past x": ((X, EXPERTS), {"group_rows": [3, 3]}, "need 6 rows"),
    "a negative count": ((X, EXPERTS), {"group_rows": [3, -1]}, "size -1"),
    "another op's plan": ((X, W), {"plan": bq.Plan()}, "expected a MatmulPlan"),
    "threads": ((X, W), {"threads": 0}, "threads is 0"),
}


def assert_refused(device, error, message, *arguments, **options):
    out = Guarded(device, (5, 24), np.float32)
    with pytest.raises(error, match=message):
        bq.matmul(*arguments, out=out.array, **options)
    out.assert_untouched()


@pytest.mark.parametrize("pack", [bq.prepack, lambda q: q], ids=["prepacked", "unpacked"])
@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_is_named(device, pack, name):
    arguments, options, message = BAD_CALLS[name]
    x, w, *bias = with_each_array(arguments, device.put)
    assert_refused(device, (ValueError, TypeError), message, x, pack(w), *bias, **options)


def test_weights_must_be_quantized_and_experts_of_one_shape():
    ragged = spec.quantize_grouped(FLOATS, "nvfp4", group_rows=[8, 16])
    for call in (bq.prepack, lambda w: bq.matmul(X, w)):
        with pytest.raises(TypeError, match="expected a Quantized, Grouped or Int4Weights"):
            call(FLOATS)
        with pytest.raises(ValueError, match=r"expert 1 has \(16, 64\); expected one shape"):
            call(ragged)


def test_a_cpu_takes_no_plan_and_no_stream():
    with pytest.raises(ValueError, match="plans are for GPUs"):
        bq.matmul(X, W, plan=bq.MatmulPlan(kernel="mma"))
    with pytest.raises(ValueError, match="the input is on the CPU"):
        bq.matmul(X, W, stream=0)


def test_each_array_must_be_on_the_device_of_x(gpu):
    x, w = gpu.put(X), W.to("cuda")
    for weights in (W, bq.prepack(W)):
        assert_refused(gpu, ValueError, "the weights are on cpu; expected cuda:0", x, weights)
    assert_refused(gpu, ValueError, "bias is on the CPU; expected cuda:0", x, w, X[0, :24])
    with pytest.raises(ValueError, match="the weights are on cuda:0; expected cpu"):
        bq.matmul(X, bq.prepack(w))
    with pytest.raises(ValueError, match="group_rows is on cuda:0; expected the CPU"):
        bq.matmul(X, EXPERTS, group_rows=gpu.put(np.array([2, 3])))


def test_a_gpu_refuses_the_recipe_of_other_tensor_cores(gpu):
    x = gpu.put(X)
    own = bq.matmul_recipe(x)
    other = {"sm90": "sm80", "sm80": "sm90"}[own]
    assert_refused(gpu, bq.UnsupportedError, f'give only "{own}"', x, W.to("cuda"), recipe=other)
