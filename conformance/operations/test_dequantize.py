"""Every dequantize, amax and convert_scales kernel against the spec, bit for bit."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.casts.geometry import DIRECTIONS, Geometry
from support import cases, strategies
from support.devices import assert_same_bits
from support.harness import (
    check_amax,
    check_dequantize,
    check_every_code_under_every_scale,
    each_kernel,
    on_device,
    poisoned,
    with_arrays,
)

TWO_LEVEL_DECODERS = ["nvfp4", "nvfp4:nvfuser", "nvfp4:torchao"]


@st.composite
def foreign_bytes(draw):
    """Any bytes at all, padding included: other people's files hold such."""
    recipe = draw(strategies.recipes)
    direction = draw(st.sampled_from(DIRECTIONS))
    signs = draw(st.sampled_from([None, None, None, 0xD7E8]))
    transformed = {"hadamard": direction} if signs else {}
    shape = strategies.fit_to_hadamard(draw(strategies.sizes), draw(strategies.sizes), transformed)
    layout = draw(st.sampled_from(strategies.scale_layouts(recipe)))
    geometry = Geometry(recipe, *shape, direction, layout, signs)
    rng = np.random.default_rng(draw(strategies.seeds))
    data = rng.integers(256, size=geometry.data_shape, dtype=np.uint8)
    count = math.prod(geometry.scales_shape) * np.dtype(geometry.scales_dtype).itemsize
    scales = rng.integers(256, size=count, dtype=np.uint8).view(geometry.scales_dtype)
    tensor_scale = None
    if recipe.tensor_rule:
        tensor_scale = draw(st.sampled_from([cases.AWKWARD_AMAX, 1.0, 0.0, 3e38, 1e-42]))
    if recipe.per_line:
        tensor_scale = rng.integers(1 << 32, size=geometry.lines, dtype=np.uint32).view(np.float32)
    scales = scales.reshape(geometry.scales_shape)
    return spec.Quantized(recipe, shape, data, scales, tensor_scale, direction, layout, signs)


@pytest.mark.parametrize("name", cases.ONE_LEVEL_DECODERS + TWO_LEVEL_DECODERS, ids=str)
@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize("direction", ["row", "transpose"])
def test_every_code_under_every_scale(device, name, dtype, direction):
    check_every_code_under_every_scale(device, name, dtype, direction)


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@given(foreign_bytes(), strategies.offsets, strategies.offsets, strategies.gaps, strategies.threads)
def test_dequantize_any_bytes(device, dtype, q, q_offset, out_offset, gap, threads):
    check_dequantize(
        device, q, dtype, q_offset=q_offset, out_offset=out_offset, gap=gap, threads=threads
    )


@pytest.mark.parametrize("name", ["mxfp8", "mxfp6_e3m2", "nvfp4", "fp8_1x128", "fp8_128x128"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_dequantize_aligned_matrices_in_every_layout(device, name, direction):
    x = cases.random_values((264, 136), cases.BFLOAT16, 0)
    for layout in strategies.scale_layouts(spec.recipe(name)):
        q = spec.quantize(x, name, direction=direction, scale_layout=layout)
        for dtype in cases.DTYPES:
            check_dequantize(device, q, dtype)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_dequantize_many_tiles(device, direction):
    x = cases.random_values((1056, 2080), cases.BFLOAT16, 0)
    check_dequantize(device, spec.quantize(x, "nvfp4", direction=direction), cases.BFLOAT16)


@given(foreign_bytes(), st.data(), strategies.offsets)
def test_convert_scales(device, q, data, offset):
    layout = data.draw(st.sampled_from(strategies.scale_layouts(q.recipe)))
    want = spec.convert_scales(q, layout)
    source = on_device(device, q, offset)

    def call():
        buffers = poisoned(device, want, ["scales"], offset)
        out = bq.convert_scales(source, layout, out=with_arrays(want, buffers))
        assert out.data is source.data
        return buffers["scales"]

    for kernel, scales in each_kernel(device, "convert_scales", call):
        assert_same_bits(scales.read(), want.scales, kernel.name)


@pytest.mark.parametrize("direction", ["row", "col"])
def test_the_hadamard_transform_takes_shorter_strides_first(device, direction):
    """Codes hide the order of the sums, but a float32 amax shows it."""
    for first, later in itertools.combinations([1, 2, 4, 8], 2):
        x = np.zeros((16, 16), np.float32)
        (x if direction == "row" else x.T)[3, [0, later, later + first]] = 2**24, 1, 1
        check_amax(device, x, hadamard=direction, hadamard_signs=0)


@given(st.data())
def test_amax_of_any_shape(device, data):
    options = data.draw(st.sampled_from([{}, {}, *({"hadamard": way} for way in DIRECTIONS)]))
    shape = strategies.fit_to_hadamard(
        data.draw(strategies.sizes), data.draw(strategies.sizes), options
    )
    draws = (
        data.draw(strategy)
        for strategy in (strategies.dtypes, strategies.seeds, strategies.flavours)
    )
    x = cases.random_values(shape, *draws)
    placement = (
        data.draw(strategy)
        for strategy in (strategies.offsets, strategies.gaps, strategies.threads)
    )
    check_amax(device, x, *placement, **options)


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_amax_sees_every_place_and_skips_nan(device, dtype):
    for shape in [(3, 45), (700, 1030)]:
        size = math.prod(shape)
        for place in {*range(0, size, size // 11), *range(size - 9, size)}:
            x = np.full(shape, np.nan, dtype)
            x.flat[::3] = 0.5
            x.flat[place] = -3
            check_amax(device, x, offset=place % 2)
    check_amax(device, np.full((4, 64), -np.nan, dtype))
    check_amax(device, cases.special_values(16, dtype))
