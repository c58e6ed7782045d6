"""The search for each int4 group's scale and zero point."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.records.int4_weights import GROUP_SIZES
from support import cases, strategies
from support.products.matmul_cases import assert_same_weights, check_edge_groups, check_int4_weights

both = pytest.mark.parametrize("lib", [spec, bq], ids=["spec", "kernels"])
either_kind = pytest.mark.parametrize("symmetric", [False, True])
W = np.random.default_rng(0).standard_normal((64, 256), np.float32)


def importance(length, seed=1, spread=2):
    weights = np.exp2(spread * np.random.default_rng(seed).standard_normal(length).clip(-4, 3))
    weights[3::11] = 0
    return weights.astype(np.float32)


def group_errors(packed, weights):
    terms = (bq.dequantize_int4(packed).astype(np.float64) - W) ** 2 * weights
    return terms.reshape(len(W), -1, packed.group_size).sum(-1)


@both
def test_known_groups(lib):
    # The plain scale is 32. Only 30/32 of it holds the first row, whose ends are 7 and -8 steps.
    w = np.array([[-240, 210, 30], [-240, 0, 0], [0, 0, 0], [1, np.nan, 2]], np.float32)
    codes, scales, _ = lib.unpack_int4(lib.quantize_int4(w, symmetric=True, search=True))
    assert codes.tolist() == [[0, 15, 9], [0, 8, 8], [8] * 3, [8] * 3]
    assert np.array_equal(scales.ravel(), [30, 30, 0, np.nan], equal_nan=True)


@both
def test_an_outlier_of_no_importance_is_clipped(lib):
    # The plain scale is 32 and its zero point 3. Under 21, -84 is four steps below zero.
    w = np.array([[-84, 21, 231, 396]], np.float32)
    packed = lib.quantize_int4(w, search=True, importance=[1, 1, 1, 0])
    codes, scales, zeros = lib.unpack_int4(packed)
    assert (codes.tolist(), scales.item(), zeros.item()) == ([[0, 5, 15, 15]], 21, 4)


@both
def test_a_tie_goes_to_the_plain_levels_and_then_to_the_least_scale(lib):
    w = np.array([[240, 0], [240, 120]], np.float32)  # 120 is exact under 20, 24 and 30
    packed = lib.quantize_int4(w, symmetric=True, search=True, importance=[0, 1])
    assert lib.unpack_int4(packed)[1].ravel().tolist() == [32, 20]


@either_kind
@pytest.mark.parametrize("weights", [None, importance(256)], ids=["unweighted", "weighted"])
def test_no_group_gets_worse_and_the_whole_gets_better(symmetric, weights):
    costs = 1 if weights is None else weights
    plain = group_errors(spec.quantize_int4(W, symmetric=symmetric), costs)
    packed = spec.quantize_int4(W, symmetric=symmetric, search=True, importance=weights)
    searched = group_errors(packed, costs)
    assert np.all(searched <= plain * (1 + 1e-5))
    assert searched.sum() < plain.sum() * (0.92 if weights is None else 0.8)
    assert set(spec.unpack_int4(packed)[2].ravel()) <= ({8} if symmetric else set(range(16)))


@both
def test_only_the_proportions_in_a_group_count(lib):
    def codes(w, weights):
        return lib.unpack_int4(lib.quantize_int4(w, search=True, importance=weights))[0]

    weights = importance(256)
    for factor in np.float32([2.0**-100, 2.0**100]):
        assert np.array_equal(codes(W * factor, weights * factor), codes(W, weights))
    half = np.where(np.arange(256) < 128, 0, weights)
    assert np.array_equal(codes(W, half)[:, :128], codes(W, None)[:, :128])
    assert np.array_equal(codes(W, half)[:, 128:], codes(W, weights)[:, 128:])


@given(
    shape=st.tuples(st.integers(0, 40), st.integers(0, 600)),
    group_size=st.sampled_from(GROUP_SIZES),
    symmetric=st.booleans(),
    spread=st.sampled_from([None, 2, 40]),
    values=st.tuples(strategies.dtypes, strategies.seeds, strategies.flavours),
    placement=st.tuples(strategies.offsets, strategies.gaps, strategies.threads),
)
def test_kernels_match_the_spec(shape, group_size, symmetric, spread, values, placement):
    weights = spread and importance(shape[1], values[1], spread)
    options = {"group_size": group_size, "symmetric": symmetric, "importance": weights}
    check_int4_weights(cases.random_values(shape, *values), *placement, search=True, **options)


@either_kind
@pytest.mark.parametrize("weights", [None, importance(96)], ids=["unweighted", "weighted"])
def test_edge_groups(symmetric, weights):
    check_edge_groups(symmetric, search=True, importance=weights)


def test_importance_in_other_forms():
    torch = pytest.importorskip("torch")
    weights = torch.tensor(importance(512)).bfloat16()[::2]
    want = spec.quantize_int4(W, search=True, importance=weights.float().numpy())
    for form in (weights, torch.nn.Parameter(weights), weights.tolist(), weights.double().numpy()):
        assert_same_weights(bq.quantize_int4(W, search=True, importance=form), want)


@both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": "yes"}, "search is 'yes'"),
        ({"search": False, "importance": [1] * 3}, "expected search=True"),
        ({"importance": [1, -2, 1]}, r"importance\[1\] is -2; expected zero or a positive"),
        ({"importance": [1, 1, np.nan]}, r"importance\[2\] is nan"),
        ({"importance": [1e39, 1, 1]}, r"importance\[0\] is 1e\+39"),
        ({"importance": [1, 1]}, r"has shape \(2,\); expected \(3,\)"),
        ({"importance": 1.0}, r"has shape \(\); expected \(3,\)"),
        ({"importance": ["a"] * 3}, "expected an array of real numbers"),
    ],
)
def test_bad_arguments_are_named(lib, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lib.quantize_int4(W[:2, :3], **({"search": True} | options))
