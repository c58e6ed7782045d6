"""Every matmul kernel and plan against the spec, bit for bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from support import cases, strategies
from support.devices import assert_same_bits
from support.products.product_cases import (
    BFLOAT16,
    FLAVOURS,
    FLOAT_TYPES,
    FORMATS,
    PLANS,
    Placement,
    activations,
    block_scaled,
    check_matmul,
    from_lines,
    int4,
    placed,
    weights,
)

HALF_TYPES = FLOAT_TYPES[:2]

flavours = st.sampled_from(FLAVOURS)
float_types = st.sampled_from(FLOAT_TYPES)
directions = st.sampled_from(["row", "row", "col", "transpose"])
placements = st.builds(
    Placement,
    strategies.offsets,
    strategies.gaps,
    strategies.offsets,
    strategies.offsets,
    strategies.gaps,
)
some_plans = st.lists(st.sampled_from(PLANS), min_size=3, max_size=3)


@st.composite
def shapes(draw):
    """M, N and K, around the sizes of tiles, chunks and segments. The spec's cost bounds them."""
    k = draw(
        strategies.sizes
        | st.builds(
            lambda a, b: 1024 * a + b, st.integers(1, 5), st.sampled_from([0, -1, 1, 8, 128, 500])
        )
    )
    n = draw(strategies.sizes)
    m = draw(st.integers(0, 20) | strategies.sizes)
    return min(m, 3_000_000 // max(n * k, 1) + 1), n, k


@st.composite
def any_lines(draw, rng, lines, length):
    recipe = draw(
        st.sampled_from([spec.recipe(name) for name in FORMATS if name != "int4"])
        | strategies.recipes
    )
    layout = draw(st.sampled_from(strategies.scale_layouts(recipe)))
    return block_scaled(rng, lines, length, recipe, draw(flavours), draw(directions), layout)


@st.composite
def epilogues(draw, rng, n):
    bias = (
        activations(rng, (n,), draw(float_types), draw(flavours)) if draw(st.booleans()) else None
    )
    return {
        "bias": bias,
        "dtype": draw(st.none() | float_types),
        "plans": draw(some_plans),
        "at": draw(placements),
    }


@pytest.mark.parametrize("x_type", FLOAT_TYPES, ids=str)
@given(data=st.data(), shape=shapes(), seed=strategies.seeds, flavour=flavours)
def test_any_block_scaled_weights(device, x_type, data, shape, seed, flavour):
    (m, n, k), rng = shape, np.random.default_rng(seed)
    x, q = activations(rng, (m, k), x_type, flavour), data.draw(any_lines(rng, n, k))
    check_matmul(device, x, q, **data.draw(epilogues(rng, n)))


@given(
    data=st.data(),
    shape=shapes(),
    seed=strategies.seeds,
    group_size=st.sampled_from([32, 64, 128, 256]),
)
def test_any_int4_weights(device, data, shape, seed, group_size):
    (m, n, k), rng = shape, np.random.default_rng(seed)
    x = activations(rng, (m, k), data.draw(float_types), data.draw(flavours))
    check_matmul(
        device, x, int4(rng, n, k, data.draw(flavours), group_size), **data.draw(epilogues(rng, n))
    )


@given(data=st.data(), shape=shapes(), seed=strategies.seeds)
def test_any_quantized_x(device, data, shape, seed):
    (m, n, k), rng = shape, np.random.default_rng(seed)
    x, q = data.draw(any_lines(rng, m, k)), data.draw(any_lines(rng, n, k))
    check_matmul(device, x, q, **data.draw(epilogues(rng, n)))


@pytest.mark.parametrize("x_type", HALF_TYPES, ids=str)
@pytest.mark.parametrize("flavour", ["gaussian", "special"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_plan(device, name, flavour, x_type):
    """K has a partial segment in a partial round, and N a partial tile in a partial panel."""
    rng = np.random.default_rng(1)
    x, q = activations(rng, (19, 5400), x_type, flavour), weights(rng, 150, 5400, name, flavour)
    check_matmul(device, x, q, dtype="float32", plans=PLANS)


@pytest.mark.parametrize("x_type", HALF_TYPES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_every_row_of_the_widest_tile(device, name, x_type):
    rng = np.random.default_rng(2)
    x, q = activations(rng, (185, 200), x_type), weights(rng, 270, 200, name)
    check_matmul(device, x, q, activations(rng, (270,), x_type), plans=PLANS)


@pytest.mark.parametrize("recipe", cases.DISTINCT_RECIPES, ids=str)
def test_every_library_recipe(device, recipe):
    rng = np.random.default_rng(3)
    check_matmul(
        device,
        activations(rng, (3, 160), BFLOAT16),
        block_scaled(rng, 20, 160, recipe),
        dtype="float32",
    )


def one_code_in_each_row(codes, length):
    """An infinite weight then spoils no other. The place varies, so that each is decoded."""
    rows = np.arange(len(codes))
    matrix = np.zeros((len(codes), length), np.uint8)
    matrix[rows, (rows + rows // 16 * 5) % length] = codes
    return matrix


@pytest.mark.parametrize("x_type", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    "name", ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxint8"]
)
def test_every_code_under_every_scale(device, name, x_type):
    recipe = spec.recipe(name)
    scales, codes = np.indices((256, 1 << recipe.element.bits), np.uint8).reshape(2, -1)
    q = from_lines(
        recipe, one_code_in_each_row(codes, 32), scales[:, None].repeat(32 // recipe.block, 1)
    )
    y = check_matmul(device, np.ones((1, 32), x_type), q, dtype="float32")
    assert len(np.unique(y)) > 100


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8", "mxfp8_e5m2", "mxfp6_e3m2", "mxint8"])
def test_every_code_under_every_scale_in_x(device, name):
    recipe = spec.recipe(name)
    scales, codes = np.indices((256, 1 << recipe.element.bits), np.uint8).reshape(2, -1)
    x = from_lines(recipe, one_code_in_each_row(codes, 16), scales[:, None])
    check_matmul(device, x, spec.quantize(np.ones((1, 16), np.float32), "mxfp8"), dtype="float32")


# The first two are the limits of the short int4 decoder, and the others lie just past them.
@pytest.mark.parametrize("x_type", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    ("zero", "scale"),
    [(0, 64), (16, -64), (7.5, 1), (-1, 1), (17, 1), (8, 65), (8, 128), (0, 4400)],
)
def test_every_int4_code_and_zero_point(device, zero, scale, x_type):
    rng = np.random.default_rng(4)
    zeros = np.array([*range(17), zero] * 8, np.float32)[:, None]
    scales = (rng.uniform(-1, 1, zeros.shape) * 2.0 ** rng.integers(-30, 7, zeros.shape)).astype(
        np.float32
    )
    scales[17] = scale
    q = spec.pack_int4(np.tile(np.arange(16, dtype=np.uint8), (len(zeros), 1)), scales, zeros)
    check_matmul(device, np.eye(16, dtype=x_type), q, dtype="float32")


def test_sums_that_underflow_and_overflow(device):
    rng = np.random.default_rng(5)
    exponents = np.array([-133, -126, -120, -110, 118, 122, 125])[:, None]
    x = (rng.standard_normal((7, 2100)) * 2.0**exponents).astype(BFLOAT16)
    for name in ("nvfp4", "mxfp8"):
        y = check_matmul(device, x, weights(rng, 40, 2100, name), dtype="float32", plans=PLANS[::5])
        assert not np.isfinite(y).all()
        assert (np.abs(y[np.isfinite(y)]) < 2.0**-126).any()


@pytest.mark.parametrize(("name", "other"), [("nvfp4", "transpose"), ("mxfp8", "col")])
def test_the_three_products_of_a_training_step(device, name, other):
    """The operands come from the device's own casts, unpacked, with their scales swizzled."""
    rng = np.random.default_rng(6)
    x, w, dy = (activations(rng, shape, BFLOAT16) for shape in [(160, 96), (144, 96), (160, 144)])
    transform = {"hadamard": other} if name == "nvfp4" else {}

    def operands(library, put):
        def cast(values, recipe, **options):
            return library.quantize(
                put(values), recipe, direction=("row", other), scale_layout="128x4", **options
            )

        xs, ws = cast(x, name, **transform), cast(w, f"{name}_2d")
        dys = cast(dy, name, rounding="stochastic", seed=7, **transform)
        return [(xs[0], ws[0]), (dys[0], ws[1]), (dys[1], xs[1])]

    x32, w32, dy32 = (values.astype(np.float32) for values in (x, w, dy))
    exact = [x32 @ w32.T, dy32 @ w32, dy32.T @ x32]
    for there, here, product in zip(
        operands(bq, device.put), operands(spec, np.asarray), exact, strict=True
    ):
        y = device.get(bq.matmul(*there))
        assert_same_bits(y, spec.matmul(*here, recipe=bq.matmul_recipe(there[0])), repr(here))
        assert np.linalg.norm(y.astype(np.float32) - product) < 0.25 * np.linalg.norm(product)


def test_leading_axes_and_views_of_x(device):
    rng = np.random.default_rng(7)
    x, q = activations(rng, (2, 3, 128), BFLOAT16), weights(rng, 24, 64, "nvfp4")
    there, packed = device.put(x), bq.prepack(placed(device, q))
    for index in (np.s_[..., :64], np.s_[..., ::2], np.s_[:, 1:, 3:67], np.s_[1, 2, 64:]):
        want = spec.matmul(x[index], q, recipe=bq.matmul_recipe(there))
        assert_same_bits(device.get(bq.matmul(there[index], packed)), want, str(index))
