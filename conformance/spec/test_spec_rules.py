"""Each rule of docs/numerics.md, with no kernel to agree with: by hand, or from its formula."""

import copy
import itertools

import ml_dtypes
import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec.casts import hadamard, scales
from blockquant_spec.casts.recipes import CHOICES, SCALE_RULES
from support import cases
from support.devices import assert_same_bits

ULP = 2.0**-23
AMAXES = [1 - ULP / 2, 1, 1 + ULP, 1.75 - ULP, 1.75, 1.75 + ULP, 1.9375 - ULP, 1.9375]
EXPONENTS = {
    "floor": [-1, 0, 0, 0, 0, 0, 0, 0],
    "floor_log": [0, 0, 0, 0, 0, 0, 0, 0],
    "ceil": [0, 0, 1, 1, 1, 1, 1, 1],
    "even": [0, 0, 0, 0, 0, 0, 0, 1],
    "even1": [0, 0, 0, 0, 1, 1, 1, 1],
    "rfloor": [-1, -1, -1, -1, 0, 0, 0, 0],
    "rceil": [0, 0, 0, 0, 0, 1, 1, 1],
    "rceil_log": [0, 0, 0, 0, 0, 0, 1, 1],
    "rceil_reciprocal": [0, 0, 0, 0, 0, 1, 1, 1],
}


@pytest.mark.parametrize("rule", EXPONENTS)
def test_each_e8m0_rule_steps_where_it_says(rule):
    """E4M3's largest value is 1.75 * 2^8. Near 20, a float32 logarithm hides an ulp."""
    x = np.array(AMAXES, np.float32)[:, np.newaxis] * np.float32(2**28)
    q = spec.quantize(x, spec.recipe("mxfp8").replace(scale_rule=rule))
    assert q.scales.ravel().tolist() == [127 + 20 + exponent for exponent in EXPONENTS[rule]]


def formula(text, tensor_amax, **values):
    """The name of a rule with E4M3 scales is its formula, in float32."""
    one, largest = np.float32(1), np.float32(6)
    g = np.float32(2688) / np.float32(tensor_amax)
    return eval(text, {"g": g, "d": one / g, "max": largest, "r": one / largest, **values})


TENSOR_AMAXES = [cases.AWKWARD_AMAX, 0.37, 1234.5]


@pytest.mark.parametrize("rule", [rule for rule, kind in SCALE_RULES.items() if kind == "e4m3"])
def test_each_e4m3_rule_is_its_formula(rule):
    recipe = spec.recipe("nvfp4").replace(scale_rule=rule)
    for amax in TENSOR_AMAXES:
        x = cases.scale_boundaries(recipe, amax).reshape(-1, 16)
        wanted = np.minimum(formula(rule, amax, a=np.abs(x).max(axis=1, keepdims=True)), 448)
        want = wanted.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        assert_same_bits(spec.quantize(x, recipe, amax=amax).scales, want, "scales")


@pytest.mark.parametrize("apply", CHOICES["apply"][1:])
def test_each_way_to_apply_a_scale_is_its_formula(apply):
    def bf16(values):
        return values.astype(cases.BFLOAT16).astype(np.float32)

    recipe = spec.recipe("nvfp4").replace(apply=apply)
    for amax in TENSOR_AMAXES:
        x = cases.ties(recipe, amax, cases.FLOAT32).reshape(-1, 16)
        x = x[x.any(axis=1)]  # so that no scale is zero
        q = spec.quantize(x, recipe, amax=amax)
        s = q.scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        values = formula(apply.replace(" or 1e8", ""), amax, x=x, s=s, bf16=bf16)
        want = np.clip(values, -6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        assert_same_bits(q.codes(), want, "codes")


@pytest.mark.parametrize(
    ("rule", "signs"),
    [
        ("keep", [0, 8, 0, 8]),
        ("negative_input", [0, 0, 0, 8]),
        ("negative", [0, 0, 0, 8]),
        ("not_positive", [8, 8, 0, 8]),
        ("never", [0, 0, 0, 0]),
    ],
)
def test_the_sign_of_a_zero_code(rule, signs):
    x = np.array([[0.0, -0.0, 0.1, -0.1, 4]], np.float32)
    q = spec.quantize(x, spec.recipe("mxfp4").replace(zero_sign=rule))
    assert q.codes().tolist() == [[*signs, 6]]


@pytest.mark.parametrize(
    ("name", "nan"), [("mxfp4", 0xFF), ("nvfp4:torchao", 0x7F), ("fp8_1x128:fp32", 0x7FFFFFFF)]
)
@pytest.mark.parametrize("special", [np.nan, -np.inf])
def test_a_nan_block_has_zero_codes(name, nan, special):
    q = spec.quantize(np.array([[1, -2, special, 3]], np.float32), name)
    assert q.scales.view(f"u{q.scales.itemsize}").tolist() == [[nan]]
    assert not q.data.any()


@pytest.mark.parametrize(("first", "later"), list(itertools.combinations([1, 2, 4, 8], 2)))
def test_the_hadamard_transform_takes_shorter_strides_first(first, later):
    """Two ones that meet before they meet 2^24 are not lost."""
    x = np.zeros(16, np.float32)
    x[[0, later, later + first]] = 2**24, 1, 1
    assert hadamard.transform(x, 0)[0] * 4 == 2**24 + 2


@pytest.mark.parametrize("field", ["scale_rule", "tensor_rule", "apply"])
def test_a_rule_with_no_formula_is_an_error(field):
    """A pickle from a later release can hold such a recipe, since loading skips the checks."""
    with pytest.raises(ValueError, match=f"{field} is 'new'"):
        spec.recipe("nvfp4").replace(**{field: "new"})
    recipe = copy.copy(spec.recipe("nvfp4"))
    vars(recipe)[field] = "new"
    with pytest.raises(ValueError, match=f"{field} is 'new'; expected one of"):
        tensor = scales.tensor_scale_from_amax(recipe, np.float32(1), cases.FLOAT32)
        scales.block_scales(recipe, np.ones(1, np.float32), tensor, cases.FLOAT32)
