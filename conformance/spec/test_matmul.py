"""Each rule of `spec.matmul`, by values that follow from docs/matmul-numerics.md."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec.casts.bit_packing import pack_codes
from blockquant_spec.products.matmul_recipes import MATMUL_RECIPES
from support.devices import assert_same_bits
from support.peers import tensor

INF, NAN = float("inf"), float("nan")
F32 = np.float32
each_16_bit_recipe = pytest.mark.parametrize("recipe", ["sm90", "sm80"])

# Each matmul recipe, with operands that it takes. None is a float x.
PAIRS = [
    ("sm90", None, "nvfp4"),
    ("sm80", None, "mxfp8"),
    ("sm90", "nvfp4:compressed-tensors", "nvfp4:torchao"),
    ("sm80", "mxint8", "mxfp6_e3m2"),
    ("sm90", "fp8_1x128", "fp8_128x128"),
    ("sm90:fp8", "fp8_1x128:fp32", "fp8_128x128:fp32"),
    ("sm100:mx", "mxfp8", "mxfp4"),
    ("sm100:mx", "nvfp4", "nvfp4_2d"),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, F32)


def line(recipe, elements, scales, tensor_scale=None):
    """One quantized line, of these elements' values and stored scales."""
    recipe = spec.recipe(recipe)
    data = pack_codes(recipe.element.encode(np.array([elements], F32)), recipe.element.bits)
    stored = np.array([scales], F32 if recipe.scale_format == "float32" else np.uint8)
    return spec.Quantized(recipe, (1, len(elements)), data, stored, tensor_scale)


