"""`explain` and `check` on recipes that choose among scales, or have a tensor scale per line."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec.casts import candidates
from support.cases import BFLOAT16

RECIPES = [name for name, r in spec.RECIPES.items() if r.candidates != "one" or r.per_line]
SEARCHES = [name for name in RECIPES if spec.recipe(name).searches]
X = np.random.default_rng(0).standard_normal((72, 160)).astype(BFLOAT16)


def importance(length):
    return np.exp2(3 * np.random.default_rng(1).standard_normal(length, np.float32))


def details(report):
    return "\n".join(f"{name}: {detail}" for name, detail in report.departures)


@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_right_kernel_matches_by_name(recipe, direction):
    x = X[:, :150].copy()
    x[3, 3], x[50, 99], x[7] = np.nan, 40, 0
    weights = importance(x.shape[direction == "row"]) if recipe in SEARCHES else None
    q = spec.quantize(x, recipe, direction=direction, scale_layout="128x4", importance=weights)
    r = spec.testing.assert_equal(x, q, importance=weights)
    assert (r.recipes, r.notes) == ([recipe], [])


@pytest.mark.parametrize("recipe", ["nvfp4_2d:4over6", "nvfp4_per_row:4over6", "nvfp4:search"])
def test_tiles_lines_and_weights_that_cross_chunks(recipe):
    x = np.random.default_rng(0).standard_normal((19, 5000), np.float32)
    weights = importance(5000) if recipe in SEARCHES else None
    q = spec.quantize(x, recipe, importance=weights)
    assert spec.explain(x, q, importance=weights).recipes == [recipe]


@pytest.mark.parametrize(
    ("asked", "made", "words"),
    [
        ("nvfp4:4over6", "nvfp4", "tries no other, and should take the better of the scales"),
        ("nvfp4", "nvfp4:4over6-448", "takes the better of the scales that bring its amax to 6"),
        ("nvfp4:4over6", "nvfp4:4over6-mse", "by the sum of their squared errors"),
        ("nvfp4:4over6-mse", "nvfp4:4over6", "by the sum of their absolute errors"),
        ("nvfp4:4over6", "nvfp4:4over6-448", "g is 2688 / amax, and should be 1536 / amax"),
        ("nvfp4:4over6-448", "nvfp4:4over6", "g is 1536 / amax, and should be 2688 / amax"),
        ("nvfp4_2d:4over6", "nvfp4:4over6", "square is False"),
        ("nvfp4_per_row", "nvfp4", "there is one tensor scale for the whole tensor, and there"),
        ("nvfp4", "nvfp4_per_row", "there is a tensor scale for each row, and there"),
        ("nvfp4_per_row:4over6", "nvfp4:4over6", "should be a tensor scale for each row"),
        ("nvfp4:search", "nvfp4", "should take the best scale from 9 codes below"),
        ("mxfp4:search", "mxfp4", "from 4 codes below the rule's to 1 above"),
    ],
)
def test_another_recipe_is_named_and_described(asked, made, words):
    q = spec.quantize(X, made)
    for tensor_scale in (q.tensor_scale, None):
        r = spec.explain(X, q.data, q.scales, asked, tensor_scale)
        assert made in r.recipes and not r.matches and r.reproducer
        assert words in details(r)
        assert len(r.departures) == 1 or "nvfp4" in (asked, made), details(r)


@pytest.mark.parametrize(
    ("asked", "changes", "differences"),
    [
        ("nvfp4", {"bound": 256}, ["tensor_scale"]),
        ("nvfp4:4over6", {"candidates": "one", "norm": "squared"}, ["scale_choice"]),
        ("nvfp4_2d:4over6", {"norm": "squared"}, ["scale_choice"]),
        ("nvfp4_2d:4over6", {"bound": 448}, ["tensor_scale"]),
        (
            "nvfp4_per_row:4over6",
            {"norm": "squared", "bound": 448},
            ["scale_choice", "tensor_scale"],
        ),
        ("nvfp4:4over6", {"zero_sign": "never"}, ["zero_sign"]),
        ("nvfp4:search", {"candidates": "-4..1"}, ["scale_choice"]),
        ("mxfp4:search", {"norm": "absolute"}, ["scale_choice"]),
    ],
)
def test_departures_that_have_no_name(asked, changes, differences):
    x = X.copy()
    x[16:32, :16] = np.resize([1.5, 1.125], 16)  # a tile that is exact with its amax at 4
    r = spec.explain(x, spec.quantize(x, spec.recipe(asked).replace(**changes)), asked)
    assert (r.nearest, r.differences) == (asked, differences)
    assert [detail.split()[0] for _, detail in r.departures] == [
        field for field in changes if field != "norm" or "candidates" not in changes
    ]


@pytest.mark.parametrize("made", ["nvfp4:4over6-mse", "nvfp4_per_row", "nvfp4:search"])
def test_a_departure_in_storage_from_a_recipe_that_was_not_asked(made):
    q = spec.quantize(X, made)
    r = spec.explain(X, q.data >> 4 | q.data << 4, q.scales, "nvfp4", q.tensor_scale)
    assert (r.nearest, r.differences) == (made, ["nibble_order"])


def test_the_reproducer_shows_the_choice():
    x = np.zeros((1, 32), np.float32)
    x[0, 0], x[0, 16:18] = 6, (1.5, 1.125)  # which are 4 and 3 under a scale of 96
    unchosen = spec.recipe("nvfp4:4over6").replace(candidates="one", norm="squared")
    block = spec.explain(x, spec.quantize(x, unchosen), "nvfp4:4over6").reproducer
    assert (block.block, block.step) == (1, "block scale")
    assert "(64.0), and the candidate with the least absolute error is 0x6c (96.0)" in block.detail


def test_tensor_scales_of_rows():
    q = spec.quantize(X, "nvfp4_per_row")

    def explained(tensor_scale, q=q):
        return spec.explain(X, q.data, q.scales, "nvfp4_per_row", tensor_scale)

    assert explained(q.tensor_scale[:, np.newaxis]).matches
    unwritten = np.where(np.arange(72) < 64, q.tensor_scale, np.float32(0))
    assert "8 of 72 rows differ; for row 64, 0.0 is stored" in details(explained(unwritten))
    assert "a decode factor, not an amax" in details(explained(q.tensor_scale / 2688))
    assert explained(q.tensor_scale.max()).differences == ["tensor_scale"]
    whole = spec.quantize(X, "nvfp4")
    r = explained(np.full(72, whole.tensor_scale), whole)
    assert "nvfp4" in r.recipes and details(r).startswith("tensor_scale: per_line is False")
    assert r.reproducer.tensor_amax == q.tensor_scale[r.reproducer.line]
    with pytest.raises(TypeError, match="one float32 for each of the 72 lines"):
        explained(q.tensor_scale[:64])


@pytest.mark.parametrize("recipe", SEARCHES)
def test_importance_that_one_side_lacks(recipe):
    weights = importance(160)
    r = spec.explain(X, spec.quantize(X, recipe), importance=weights)
    assert details(r) == "scale_choice: the search ignores the importance"
    r = spec.explain(X, spec.quantize(X, recipe, importance=weights))
    assert r.differences == ["unexplained"] and "give its importance" in r.notes[0]


def test_another_order_of_summation(monkeypatch):
    def backwards(recipe, x, *rest, errors=candidates._errors):
        return errors(recipe, x[..., ::-1], *rest)

    x = np.random.default_rng(0).integers(-20, 21, (128, 256)).astype(np.float32) / 7
    with monkeypatch.context() as patch:
        patch.setattr(candidates, "_errors", backwards)
        q = spec.quantize(x, "nvfp4:4over6")
    r = spec.explain(x, q)
    assert r.differences == ["unexplained"] and "order of summation" in r.clusters[-1]
    q = spec.quantize(x, "nvfp4:4over6")
    q.scales[5] += 1
    assert "order of summation" not in str(spec.explain(x, q))


@pytest.mark.parametrize("recipe", SEARCHES)
def test_check_passes_an_importance(recipe):
    def weighted(x, importance):
        return spec.quantize(x, recipe, direction="col", importance=importance)

    options = {"dtypes": ["bfloat16"], "direction": "col", "importance": True}
    assert spec.testing.assert_conforms(weighted, recipe, strict=True, **options).recipes == [
        recipe
    ]
    r = spec.check(lambda x, _: weighted(x, None), recipe, **options)
    assert details(r) == "scale_choice: the search ignores the importance"


@pytest.mark.parametrize(
    ("asked", "made"),
    [("nvfp4_per_row", "nvfp4"), ("nvfp4_per_row:4over6", "nvfp4_per_row:4over6")],
)
def test_check_on_the_inputs_for_rows(asked, made):
    r = spec.check(lambda x: spec.quantize(x, made), asked, dtypes=["float16"])
    assert r.recipes == [made] and r.is_complete


@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        ("nvfp4", {"importance": importance(160)}, "nvfp4 does not search"),
        ("nvfp4:search", {"importance": importance(72)}, r"expected \(160,\)"),
        ("nvfp4:search", {"importance": -importance(160)}, r"importance\[0\] is -"),
        ("nvfp4_per_row", {"amax": 1.0}, "finds each line's amax itself"),
    ],
)
def test_bad_arguments(recipe, options, words):
    with pytest.raises(ValueError, match=words):
        spec.explain(X, spec.quantize(X, recipe), **options)


def test_check_refuses_an_importance_before_it_calls_the_function():
    with pytest.raises(ValueError, match="nvfp4 does not search"):
        spec.check(pytest.fail, "nvfp4", importance=True)
