"""Cases for the recipes i16 and i8, which emulated CPUs run too."""

import numpy as np

import blockquant_spec as spec
from support.devices import Host
from support.products.matmul_cases import edge_rows
from support.products.product_cases import (
    BFLOAT16,
    INTEGER_RECIPES,
    activations,
    check_matmul,
    from_lines,
    int4,
    weights,
)

# One format for each way in which weights meet a group of x.
FORMS = ["mxfp4", "nvfp4", "int4", "mxfp8_e5m2"]


def check_integer(x, q, *arguments, **options):
    return check_matmul(Host(), x, q, *arguments, recipes=INTEGER_RECIPES, **options)


def check_rows(name, rows, threads=1):
    """K passes a chunk of the tile kernels and ends within a group, and N within a panel."""
    rng = np.random.default_rng(rows)
    x, q = activations(rng, (rows, 600), BFLOAT16, "wide"), weights(rng, 45, 600, name, "wide")
    check_integer(x, q, activations(rng, (45,), BFLOAT16), "float32", threads=threads)


def check_extreme_codes(name):
    """Every weight has one code, and x has the codes whose bytes are largest."""
    peaks = np.array([32639, -32639, 127, -127, -128, 128, 32384, -32384], np.float32)
    x = np.tile(peaks[:, None], (3, 64))
    x[:8, ::32] = 32639
    if name == "int4":
        codes = np.tile(np.arange(16, dtype=np.uint8)[:, None], 64)
        q = spec.pack_int4(codes, np.ones((16, 1)), 0)
    else:
        recipe = spec.recipe(name)
        codes = np.tile(np.arange(1 << recipe.element.bits, dtype=np.uint8)[:, None], 64)
        q = from_lines(recipe, codes, np.full((len(codes), 64 // recipe.block), 126, np.uint8))
    for rows in (x, *x[:10]):  # A single row has a loop of its own.
        check_integer(rows, q)


def check_every_scale(name, rows):
    """Each scale has a panel to itself, as one extreme scale sends its panel to a slower loop.

    It stands in the last block. The first row of x gives the first weights their largest sums.
    """
    rng, blocks = np.random.default_rng(0), 64 // spec.recipe(name).block
    scales = np.zeros((256 * 32, blocks), np.uint8)
    scales[:, -1] = np.arange(256).repeat(32)
    codes = rng.integers(0, 16, (len(scales), 64), np.uint8)
    codes[0::32], codes[1::32] = 7, 15
    x = activations(rng, (rows, 64), np.float32)
    x[0] = 1
    check_integer(x, from_lines(name, codes, scales))


def check_special_values(name):
    rng = np.random.default_rng(0)
    check_integer(np.tile(edge_rows(300), (2, 1)), weights(rng, 40, 300, name, "special"))


def check_int4_groups(group_size):
    rng = np.random.default_rng(group_size)
    x = activations(rng, (19, 900), BFLOAT16, "wide")
    check_integer(x, int4(rng, 40, 900, "wide", group_size), dtype="float32")
