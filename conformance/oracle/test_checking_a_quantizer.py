"""`check` and the assertions, on functions whose arithmetic we know."""

import numpy as np
import pytest

import blockquant_spec as spec
from support.cases import BFLOAT16, DISTINCT_RECIPES

# Rules that differ only outside the ordinary range.
SAME_RULE = {"rceil_reciprocal": "rceil"}


def ordinary_arithmetic(recipe):
    rule = SAME_RULE.get(recipe.scale_rule, recipe.scale_rule)
    return recipe.replace(name="", non_finite="nan_block", scale_rule=rule)


@pytest.mark.parametrize("recipe", DISTINCT_RECIPES, ids=str)
def test_the_inputs_separate_all_recipes(recipe):
    asked = recipe.name.partition(":")[0]
    r = spec.check(lambda x: spec.quantize(x, recipe), asked)
    own = ordinary_arithmetic(recipe)
    alike = {name for name, other in spec.RECIPES.items() if ordinary_arithmetic(other) == own}
    assert set(r.recipes) == alike
    assert not r.refusals and "tail_bfloat16" in r.edge_cases


def test_departures_are_found_across_inputs():
    def theirs(x):
        q = spec.quantize(x, spec.recipe("nvfp4").replace(apply="x/(s*d)"), scale_layout="128x4")
        return q.data >> 4 | q.data << 4, q.scales, q.tensor_scale

    r = spec.check(theirs, "nvfp4")
    assert (r.differences, r.scale_layout) == (["operation_order", "nibble_order"], "128x4")


def test_refusals_and_edge_cases_are_reported_apart():
    def theirs(x):
        if x.dtype == np.float16:
            raise NotImplementedError("no half")
        whole = x[:, : x.shape[1] // 32 * 32]
        x[...] = np.nan_to_num(x.astype(np.float32), nan=0, posinf=np.inf, neginf=-np.inf)
        return spec.quantize(whole, "mxfp4")

    r = spec.check(theirs, "mxfp4")
    assert r.matches and not r.is_complete
    assert r.refusals["ties_float16"] == "NotImplementedError: no half"
    assert r.edge_cases["inf_float32"] == "agrees"
    assert r.edge_cases["nan_float32"].endswith("scales differ")
    assert "expected (33, 35) bytes" in r.edge_cases["tail_float32"]
    spec.testing.assert_conforms(theirs, "mxfp4")
    with pytest.raises(AssertionError, match="no half"):
        spec.testing.assert_conforms(theirs, "mxfp4", strict=True)


def test_a_function_that_reuses_its_buffers():
    buffer = np.empty(1 << 16, np.uint8)

    def theirs(x):
        q = spec.quantize(x, "mxfp8", direction="col")
        buffer[: x.size] = q.data.ravel()
        return buffer[: x.size], q.scales

    assert spec.check(theirs, "mxfp8", direction="col").matches


def test_a_function_that_converts_its_input():
    def theirs(x):
        with np.errstate(over="ignore"):
            return spec.quantize(x.astype(BFLOAT16), "mxfp8:fast")

    r = spec.check(theirs, "mxfp8:fast")
    assert "unexplained" in r.differences
    assert r.notes == ["On bfloat16 input alone, the bytes are those of mxfp8:fast."]


@pytest.mark.parametrize(
    ("theirs", "options", "error", "words"),
    [
        ("nvfp4", {}, TypeError, "expected a function"),
        (lambda x: x, {}, TypeError, r"returned a ndarray; expected \(data, scales\)"),
        (lambda x: 1 / 0, {}, ValueError, "refused every input, first with ZeroDivisionError"),
        (lambda x: (x, x), {}, TypeError, "ties_float32: data is float32; expected the E2M1"),
        (print, {"dtypes": "bfloat16"}, TypeError, "expected a list"),
        (print, {"dtypes": ["int8"]}, TypeError, "dtypes is int8"),
    ],
)
def test_bad_functions(theirs, options, error, words):
    with pytest.raises(error, match=words):
        spec.check(theirs, "mxfp4", **options)


def test_assert_equal_wants_the_recipe_itself():
    x = np.random.default_rng(0).standard_normal((64, 64)).astype(BFLOAT16)
    q = spec.quantize(x, "mxfp4:torchao-even")
    spec.testing.assert_equal(x, q.data, q.scales, "mxfp4:torchao-even")
    with pytest.raises(AssertionError) as failure:
        spec.testing.assert_equal(x, q.data, q.scales, "mxfp4")
    for words in ("bytes of mxfp4:torchao-even", "not of mxfp4", "scale_rule:", "the block scale"):
        assert words in str(failure.value)