def ones(length):
    return line("mxfp8", [1] * length, [127] * -(-length // 32))


def y(x, q, x_type="bfloat16", recipe="sm90", dtype="float32", **options):
    """The one output, as a Python float."""
    x = x if isinstance(x, spec.Quantized) else np.array(x, x_type)
    return float(spec.matmul(x, q, dtype=dtype, recipe=recipe, **options).item())


def test_a_float32_x_is_rounded_to_bfloat16():
    assert y([1 + 2.0**-8], ones(1), "float32") == 1
    assert y([1 + 3 * 2.0**-8], ones(1), "float32") == 1 + 2.0**-6
    assert y([1 + 2.0**-8 + 2.0**-23], ones(1), "float32") == 1 + 2.0**-7
    assert y([np.finfo(F32).max], ones(1), "float32") == INF
    assert y([1 + 2.0**-10], ones(1), "float16") == 1 + 2.0**-10


@pytest.mark.parametrize(
    ("q", "in_bfloat16", "in_float16"),
    [
        (line("mxfp8", [448], [127 + 8]), 448 * 256, INF),
        (line("mxfp8", [-448], [254]), -INF, -INF),
        (line("mxfp8", [1.5], [127 - 24]), 1.5 * 2.0**-24, 2.0**-23),
        (line("mxfp8", [1.25], [127 - 23]), 1.25 * 2.0**-23, 2.0**-23),
        (line("mxfp4", [0.5], [0]), 2.0**-128, 0),
        (line("mxfp8", [3 * 2.0**-7], [0]), 2.0**-132, 0),
        (line("mxint8", [-127 / 64], [127]), -127 / 64, -127 / 64),
        (line("fp8_1x128:fp32", [1], [1 + 2.0**-9]), 1, 1 + 2.0**-9),
        # This product is a tie only once it is rounded to float32, and then goes to even.
        (line("fp8_1x128:fp32", [3], [(1 + 2.0**-8) / 3]), 1, 1 + 2.0**-8),
    ],
)
def test_a_block_scaled_value_is_rounded_to_the_operand_type(q, in_bfloat16, in_float16):
    assert (y([1], q), y([1], q, "float16")) == (in_bfloat16, in_float16)
    assert y(ones(1), q) == y(q, ones(1)) == in_bfloat16


@pytest.mark.parametrize("x_type", ["bfloat16", "float16"])
def test_every_nvfp4_value_is_exact(x_type):
    codes, scales = np.indices((16, 256), np.uint8).reshape(2, -1, 1)
    q = spec.Quantized("nvfp4:torchao", codes.shape, codes, scales, 1.0)
    got = spec.matmul(np.ones(1, x_type), q, dtype="float32", recipe="sm90")
    np.testing.assert_array_equal(got, (spec.E2M1.decode(codes) * spec.E4M3.decode(scales))[:, 0])


def test_e4m3_scales_are_divided_by_128_before_the_sum():
    q = line("nvfp4:torchao", [4], [0x38], 2.0**-10)
    assert y([2.0**127], q) == 2.0**119  # the undivided sum would overflow
    q = line("nvfp4:torchao", [0.5], [0x01], 1.0)  # 2^-10, and so 2^-17 in the sum
    assert (y([2.0**-132], q), y([2.0**-133], q)) == (2.0**-142, 0)


@pytest.mark.parametrize(
    ("recipe", "d"),
    [
        ("nvfp4", F32(0.7) * F32(1 / 2688)),
        ("nvfp4:compressed-tensors", F32(1) / F32(0.7)),
        ("nvfp4:torchao", F32(0.7)),
    ],
)
def test_the_tensor_scale_becomes_a_factor(recipe, d):
    q = line(recipe, [3], [0x38], 0.7)
    assert y([1], q) == y(q, ones(1)) == F32(3) * d


def test_the_epilogue_is_three_operations_and_one_rounding():
    w, x = line("nvfp4:torchao", [3], [0x38], 0.3), line("nvfp4:torchao", [1], [0x38], 1.7)
    product = (F32(3) * F32(0.3)) * F32(1.7)
    assert product != (F32(3) * F32(1.7)) * F32(0.3)
    assert y(x, w) == product
    assert y(x, w, bias=np.array([-product])) == 0  # a fused operation would leave its error
    bias = np.array([2.0**-8], "bfloat16")
    assert y([1, 2.0**-8], ones(2), dtype=None) == 1
    assert y([1, 2.0**-8], ones(2), dtype=None, bias=bias) == 1 + 2.0**-7
    assert y([60000, 60000], ones(2), "float16", dtype=None) == INF


def test_the_default_dtype():
    for x_type in ("float32", "bfloat16", "float16"):
        assert spec.matmul(np.ones(1, x_type), ones(1)).dtype == x_type
    assert spec.matmul(ones(1), ones(1)).dtype == "bfloat16"


def int4(code, scale, zero):
    return spec.pack_int4(np.array([[code]]), [[scale]], [[zero]])


@pytest.mark.parametrize(
    ("weight", "in_bfloat16", "in_float16"),
    [
        (int4(3, 0.5, 8), -2.5, -2.5),
        (int4(9, 1 + 2.0**-9, 8), 1, 1 + 2.0**-9),  # the scale is rounded
        (int4(8, 1, 8 + 2.0**-6), 0, -(2.0**-6)),  # and the zero point
        (int4(9, 3, 2.0**-5), 27, 26.90625),  # and the difference: 3 * 8.96875 would be 26.875
        (int4(15, 1 + 2.0**-7, 0), 15.125, 15.1171875),  # and the product
        (int4(15, 2.0**-24, 14.5), 2.0**-25, 0),
        (int4(8, 8192, 8), 0, NAN),  # code 0 would be -65536
        (int4(7, 8192, 7), 0, NAN),  # code 15 would be 65536
        (int4(8, 8188, 8), 0, 0),
        (int4(8, 2.0**125, 8), NAN, NAN),
        (int4(1, 0, INF), NAN, NAN),
        (int4(1, INF, 0.5), NAN, NAN),
    ],
)
def test_an_int4_value(weight, in_bfloat16, in_float16):
    np.testing.assert_equal((y([1], weight), y([1], weight, "float16")), (in_bfloat16, in_float16))


def test_int4_groups_have_their_own_parameters():
    codes = np.arange(3 * 70).reshape(3, 70) % 16
    weights = spec.pack_int4(codes, np.arange(9).reshape(3, 3), np.arange(9)[::-1].reshape(3, 3))
    got = spec.matmul(np.eye(70, dtype=F32), weights, recipe="sm90")
    np.testing.assert_array_equal(got, spec.dequantize_int4(weights).T)


@each_16_bit_recipe
def test_segments_are_chains_that_are_added_in_order(recipe):
    segment = MATMUL_RECIPES[recipe].segment

    def total(values):
        x = np.zeros(3 * segment + 1)
        x[list(values)] = list(values.values())
        return y(x, ones(len(x)), recipe=recipe)

    # A chain cuts three quarters of a last place off, and an addition rounds it up.
    assert total({0: 1, segment - 1: 3 * 2.0**-25}) == 1
    assert total({0: 1, segment: 3 * 2.0**-25}) == 1 + 2.0**-23
    half = 2.0**-24
    assert total({0: 1, segment: half, 2 * segment: half, 3 * segment: half}) == 1
    assert total({0: half, segment: half, 3 * segment: 1}) == 1 + 2.0**-23


@each_16_bit_recipe
def test_a_segment_is_the_units_chain(recipe):
    segment = MATMUL_RECIPES[recipe].segment
    x, q = (
        normal(3, segment + 50).astype("bfloat16"),
        spec.quantize(normal(5, segment + 50), "mxfp8"),
    )
    w = spec.dequantize(q).astype("bfloat16")
    parts = [spec.mma(x[:, k], w[:, k], unit=recipe) for k in np.s_[:segment, segment:]]
    assert_same_bits(spec.matmul(x, q, dtype="float32", recipe=recipe), sum(parts), recipe)


def test_fp8_blocks_are_summed_in_the_fp8_unit_and_scaled_afterwards():
    def total(elements, x_scales, w_scales):
        x = line("fp8_1x128:fp32", elements, x_scales)
        return y(x, line("fp8_128x128:fp32", [1] * len(elements), w_scales), recipe="sm90:fp8")

    assert total([256, 2.0**-5, 2.0**-6], [2], [4]) == 8 * (256 + 2.0**-5)
    assert total([256, *[0] * 127, 2.0**-6], [1, 1], [1, 2]) == 256 + 2.0**-5
    assert np.isnan(total([1], [INF], [1]))
    # The scales' product is rounded. The multiplication by it and the addition are fused.
    assert total([3], [0.3], [0.7]) == F32(3) * (F32(0.3) * F32(0.7))
    assert total([-1, *[0] * 127, 3], [1, 1 / 3], [1, 1]) == 2.0**-25
    # With no square blocks, x's scale is applied first.
    x, w = line("fp8_1x128:fp32", [3], [0.3]), line("fp8_1x128:fp32", [1], [0.9])
    assert (
        y(x, w, recipe="sm90:fp8")
        == (F32(3) * F32(0.3)) * F32(0.9)
        != F32(3) * (F32(0.3) * F32(0.9))
    )


def test_blackwell_scales_inside_the_instruction():
    def total(x, w):
        return y(x, w, recipe="sm100:mx")

    # No value is rounded to 16 bits, so these neither overflow nor vanish.
    assert total(line("mxfp8", [448], [254]), line("mxfp4", [0.5], [0])) == 224
    # mxf4 keeps 35 bits below the scales' exponent, even where their products cancel.
    elements, w = [6, -6, *[0] * 30, 1], line("mxfp4", [1] * 33, [127, 127])
    assert total(line("mxfp4", elements, [127, 127 - 35]), w) == 2.0**-35
    assert total(line("mxfp4", elements, [127, 127 - 36]), w) == 0
    assert total(line("mxfp4", [0] * 32 + [1], [127, 127 - 36]), w) == 2.0**-36
    # An E4M3 scale's sign is ignored.
    negative, positive = (line("nvfp4:torchao", [3], [code], 0.5) for code in (0xC0, 0x40))
    assert (total(negative, positive), y(negative, positive)) == (9, -9)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("x", "q"),
    [
        (0, line("mxfp4", [0], [0xFF])),
        (1, line("nvfp4", [1], [0xFF], 1.0)),
        (1, line("fp8_1x128", [1], [-INF])),
        (0, line("mxfp8", [448], [254])),
        (INF, line("mxfp4", [0], [127])),
        (-NAN, ones(1)),
        (0, line("nvfp4:compressed-tensors", [1], [0x38], 0.0)),
    ],
)
def test_nan_is_canonical(x, q, dtype):
    got = spec.matmul(np.array([x], F32), q, dtype=dtype, recipe="sm90")
    assert got.view(f"u{got.itemsize}") == (0x7FFF_FFFF if dtype == "float32" else 0x7FFF)


def test_a_zero_sum_is_positive_until_the_factors():
    assert not np.signbit(y([-0.0], ones(1)))
    assert np.signbit(y([0], line("nvfp4:torchao", [1], [0x38], -1.0)))


def operands(x_recipe, w_recipe, rows=9, cols=140, length=1100, scale=1):
    x = normal(rows, length) * F32(scale)
    return (
        x,
        x_recipe and spec.quantize(x, x_recipe),
        spec.quantize(normal(cols, length, seed=1), w_recipe),
    )


@pytest.mark.parametrize(("recipe", "x_recipe", "w_recipe"), PAIRS)
def test_the_product_is_close_to_the_exact_one(recipe, x_recipe, w_recipe):
    x, qx, q = operands(x_recipe, w_recipe)
    exact = spec.scaled_matmul(qx, q) if qx else x.astype("bfloat16") @ spec.dequantize(q).T
    error = spec.matmul(qx or x, q, dtype="float32", recipe=recipe) - exact
    limit = 5e-4 if recipe == "sm90:fp8" else 5e-6
    assert np.linalg.norm(error) < limit * np.linalg.norm(exact)


def some_lines(q, lines):
    scales = q.scales[lines.start // q.geometry.lines_per_scale :]
    data = q.data[lines]
    scales = scales[: -(-len(data) // q.geometry.lines_per_scale)]
    return spec.Quantized(q.recipe, (len(data), q.shape[1]), data, scales, q.tensor_scale)


@pytest.mark.parametrize(("recipe", "x_recipe", "w_recipe"), PAIRS)
def test_batches_and_shards_change_nothing(recipe, x_recipe, w_recipe):
    x, qx, q = operands(x_recipe, w_recipe, rows=530, cols=520, length=40)
    bias = normal(520)
    whole = spec.matmul(qx or x, q, bias, "float32", recipe)
    for rows, cols in (np.s_[3:4, 0:520], np.s_[500:530, 384:520], np.s_[0:530, 128:129]):
        part = some_lines(qx, rows) if qx else x[rows]
        got = spec.matmul(part, some_lines(q, cols), bias[cols], "float32", recipe)
        assert_same_bits(got, whole[rows, cols], f"{rows}, {cols}")


@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("nvfp4", "128x4"), ("mxfp6_e2m3", "amd"), ("mxfp4", "linear"), ("fp8_128x128", "mn_major")],
)
def test_an_operand_is_its_lines(recipe, layout, direction):
    def stored(lines):
        matrix = lines if direction == "row" else lines.T
        return spec.quantize(matrix, recipe, direction=direction, scale_layout=layout)

    x, w = normal(5, 150), normal(133, 150, seed=1)
    want = spec.matmul(spec.quantize(x, recipe), spec.quantize(w, recipe), recipe="sm90")
    assert_same_bits(spec.matmul(stored(x), stored(w), recipe="sm90"), want, direction)


def test_leading_axes_and_strides():
    x, q = normal(2, 3, 64), spec.quantize(normal(2, 2, 64), "mxfp8")
    flat = spec.matmul(x.reshape(6, 64), q)
    assert_same_bits(spec.matmul(np.asfortranarray(x).astype(">f4"), q), flat.reshape(2, 3, 4), "x")
    assert_same_bits(spec.matmul(x[0, 0], q), flat[0], "one axis")
    assert spec.matmul(spec.quantize(x, "mxfp8"), q).shape == (2, 3, 4)
    columns = spec.quantize(normal(4, 16, 5), "mxfp8", direction="col")
    assert spec.matmul(columns, q).shape == (5, 4)


def test_hadamard_transforms_cancel():
    x, w = normal(4, 256), normal(8, 256, seed=1)
    qx, qw = (spec.quantize(each, "mxfp8", hadamard="row") for each in (x, w))
    error = spec.matmul(qx, qw, dtype="float32", recipe="sm90") - x @ w.T
    assert np.linalg.norm(error) < 0.06 * np.linalg.norm(x @ w.T)


@pytest.mark.parametrize("direction", ["row", "col"])
@pytest.mark.parametrize(
    "counts",
    [
        {"group_rows": [2, 0, 3]},
        {"group_rows": np.array([2, 0, 3], np.int32)},
        {"group_rows": np.array([2, 2, 5]), "cumulative": True},
    ],
)
def test_each_expert_meets_its_rows(counts, direction):
    w = normal(3, 48, 48) * np.array([1, NAN, 100], F32)[:, None, None]
    experts = spec.quantize_grouped(w, "nvfp4", direction=direction)
    x, bias = normal(8, 48), normal(3, 48).astype("float16")
    x[5:] = NAN
    want = np.zeros((8, 48), F32)
    want[:2] = spec.matmul(x[:2], experts[0], bias[0])
    want[2:5] = spec.matmul(x[2:5], experts[2], bias[2])
    got = spec.matmul(x.reshape(2, 4, 48), experts, bias, **counts)
    assert_same_bits(got, want.reshape(2, 4, 48), "the product")


def test_experts_made_from_lists_of_sizes():
    x, w = normal(3, 32), normal(8, 32)
    listed = spec.quantize_grouped(w, "mxfp4", group_rows=[4, 4])
    stacked = spec.quantize_grouped(w.reshape(2, 4, 32), "mxfp4")
    assert_same_bits(*(spec.matmul(x, q, group_rows=[1, 2]) for q in (listed, stacked)), "y")


@pytest.mark.parametrize(("recipe", "x_recipe", "w_recipe"), PAIRS)
def test_empty_axes(recipe, x_recipe, w_recipe):
    for rows, cols, length in ((0, 3, 32), (2, 0, 32), (2, 3, 0)):
        x, qx, q = operands(x_recipe, w_recipe, rows, cols, length)
        got = spec.matmul(qx or x, q, normal(cols), "float32", recipe)
        assert_same_bits(got, np.tile(normal(cols), (rows, 1)), f"{rows}, {cols}, {length}")


def test_an_empty_sum_still_meets_the_factors():
    assert np.isnan(y([], line("nvfp4:torchao", [], [], INF)))
    tall = spec.matmul(np.empty((1 << 24, 0), "f2"), ones(0), np.full(1, 3, F32), recipe="sm90")
    assert (tall.view(np.uint16) == 0x4200).all()


def test_torch_tensors_give_what_numpy_gives():
    experts = spec.quantize_grouped(normal(2, 3, 32), "nvfp4")
    x, bias, counts = normal(4, 32).astype("bfloat16"), normal(2, 3), np.array([1, 2], np.int32)
    got = spec.matmul(tensor(x), experts, tensor(bias), tensor(bias).dtype, None, tensor(counts))
    assert_same_bits(got, spec.matmul(x, experts, bias, "float32", None, counts), "matmul")
    codes = x.astype("float8_e4m3fn")
    assert_same_bits(spec.mma(tensor(codes), tensor(codes)), spec.mma(codes, codes), "mma")


def test_the_floating_point_mode_changes_nothing():
    from pitfalls.test_float_mode import MODES, in_mode  # it loads the native library

    cases = [(operands(*pair, 3, 5, 200, s), r) for r, *pair in PAIRS for s in (1, 1e-39)]
    a, bias = (normal(4, 40) * F32(1e-20)).astype("bfloat16"), normal(5) * F32(1e-40)
    weights = spec.quantize_int4(normal(5, 40))

    def results():
        products = [spec.matmul(qx or x, q, bias, "float32", r) for (x, qx, q), r in cases]
        return [*products, spec.mma(a, a), spec.matmul(a, weights, recipe="sm90")]

    for mode in MODES:
        with in_mode(mode):
            got = results()
        for ours, want in zip(got, results(), strict=True):
            assert_same_bits(ours, want, mode)
