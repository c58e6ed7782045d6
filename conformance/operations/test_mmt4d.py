"""mmt4d: the spec against a plain product, and every row of the kernel table against the spec."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from support import strategies
from support.devices import assert_same_bits
from support.products.matmul_cases import (
    check_mmt4d,
    check_mmt4d_around_its_tile,
    check_mmt4d_at_the_extremes,
    check_on_each_kernel,
    check_packing_then_mmt4d,
    mmt4d_operands,
    rows_of,
    tiles_for,
    tuned_tile,
)

both = pytest.mark.parametrize("lib", [spec, bq], ids=["spec", "kernels"])


@pytest.fixture(params=rows_of("mmt4d"), ids=lambda kernel: kernel.name)
def tiles(request):
    """Forces each row in turn, and gives the types and tiles to try on it."""
    if not request.param.runnable:
        pytest.skip(request.param.reason)
    with bq.use_kernel(request.param):
        yield tiles_for(request.param)


@both
@pytest.mark.parametrize("types", MMT4D_TYPES)
def test_packing_then_mmt4d_is_a_matrix_product(lib, types):
    check_packing_then_mmt4d(lib, types)


def test_each_row_at_the_extremes_of_its_types(tiles):
    check_mmt4d_at_the_extremes(tiles)


def test_each_row_around_its_tile(tiles):
    check_mmt4d_around_its_tile(tiles)


def test_each_row_across_blocks_chunks_and_threads(tiles):
    rng = np.random.default_rng(3)
    for types, (m0, n0, k0) in tiles:
        operands = mmt4d_operands(rng, types, (m0, n0, k0), (72 // m0, 96 // n0, 600 // k0))
        check_mmt4d(types, *operands, threads=3)


@given(
    st.sampled_from(list(MMT4D_TYPES)),
    st.tuples(st.integers(1, 16), st.sampled_from([1, 5, 8, 16, 32]), st.sampled_from([2, 4, 8])),
    st.tuples(*[st.integers(0, 5)] * 3),
    st.lists(st.integers(0, 3), max_size=1),
    strategies.seeds,
)
def test_any_tile_on_every_kernel_that_takes_it(types, tile, outer, batch, seed):
    lhs, rhs, acc = mmt4d_operands(np.random.default_rng(seed), types, tile, outer, batch)
    want = spec.mmt4d(lhs, rhs, types, acc=acc)
    assert_same_bits(bq.mmt4d(lhs, rhs, types, acc=acc), want, "the default kernel")
    if seed % 8 == 0:
        check_on_each_kernel("mmt4d", want, lambda out: bq.mmt4d(lhs, rhs, types, acc=acc, out=out))


@pytest.mark.parametrize("types", ["s16s16", "s8s8"])
def test_an_odd_k0(types):
    check_mmt4d(types, *mmt4d_operands(np.random.default_rng(4), types, (8, 8, 1), (2, 2, 5)))


@pytest.mark.parametrize("types", MMT4D_TYPES)
def test_the_best_tile_is_tuned_and_narrows_with_the_rows(types):
    tuned = [tuned_tile(k.name) for k in rows_of("mmt4d") if k.runnable and types in k.name]
    if not tuned:
        pytest.skip("this CPU has no tuned tiles")
    tallest, n0, k0 = tuned[0][1]
    for rows, m0 in ((0, 1), (1, 1), (2, 2), (3, 4), (7, 8), (4096, tallest)):
        tile = bq.mmt4d_tile(types, rows)
        assert tile == (min(m0, tallest), n0, k0)
        bq.mmt4d(*mmt4d_operands(np.random.default_rng(0), types, tile, (1, 1, 1))[:2], types)
        assert tuned_tile(bq.last_kernel()) == (types, tile)


LHS, RHS, ACC = mmt4d_operands(np.random.default_rng(0), "s16u4", (2, 4, 8), (1, 2, 3))


@both
@pytest.mark.parametrize(
    ("lhs", "rhs", "types", "acc", "message"),
    [
        (LHS, RHS, "i16i4", None, "types is 'i16i4'.*'s16u4', 's16s4'"),
        (LHS, RHS, "s8s4", None, "lhs is int16; s8s4 takes int8"),
        (LHS, RHS, "s16s16", None, "rhs is uint8; s16s16 takes int16"),
        (LHS, RHS.view("uint4"), "s16u4", None, "rhs is uint4; s16u4 takes uint8, as pack makes"),
        (LHS[0], RHS[0], "s16u4", None, r"expected \[M1, K1, M0, K0\]"),
        (LHS[None], RHS, "s16u4", None, "both or neither"),
        (LHS[None], np.stack([RHS, RHS]), "s16u4", None, "same batch size, not 1 and 2"),
        (LHS[:, :2], RHS, "s16u4", None, "same K1, not 2 and 3"),
        (LHS[..., :4], RHS, "s16u4", None, "same K0, not 4 and 8"),
        (LHS[:, :, :0], RHS, "s16u4", None, r"the tile is \(0, 4, 8\)"),
        (LHS, RHS, "s16u4", ACC[:, :1], r"acc has shape .*; expected \(1, 2, 2, 4\)"),
        (LHS, RHS, "s16u4", ACC.astype(np.int64), "acc is int64; expected int32"),
    ],
)
def test_mismatches_are_named(lib, lhs, rhs, types, acc, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lib.mmt4d(lhs, rhs, types, acc=acc)
