"""What the spec promises of a search, of four-over-six and of a tensor scale for each line."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec._support import pieces
from support import cases, strategies

each_search = pytest.mark.parametrize("name", ["nvfp4:search", "mxfp4:search"])
each_library = pytest.mark.parametrize("library", [spec, bq], ids=["spec", "native"])


def block_errors(x, q, importance):
    squares = (spec.dequantize(q).astype(np.float64) - x.astype(np.float64)) ** 2 * importance
    return squares.reshape(len(x), -1, q.recipe.block).sum(axis=2)


def same_bytes(first, second):
    return np.array_equal(first.data, second.data) and np.array_equal(first.scales, second.scales)


@each_search
@given(strategies.seeds, st.integers(-120, 105), st.integers(-100, 100))
def test_no_block_is_worse_than_under_the_default_scale(name, seed, size, weight):
    x = cases.random_values((8, 128), cases.FLOAT32, seed) * np.float32(2.0**size)
    importance = 2.0 ** (weight + np.random.default_rng(seed).uniform(-8, 8, 128))
    searched = block_errors(x, spec.quantize(x, name, importance=importance), importance)
    default = block_errors(x, spec.quantize(x, name.partition(":")[0]), importance)
    # The search adds its 32 terms in float32.
    assert (searched <= default * (1 + 2.0**-18)).all()
    assert size < -110 or (searched < default).any()


@each_search
def test_the_winner_is_the_best_of_its_window(name):
    x = cases.random_values((64, 128), cases.BFLOAT16, 0, "normal")
    importance = 2.0 ** np.random.default_rng(0).uniform(-8, 8, 128)
    default = spec.quantize(x, name.partition(":")[0])
    grid = spec.E2M1.values[:8].astype(np.float64)
    blocks = np.abs(x.astype(np.float64)).reshape(64, -1, default.recipe.block, 1)
    errors = []
    for offset in range(-9, 7) if name == "nvfp4:search" else range(-4, 2):
        codes = default.scales.astype(int) + offset
        if name == "nvfp4:search":
            scales = spec.E4M3.values[np.minimum(codes, 126)] * float(default.tensor_scale) / 2688
        else:
            scales = 2.0 ** (codes - 127)
        distances = np.abs(blocks - grid * scales[..., np.newaxis, np.newaxis]).min(axis=3)
        errors.append((distances**2 * importance.reshape(-1, default.recipe.block)).sum(axis=2))
    found = block_errors(x, spec.quantize(x, name, importance=importance), importance)
    np.testing.assert_allclose(found, np.min(errors, axis=0), rtol=1e-4)


def test_a_search_gains_over_one_decibel_on_gaussian_weights():
    x = cases.random_values((256, 512), cases.BFLOAT16, 0, "normal")
    default, searched = (
        block_errors(x, spec.quantize(x, name), 1).sum() for name in ("nvfp4", "nvfp4:search")
    )
    assert 10 * np.log10(default / searched) > 1.2


def test_a_tie_goes_to_the_default_scale_and_then_to_the_lowest():
    """Scales of 1 and 2 both hold the first row. Only 1/2, 1/4 and 1/8 hold 3/4, in the second."""
    x = np.zeros((2, 32), np.float32)
    x[:, 0], x[1, 1] = 4, 0.75
    assert spec.quantize(x[0], "mxfp4:search").scales.item() == 127
    assert spec.quantize(x[1], "mxfp4:search", importance=np.eye(32)[1]).scales.item() == 124


@each_search
def test_equal_weights_and_blocks_of_zero_weights_are_searched_unweighted(name):
    x = cases.random_values((16, 96), cases.BFLOAT16, 1)
    importance = np.repeat([0.0, 3e30, 1e-44], 32)
    assert same_bytes(spec.quantize(x, name, importance=importance), spec.quantize(x, name))


@each_search
def test_importance_goes_with_the_block_axis_of_each_direction_and_member(name):
    x = cases.random_values((2, 48, 64), cases.BFLOAT16, 2)
    rng = np.random.default_rng(2)
    by_row, by_column = rng.random((2, 64)) ** 8, rng.random((2, 48)) ** 8
    rows, columns = spec.quantize_grouped(
        x, name, direction=("row", "transpose"), importance=(by_row, by_column)
    )
    for index, member in enumerate(x):
        assert same_bytes(rows[index], spec.quantize(member, name, importance=by_row[index]))
        assert same_bytes(
            columns[index], spec.quantize(member.T, name, importance=by_column[index])
        )
        assert not same_bytes(rows[index], spec.quantize(member, name))


@each_library
@pytest.mark.parametrize(
    ("recipe", "importance", "error", "message"),
    [
        ("nvfp4:search", [1.0] * 31, ValueError, r"shape \(31,\); expected \(32,\)"),
        ("nvfp4:search", np.ones((4, 32)), ValueError, r"shape \(4, 32\); expected \(32,\)"),
        ("nvfp4:search", 1.0, ValueError, r"shape \(\)"),
        ("nvfp4:search", [1] * 31 + [-1], ValueError, r"importance\[31\] is -1"),
        ("nvfp4:search", [-1e-60] * 32, ValueError, r"importance\[0\] is -1e-60"),
        ("mxfp4:search", [1, np.nan] * 16, ValueError, r"importance\[1\] is nan"),
        ("mxfp4:search", [1e39] * 32, ValueError, "finite float32"),
        ("nvfp4:search", ["1"] * 32, TypeError, "real numbers"),
        ("nvfp4:search", np.ones(32, complex), TypeError, "real numbers"),
        ("nvfp4", np.ones(32), ValueError, "nvfp4 does not search"),
        ("nvfp4:4over6", np.ones(32), ValueError, "does not search"),
    ],
)
def test_bad_importance_is_refused(library, recipe, importance, error, message):
    with pytest.raises(error, match=message):
        library.quantize(np.ones((4, 32), np.float32), recipe, importance=importance)


def test_four_over_six_takes_the_scale_that_holds_a_block():
    """With an amax of 1536, a scale is its own value. Only a top of 4 holds the 3 beside it."""
    x = np.zeros((3, 16), np.float32)
    x[:, :2] = [[1536, 256], [24, 4], [16, 12]]
    q = spec.quantize(x, "nvfp4:4over6")
    assert spec.E4M3.decode(q.scales).ravel().tolist() == [256, 4, 4]
    np.testing.assert_allclose(spec.dequantize(q), x, rtol=2e-7)


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4:4over6"])
def test_a_line_gets_the_bytes_that_it_would_alone(name):
    per_line = name.replace("nvfp4", "nvfp4_per_row")
    x = cases.random_values((9, 70), cases.BFLOAT16, 3)
    x[4] = 0
    rows, columns = spec.quantize(x, per_line), spec.quantize(x.T, per_line, direction="transpose")
    for index, line in enumerate(x):
        alone = spec.quantize(line, name)
        for q in (rows, columns):
            assert np.array_equal(q.data[index], alone.data[0])
            assert np.array_equal(q.scales[index], alone.scales[0])
            assert q.tensor_scale[index] == alone.tensor_scale
        assert np.array_equal(spec.dequantize(rows)[index], spec.dequantize(alone))


@pytest.mark.parametrize("name", ["nvfp4_per_row:4over6", "nvfp4_2d:4over6", "nvfp4:search"])
@pytest.mark.parametrize("direction", ["row", "col"])
def test_pieces_change_nothing(monkeypatch, name, direction):
    x = cases.random_values((300, 300), cases.BFLOAT16, 4)
    importance = np.random.default_rng(4).random(300) ** 8 if "search" in name else None
    whole = spec.quantize(x, name, direction=direction, importance=importance)
    values = spec.dequantize(whole)
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 128 * 128)
    assert same_bytes(spec.quantize(x, name, direction=direction, importance=importance), whole)
    assert np.array_equal(spec.dequantize(whole), values)


@each_library
def test_a_recipe_that_is_per_line_takes_no_amax(library):
    with pytest.raises(ValueError, match="finds each line's amax itself"):
        library.quantize(np.ones((4, 32), np.float32), "nvfp4_per_row", amax=1.0)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("mxfp8", {"candidates": "-4..1"}, "needs E2M1 elements"),
        ("mxfp4", {"candidates": "-4..1", "block": 64}, "needs blocks of 16 or 32"),
        ("mxfp4", {"candidates": "-4..1", "square": True}, "needs squares to be of 16"),
        ("mxfp4", {"candidates": "4over6"}, "needs the tensor_rule 'amax'"),
        ("nvfp4:modelopt", {"per_line": True}, "needs the tensor_rule 'amax'"),
        ("nvfp4_2d", {"per_line": True}, "needs blocks that are not square"),
        ("nvfp4", {"norm": "absolute"}, "one candidate needs no error"),
        ("mxfp4", {"bound": 256}, "are for E4M3 scales"),
    ],
)
def test_fields_that_do_not_go_together_are_refused(name, fields, message):
    with pytest.raises(ValueError, match=message):
        spec.recipe(name).replace(**fields)
