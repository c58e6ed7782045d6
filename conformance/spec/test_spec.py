"""The spec against outside references, and against values worked out by hand."""

import subprocess
import sys
from fractions import Fraction
from pathlib import Path
from typing import get_args

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as gfloat_formats
from hypothesis import given
from hypothesis import strategies as st

import blockquant_spec as spec
from blockquant_spec.casts import hadamard
from blockquant_spec.casts.bit_packing import pack_codes, unpack_codes
from blockquant_spec.casts.layouts import SCALE_LAYOUTS, ScaleLayoutName
from support import cases, strategies
from support.devices import assert_same_bits

FLOAT_FORMATS = [element for element in spec.FORMATS.values() if not element.twos_complement]
GFLOAT_BLOCKS = {
    "mxfp8:ocp": gfloat_formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2:ocp": gfloat_formats.format_info_mxfp8_e5m2,
    "mxfp6_e2m3": gfloat_formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": gfloat_formats.format_info_mxfp6_e3m2,
    "mxfp4": gfloat_formats.format_info_mxfp4_e2m1,
    "mxint8": gfloat_formats.format_info_mxint8,
}
each_element = pytest.mark.parametrize("element", spec.FORMATS.values(), ids=repr)
each_recipe = pytest.mark.parametrize("recipe", cases.DISTINCT_RECIPES, ids=str)


def floats(*rows):
    return np.array(rows, np.float32)


def test_it_needs_only_numpy_and_ml_dtypes():
    program = (
        "import sys; import numpy, ml_dtypes; before = set(sys.modules); import blockquant_spec;"
        "print(*{m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    folder = Path(spec.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    assert set(output.split()) - {"numpy"} == {"blockquant_spec"}


@pytest.mark.parametrize("element", FLOAT_FORMATS, ids=repr)
def test_codes_and_rounding_agree_with_ml_dtypes(element):
    name = f"float{element.bits}_{element.name}{'' if element.has_infinity else 'fn'}"
    if not (theirs := getattr(ml_dtypes, name, None)):
        pytest.skip(f"ml_dtypes has no {name}")
    codes = np.arange(1 << element.bits, dtype=np.uint8)
    np.testing.assert_array_equal(element.decode(codes), codes.view(theirs).astype(np.float32))
    patterns = [cases.all_patterns(dtype).astype(np.float32) for dtype in cases.DTYPES[1:]]
    near_ties = cases.nudged(cases.midpoints(element), 3)
    x = np.concatenate([values.ravel() for values in (*patterns, near_ties, -near_ties)])
    x = x[np.abs(x) <= element.max_value]
    assert_same_bits(element.encode(x), x.astype(theirs).view(np.uint8), "codes")


@pytest.mark.parametrize(
    ("element", "top", "bottom", "nan"),
    [
        (spec.E4M3, 0x7E, 0xFE, 0x7F),
        (spec.E5M2, 0x7B, 0xFB, 0x7F),
        (spec.E2M3, 0x1F, 0x3F, 0x1F),
        (spec.E3M2, 0x1F, 0x3F, 0x1F),
        (spec.E2M1, 0x7, 0xF, 0x7),
        (spec.INT8, 0x7F, 0x80, 0x7F),
    ],
    ids=repr,
)
def test_the_edges_saturate(element, top, bottom, nan):
    x = floats(np.inf, 1e9, -np.inf, -1e9, np.nan, -np.nan)
    assert element.encode(x).tolist() == [top, top, bottom, bottom, nan, nan]


@each_element
def test_the_array_encoder_agrees_with_the_scalar_definition(element):
    rng = np.random.default_rng(0)
    grid = np.abs(element.values[np.isfinite(element.values)])
    sizes = [
        cases.nudged(cases.midpoints(element), 1).ravel(),
        np.nextafter(grid, np.float32([[0], [np.inf]])).ravel(),
        grid,
        rng.uniform(0, 1.1, 200) ** 4 * element.max_value,
        [1e-45, 1e38, np.inf, np.nan],
    ]
    x = np.concatenate(sizes).astype(np.float32)
    x = np.concatenate([x, -x])
    for ties in ("even", "away", "toward_zero"):
        assert element.encode(x, ties).tolist() == [element.encode_scalar(v, ties) for v in x]
    # The bytes 127 and 128 lie on either side of a midpoint's threshold.
    for random in (rng.integers(256, size=x.shape), *np.full((len(x), 4), [0, 127, 128, 255]).T):
        want = [element.encode_scalar(v, random=r) for v, r in zip(x, random.tolist(), strict=True)]
        assert element.encode(x, random=random.astype(np.uint8)).tolist() == want


@pytest.mark.parametrize("encode", [spec.E2M1.encode, spec.E2M1.encode_scalar])
def test_an_unknown_tie_rule_is_an_error(encode):
    with pytest.raises(ValueError, match="ties is 'up'"):
        encode(0.25, "up")


def test_the_named_layouts_are_those_of_the_type():
    assert tuple(SCALE_LAYOUTS) == get_args(ScaleLayoutName)


def test_ties():
    x = floats(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25)
    assert spec.E2M1.encode(x).tolist() == [0, 2, 2, 4, 4, 6, 6, 8]
    assert spec.E2M1.encode(x, "away").tolist() == [1, 2, 3, 4, 5, 6, 7, 9]
    assert spec.E2M1.encode(x, "toward_zero").tolist() == [0, 1, 2, 3, 4, 5, 6, 8]


@pytest.mark.parametrize("name", GFLOAT_BLOCKS)
def test_ocp_recipes_agree_with_gfloat(name):
    recipe, info = spec.recipe(name), GFLOAT_BLOCKS[name]
    sources = [
        cases.ties(recipe, None, cases.FLOAT32),
        cases.scale_boundaries(recipe, None),
        cases.random_values((8, 256), cases.BFLOAT16, 0).astype(np.float32),
    ]
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.choice(source.reshape(-1, 32), 60) for source in sources])
    q = spec.quantize(x, name)
    ours = np.concatenate([q.scales, q.codes()], axis=1)
    for block, codes, values in zip(x.astype(np.float64), ours, spec.dequantize(q), strict=True):
        scale = gfloat.compute_scale_amax(info.etype.emax, block)
        assert list(gfloat.encode_block(info, scale, block / scale)) == codes.tolist()
        with np.errstate(over="ignore"):
            decoded = np.array(list(gfloat.decode_block(info, codes.tolist()))).astype(np.float32)
        np.testing.assert_array_equal(values, decoded)


