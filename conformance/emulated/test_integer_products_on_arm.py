"""The tests of pack, mmt4d and matmul_int4 again, on the aarch64 kernels under qemu."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.products.int4 import INT4_RECIPES
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from emulated.test_other_cpus import arm, arm_command  # noqa: F401
from operations import test_int4, test_int4_weights, test_mmt4d
from support.devices import assert_same_bits
from support.matmul_cases import HOST, random_weights

pytestmark = pytest.mark.usefixtures("arm")


def test_every_mmt4d_row():
    kernels = HOST.kernels("mmt4d")
    assert {kernel.name.rsplit("_", 1)[1] for kernel in kernels} == {"dotprod", "neon", "portable"}
    for kernel in kernels:
        tiles = test_mmt4d.tiles_for(kernel)
        with bq.use_kernel(kernel):
            test_mmt4d.test_each_row_at_the_extremes_of_its_types(tiles)
            test_mmt4d.test_each_row_around_its_tile(tiles)


@pytest.mark.parametrize("types", MMT4D_TYPES)
def test_the_best_tile_makes_a_matrix_product(types):
    test_mmt4d.test_packing_then_mmt4d_is_a_matrix_product(bq, types)


def test_every_count_of_rows():
    for rows in (*range(1, 10), 97):
        test_int4.test_every_count_of_rows_on_one_thread_and_several(rows)


@pytest.mark.parametrize("recipe", INT4_RECIPES)
def test_edge_rows(recipe):
    test_int4.test_edge_rows_together_and_alone(recipe, 256, "most")


@pytest.mark.parametrize("symmetric", [False, True])
def test_quantizing_weights(symmetric):
    test_int4_weights.test_edge_groups(symmetric)


def test_saved_weights_give_the_same_bits(tmp_path):
    rng = np.random.default_rng(0)
    weights, x = random_weights(rng, 70, 300, 64), rng.normal(size=(2, 300)).astype("bfloat16")
    weights.save(tmp_path / "w.npz")
    y = bq.matmul_int4(x, bq.Int4Weights.load(tmp_path / "w.npz"))
    assert bq.last_kernel() == "matmul_int4_dotprod"
    assert_same_bits(y, spec.matmul_int4(x, weights), "y")
