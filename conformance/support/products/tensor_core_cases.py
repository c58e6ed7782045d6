"""Cases for the CPU's kernels of the tensor-core recipes, which other CPUs' tests share."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from support import strategies
from support.devices import Guarded, Host, assert_same_bits
from support.harness import each_kernel
from support.products.product_cases import (
    FLAVOURS,
    FLOAT_TYPES,
    activations,
    block_scaled,
    from_lines,
    int4,
    placed,
)

HOST = Host()
RECIPES = ["sm90", "sm80", "sm90:fp8", "sm100:mx"]

FP8_BLOCKS = [
    spec.recipe(f"fp8_{blocks}{scales}").replace(element=spec.recipe(element).element)
    for blocks in ("1x128", "128x128")
    for scales in ("", ":fp32")
    for element in ("mxfp8", "mxfp8_e5m2")
]
MX_FLOATS = ["mxfp8", "mxfp8_e5m2", "mxfp8_2d", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"]
NVFP4 = ["nvfp4", "nvfp4_2d", "nvfp4:compressed-tensors", "nvfp4:modelopt"]
SHORT_MXFP4 = spec.recipe("mxfp4").replace(block=16)

flavours = st.sampled_from(FLAVOURS)
float_types = st.sampled_from(FLOAT_TYPES)
# Around a step, a strip and a segment.
lengths = strategies.sizes | st.sampled_from([1023, 1024, 1025, 1152, 2100])


def check_recipe(
    recipe, x, q, bias=None, dtype="float32", threads=None, offset=0, gap=0, **experts
):
    """Every kernel gives the spec's bytes, and writes nothing else."""
    want = spec.matmul(x, q, bias, dtype, recipe, **experts)
    if isinstance(x, spec.Quantized):
        x_there = placed(HOST, x, offset)
    else:
        x_there = Guarded.holding(HOST, x, offset=offset, gap=gap).array
    packed = bq.prepack(q)

    def call():
        out = Guarded(HOST, want.shape, want.dtype, offset=offset, gap=gap)
        bq.matmul(x_there, packed, bias, recipe=recipe, out=out.array, threads=threads, **experts)
        return out.read()

    for kernel, got in each_kernel(HOST, "matmul", call):
        assert_same_bits(got, want, f"{kernel.name}, {recipe}, {q!r}, x of shape {x.shape}")
    return want


def formats_for(recipe):
    """A strategy for the formats of x and of the weights."""
    if recipe == "sm90:fp8":
        families = [FP8_BLOCKS]
    elif recipe == "sm100:mx":
        families = [MX_FLOATS, MX_FLOATS, NVFP4, ["mxfp4"], [SHORT_MXFP4]]
    else:
        return st.tuples(float_types | strategies.recipes, st.just("int4") | strategies.recipes)
    return st.sampled_from(families).flatmap(lambda each: st.tuples(*[st.sampled_from(each)] * 2))


@st.composite
def operands(draw, rng, lines, length, kind):
    if isinstance(kind, np.dtype):
        return activations(rng, (lines, length), kind, draw(flavours))
    if kind == "int4":
        return int4(rng, lines, length, draw(flavours), draw(st.sampled_from([32, 64, 128, 256])))
    direction = draw(st.sampled_from(["row", "col", "transpose"]))
    layout = draw(st.sampled_from(strategies.scale_layouts(spec.recipe(kind))))
    return block_scaled(rng, lines, length, kind, draw(flavours), direction, layout)


def check_a_random_product(recipe, data, most_products=1_000_000):
    draw = data.draw
    rng, n, k = np.random.default_rng(draw(strategies.seeds)), draw(strategies.sizes), draw(lengths)
    m = min(draw(strategies.sizes), most_products // max(n * k, 1) + 1)
    x_format, w_format = draw(formats_for(recipe))
    x, q = draw(operands(rng, m, k, x_format)), draw(operands(rng, n, k, w_format))
    bias = activations(rng, (n,), draw(float_types), draw(flavours))
    placement = (draw(each) for each in (strategies.threads, strategies.offsets, strategies.gaps))
    dtype = draw(st.just("float32") | float_types)
    check_recipe(recipe, x, q, bias if draw(st.booleans()) else None, dtype, *placement)


def with_scales_near(rng, name, exponents, length):
    """An MX operand with a line for each exponent, in which whole steps may be zero."""
    recipe = spec.recipe(name)
    finite = np.flatnonzero(np.isfinite(recipe.element.values)).astype(np.uint8)
    codes = rng.choice(finite, (len(exponents), length))
    codes *= (rng.random((len(exponents), length // 64)) < 0.8).repeat(64, 1)
    scales = exponents[:, None] + 127 + rng.integers(-3, 4, (len(codes), length // recipe.block))
    return from_lines(recipe, codes, scales.clip(0, 254).astype(np.uint8))


def check_every_exponent(recipe, name, step=1):
    """Sums from below float32's subnormals to past its overflow.

    A whole vector leaves float32 if one lane has to. So each side in turn has lines of one
    magnitude, which brings whole vectors up to the limits.
    """
    rng, sweep = np.random.default_rng(0), np.arange(-127, 128, step)
    for exponent in (-127, -30, 15, 127):
        sides = sweep, np.full(16, exponent)
        x, q = (with_scales_near(rng, name, each, 192) for each in sides)
        check_recipe(recipe, x, q)
        check_recipe(recipe, q, x)


def check_every_16_bit_value(dtype, step=1):
    """Each meets a weight of its own, beside a 1 whose alignment shows its exponent."""
    values = np.arange(0, 1 << 16, step, np.uint16).view(dtype)
    x = np.stack([values, np.ones_like(values)], axis=1)
    least = ml_dtypes.finfo(dtype).minexp
    w = np.array([[1, 0], [0, 1], [-1.75, 2.0**-9], [448, 1.125 * 2.0**-6]], np.float32)
    codes = spec.recipe("mxfp8").element.encode(w)
    scales = np.array([[127], [127], [127 + least // 2], [127 - 8]], np.uint8)
    check_recipe("sm90", x, from_lines("mxfp8", codes, scales))