def test_mxfp8_scales_are_the_exact_ceiling():
    x = cases.scale_boundaries(spec.recipe("mxfp8"), None).reshape(-1, 32)
    for amax, scale in zip(
        np.abs(x).max(axis=1), spec.quantize(x, "mxfp8").scales[:, 0], strict=True
    ):
        # The one amax at which TransformerEngine's product rounds down onto 2^-127.
        if amax.view(np.uint32) != 0x04600001:
            ratio = Fraction(float(amax)) / 448 / Fraction(2) ** (int(scale) - 127)
            assert ratio <= 1
            assert scale == 0 or ratio > 0.5


def test_nvfp4_by_hand():
    x = np.zeros((2, 16), np.float32)
    x[0, :4], x[1, :3] = (2688, -1344, 224, -0.0), (12, 5, -1)
    q = spec.quantize(x, "nvfp4")
    assert (q.tensor_scale, q.tensor_scale_kind) == (2688, "amax")
    assert q.scales.tolist() == [[0x7E], [0x40]]  # 448 and 2
    assert q.data[:, :2].tolist() == [[0xD7, 0x81], [0x47, 0x09]]
    np.testing.assert_allclose(spec.dequantize(q)[1, :3], [12, 4, -1], rtol=2e-7)


@pytest.mark.parametrize(
    ("layout", "index"),
    [
        (
            "128x4",
            lambda r, c, w: (
                (r // 128 * (w // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
            ),
        ),
        ("8x4", lambda r, c, w: (r // 8 * (w // 4) + c // 4) * 32 + r % 8 * 4 + c % 4),
        (
            "amd",
            lambda r, c, w: (
                r // 32 * 32 * w
                + c // 8 * 256
                + c % 4 * 64
                + r % 16 * 4
                + c % 8 // 4 * 2
                + r % 32 // 16
            ),
        ),
    ],
)
def test_layouts_put_each_scale_where_their_formula_says(layout, index):
    matrix = np.arange(1, 300 * 11 + 1).reshape(300, 11)
    stored = SCALE_LAYOUTS[layout].store(matrix)
    _, width = SCALE_LAYOUTS[layout].padded(300, 11)
    np.testing.assert_array_equal(stored[index(*np.indices(matrix.shape), width)], matrix)
    assert np.count_nonzero(stored) == matrix.size
    np.testing.assert_array_equal(SCALE_LAYOUTS[layout].load(stored, 300, 11), matrix)


def test_mn_major_scales():
    x = cases.random_values((5, 300), cases.FLOAT32, 0)
    linear, q = (
        spec.quantize(x, "fp8_1x128", scale_layout=layout) for layout in ("linear", "mn_major")
    )
    np.testing.assert_array_equal(q.scales, np.pad(linear.scales.T, ((0, 0), (0, 3))))


@given(st.sampled_from([4, 6, 8]), st.lists(st.integers(0, 255), max_size=20))
def test_a_row_is_one_little_endian_number(bits, values):
    codes = np.array([values], np.uint8) >> (8 - bits)
    data = pack_codes(codes, bits)
    number = sum(int(code) << bits * index for index, code in enumerate(codes[0]))
    assert data.tobytes() == number.to_bytes(-(-len(values) * bits // 8), "little")
    assert_same_bits(unpack_codes(data, bits, len(values)), codes, "codes")


@given(strategies.recipes, strategies.sizes, strategies.sizes)
def test_the_directions_agree(recipe, rows, cols):
    x = cases.random_values((rows, cols), cases.BFLOAT16, rows)
    col, transpose = spec.quantize(x, recipe, direction=("col", "transpose"))
    row = spec.quantize(x.T, recipe)
    assert_same_bits(transpose.data, row.data, "data")
    assert_same_bits(col.codes(), row.codes().T, "codes")
    assert_same_bits(transpose.scales, row.scales, "scales")
    assert_same_bits(col.scales, row.scales.T, "scales")
    for q in (col, transpose):
        assert_same_bits(spec.dequantize(q), spec.dequantize(row).T, "values")
    if recipe.square:
        assert_same_bits(spec.quantize(x, recipe).codes(), col.codes(), "square codes")


def test_hadamard_is_the_matrix_product():
    x = np.random.default_rng(0).integers(-99, 99, (5, 32)).astype(np.float32)
    matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) / 4
    signs = np.array([-1 if 0xD7E8 >> i & 1 else 1 for i in range(16)])
    y = hadamard.transform(x, 0xD7E8)
    np.testing.assert_array_equal(y, ((x.reshape(-1, 16) * signs) @ matrix).reshape(x.shape))
    np.testing.assert_array_equal(hadamard.inverse(y, 0xD7E8), x)
    assert spec.amax(x, hadamard="row") == np.abs(y).max()
    restored = spec.dequantize(spec.quantize(x, "mxfp8", hadamard="row"))
    assert np.linalg.norm(restored - x) < 0.04 * np.linalg.norm(x)


def test_philox_known_answers():
    assert spec.philox([0] * 4, (0, 0)).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = 0xFFFFFFFF
    assert spec.philox([ones] * 4, (ones, ones)).tolist() == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]


def test_the_counter_has_the_documented_fields():
    x = np.random.default_rng(0).uniform(-4, 4, (32, 3)).astype(np.float32)
    x[::16] = 4
    options = {"seed": 5 << 32 | 9, "offset": 7 << 32 | 3, "origin": (64, 100), "member": 11}
    q = spec.quantize(x, "mxfp4", direction="transpose", rounding="stochastic", **options)
    words = spec.philox([64 // 16 + 1, 100 + 2, 3, 7 | 11 << 12 | 1 << 31], (9, 5))
    random = words.astype("<u4").view(np.uint8)
    assert_same_bits(q.codes()[2, 16:], spec.E2M1.encode(x[16:, 2], random=random), "codes")


@each_element
def test_stochastic_bias_is_within_a_512th_of_a_step(element):
    grid = np.unique(element.values[np.isfinite(element.values)]).astype(np.float64)
    rng = np.random.default_rng(0)
    low = rng.integers(len(grid) - 1, size=4000)
    step = grid[low + 1] - grid[low]
    x = (grid[low] + step * rng.integers(4096, size=low.size) / 4096).astype(np.float32)
    every_byte = np.broadcast_to(np.arange(256, dtype=np.uint8), (low.size, 256))
    y = element.decode(
        element.encode(np.broadcast_to(x[:, None], every_byte.shape), random=every_byte)
    )
    assert ((y == grid[low, None]) | (y == grid[low + 1, None])).all()
    assert (np.abs(y.mean(axis=1, dtype=np.float64) - x) / step).max() == 2.0**-9


@pytest.mark.parametrize("direction", ["row", "col"])
def test_stochastic_rounding_is_unbiased_and_independent(device, direction):
    import blockquant as bq

    x = np.full((1024, 1024), 1.15, np.float32)  # 0.3 of the way from 1 to 1.5
    x[::32], x[:, ::32] = 4, 4
    inside = x < 4

    def rounded_up(**options):
        q = bq.quantize(
            device.put(x), "mxfp4", direction=direction, rounding="stochastic", **options
        )
        return device.get(bq.dequantize(q)) == 1.5

    up = rounded_up()
    sigma = 0.5 / np.sqrt(inside.sum())
    assert abs(up[inside].mean() - 0.3) < 2.0**-9 + 4 * sigma
    others = [np.roll(up, 32, axis) for axis in (0, 1)]
    others += [rounded_up(**{field: 1}) for field in ("seed", "offset", "member")]
    for other in others:
        assert (
            abs((up & other)[inside].mean() - up[inside].mean() * other[inside].mean()) < 4 * sigma
        )


def test_a_slice_with_its_origin_equals_that_slice_of_the_whole():
    x = cases.random_values((96, 128), cases.BFLOAT16, 0)
    options = {"rounding": "stochastic", "seed": 3, "amax": 50.0}
    row, col = spec.quantize(x, "nvfp4", direction=("row", "col"), **options)
    assert_same_bits(spec.quantize(x, "nvfp4", **options).data, row.data, "alone")
    part = spec.quantize(x[7:50, 32:], "nvfp4", origin=(7, 32), **options)
    assert_same_bits(part.codes(), row.codes()[7:50, 32:], "rows")
    part = spec.quantize(x[48:, 5:], "nvfp4", direction="col", origin=(48, 5), **options)
    assert_same_bits(part.codes(), col.codes()[48:, 5:], "columns")
