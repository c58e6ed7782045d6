"""Slices and joins have the bytes that quantizing the slice or the whole would give."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.records.description import put_together, taken_apart
from support import strategies
from support.devices import assert_same_bits
from support.records import RECORDS, X, assert_same_record

RECIPES = ["nvfp4", "nvfp4_2d", "nvfp4_per_row", "mxfp6_e2m3", "mxfp8", "fp8_128x128", "fp8_1x128"]


def on(device, record):
    if isinstance(record, spec.Int4Weights):
        return record.to(device.name)
    description, arrays = taken_apart(record)
    return put_together(description, [device.put(array) for array in arrays])


@given(data=st.data(), name=st.sampled_from(RECIPES), seed=strategies.seeds)
def test_slices_and_their_join(device, data, name, seed):
    recipe = spec.recipe(name)
    direction = data.draw(st.sampled_from(["row"] + ["col", "transpose"] * (not recipe.per_line)))
    options = {
        "direction": direction,
        "scale_layout": data.draw(st.sampled_from(strategies.scale_layouts(recipe))),
        **({"amax": 5.0} if recipe.tensor_rule and not recipe.per_line else {}),
    }
    rows, cols = data.draw(st.integers(0, 300)), data.draw(st.integers(0, 150))
    step = 1 if direction == "row" and not recipe.square else recipe.block
    cuts = sorted(data.draw(st.lists(st.sampled_from(range(0, rows + 1, step)), max_size=3)))
    x = np.random.default_rng(seed).standard_normal((rows, cols), np.float32)
    whole = spec.quantize(x, recipe, **options)
    parts = []
    for top, bottom in itertools.pairwise([0, *cuts, rows]):
        parts.append(on(device, whole)[top:bottom])
        want = spec.quantize(x[top:bottom], recipe, **options)
        assert_same_record(parts[-1], want)
        assert_same_bits(device.get(bq.dequantize(parts[-1])), spec.dequantize(want), "values")
    assert_same_record(bq.concatenate(parts), whole)


def test_the_first_axis_is_indexed_as_an_arrays_is():
    q = spec.quantize(X.reshape(4, 12, 96), "nvfp4", scale_layout="128x4")
    for index in (1, -1, np.int64(2), slice(None), slice(-3, None), slice(3, 1), slice(2, 99)):
        assert_same_bits(spec.dequantize(q[index]), spec.dequantize(q)[index], str(index))
    assert_same_bits(spec.dequantize(q[1][2]), spec.dequantize(q)[1, 2], "a row")
    assert spec.concatenate([q, q[:1]]).shape == (5, 12, 96)


def test_a_slice_of_rows_shares_their_memory():
    q = spec.quantize(X, "nvfp4")
    assert np.shares_memory(q[3:9].data, q.data)
    assert np.shares_memory(q[3:9].scales, q.scales)


def test_a_hadamard_transform_and_scales_of_columns_stay_with_a_slice():
    per_column = spec.quantize(X, "nvfp4_per_row", direction="col")
    for q in (RECORDS["transposed"], per_column):
        assert_same_bits(spec.dequantize(q[16:]), spec.dequantize(q)[16:], "values")
        assert_same_record(spec.concatenate([q[:16], q[16:]]), q)


@pytest.mark.parametrize("cut", [0, 5, 32, 47])
def test_int4_weights(device, cut):
    whole = on(device, RECORDS["int4"])
    assert_same_record(whole[cut:], spec.quantize_int4(X[cut:], group_size=32))
    assert_same_record(bq.concatenate([whole[:cut], whole[cut:]]), whole)


@pytest.mark.parametrize("name", RECIPES)
def test_experts(device, name):
    x = X.reshape(3, 16, 96)
    whole = spec.quantize_grouped(x, name)
    assert_same_record(bq.stack([on(device, spec.quantize(w, name)) for w in x]), whole)
    there = on(device, whole)
    assert_same_record(there[1:], spec.quantize_grouped(x[1:], name))
    assert_same_record(bq.concatenate([there[:0], there[:2], there[2:]]), whole)


@pytest.mark.parametrize(
    ("x", "sizes", "rest", "rest_sizes"),
    [
        (X, {"group_rows": [7, 0, 30]}, X[7:37], {"group_rows": [0, 30]}),
        (X, {"group_cols": [40, 56]}, X[:, 40:], {"group_cols": [56]}),
        (
            X.ravel(),
            {"group_rows": [2, 3], "group_cols": [9, 40]},
            X.ravel()[18:138],
            {"group_rows": [3], "group_cols": [40]},
        ),
    ],
)
def test_ragged_members(x, sizes, rest, rest_sizes):
    want = spec.quantize_grouped(rest, "nvfp4", **rest_sizes)
    assert_same_record(spec.quantize_grouped(x, "nvfp4", **sizes)[1:], want)


NVFP4, SQUARE = spec.quantize(X, "nvfp4"), spec.quantize(X, "nvfp4_2d")
TILES = spec.quantize(X, "fp8_128x128")
RENAMED = dataclasses.replace(spec.recipe("nvfp4"), ties="away")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SQUARE[8:], ValueError, "at row 8; expected a multiple of 16"),
        (lambda: RECORDS["transposed"][:20], ValueError, "at row 20; expected a multiple of 16"),
        (lambda: NVFP4[::2], ValueError, "step is 2"),
        (lambda: NVFP4[48], IndexError, "index is 48; the first axis has length 48"),
        (lambda: NVFP4[:, :16], TypeError, "expected an integer or a slice of rows"),
        (lambda: NVFP4[0][:16], ValueError, "no axis of rows"),
        (lambda: list(NVFP4), TypeError, "not iterable"),
        (lambda: RECORDS["int4"][0], TypeError, "expected a slice of rows"),
        (lambda: bq.concatenate([]), ValueError, "no records"),
        (lambda: bq.concatenate(NVFP4), TypeError, "expected a list"),
        (lambda: bq.concatenate([NVFP4, X]), TypeError, "a record is a ndarray"),
        (lambda: bq.concatenate([NVFP4, RECORDS["int4"]]), ValueError, "the class is Quantized"),
        (
            lambda: bq.concatenate([NVFP4, SQUARE]),
            ValueError,
            "recipe is nvfp4 in one and nvfp4_2d",
        ),
        (lambda: bq.concatenate([NVFP4, spec.quantize(X, RENAMED)]), ValueError, "recipe is"),
        (lambda: bq.concatenate([TILES, TILES]), ValueError, "48 rows; expected a multiple of 128"),
        (lambda: bq.concatenate([NVFP4, spec.quantize(X * 2, "nvfp4")]), ValueError, "one amax"),
        (lambda: bq.concatenate([NVFP4, spec.quantize(X.T, "nvfp4")]), ValueError, "the shape"),
        (lambda: bq.stack([NVFP4, NVFP4[1:]]), ValueError, r"shape is \(48, 96\) in one"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
