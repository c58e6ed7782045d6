"""The tests of pack, mmt4d and the integer products again, on the aarch64 kernels under qemu."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.products.int4 import INT4_RECIPES
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from support.devices import assert_same_bits
from support.products import integer_cases, matmul_cases
from support.products.matmul_cases import HOST, random_weights

pytestmark = pytest.mark.usefixtures("arm")


def test_every_mmt4d_row():
    kernels = HOST.kernels("mmt4d")
    assert {kernel.name.rsplit("_", 1)[1] for kernel in kernels} == {"dotprod", "neon", "portable"}
    for kernel in kernels:
        tiles = matmul_cases.tiles_for(kernel)
        with bq.use_kernel(kernel):
            matmul_cases.check_mmt4d_at_the_extremes(tiles)
            matmul_cases.check_mmt4d_around_its_tile(tiles)


@pytest.mark.parametrize("types", MMT4D_TYPES)
def test_the_best_tile_makes_a_matrix_product(types):
    matmul_cases.check_packing_then_mmt4d(bq, types)


def test_every_count_of_rows():
    for rows in (*range(1, 10), 97):
        matmul_cases.check_a_count_of_rows(rows)


@pytest.mark.parametrize("recipe", INT4_RECIPES)
def test_edge_rows(recipe):
    matmul_cases.check_edge_rows(recipe, 256, "most")


@pytest.mark.parametrize("symmetric", [False, True])
def test_quantizing_weights(symmetric):
    matmul_cases.check_edge_groups(symmetric)


def test_saved_weights_give_the_same_bits(tmp_path):
    rng = np.random.default_rng(0)
    weights, x = random_weights(rng, 70, 300, 64), rng.normal(size=(2, 300)).astype("bfloat16")
    weights.save(tmp_path / "w.npz")
    y = bq.matmul_int4(x, bq.Int4Weights.load(tmp_path / "w.npz"))
    assert bq.last_kernel() == "matmul_int4_dotprod"
    assert_same_bits(y, spec.matmul_int4(x, weights), "y")


@pytest.mark.parametrize("name", integer_cases.FORMS)
def test_the_integer_recipes(name):
    isas = [k.name.rsplit("_", 1)[1] for k in HOST.kernels("matmul") if "integer" in k.name]
    assert isas == ["i8mm", "dotprod", "neon", "portable"]
    for rows in (1, 2, 7):
        integer_cases.check_rows(name, rows, threads=2)
    integer_cases.check_extreme_codes(name)
    integer_cases.check_special_values(name)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_scale(name):
    integer_cases.check_every_scale(name, 2)
