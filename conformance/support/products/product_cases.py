"""Operands for `matmul`, and the check of one product on every kernel and plan."""

import dataclasses
import itertools
import math

import ml_dtypes
import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant.selftest import products as selftest
from blockquant_spec._support import matmul_arguments
from blockquant_spec.casts.bit_packing import pack_codes
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.products.matmul_recipes import MATMUL_RECIPES
from support.devices import Guarded, assert_same_bits
from support.harness import each_kernel, on_device

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_TYPES = [BFLOAT16, np.dtype(np.float16), np.dtype(np.float32)]

# "gaussian" is what users have. "wide" has any finite code, under scales that span more than a
# tensor core keeps. "special" adds a few scales and codes from anywhere, NaN and Inf included.
FLAVOURS = ["gaussian", "wide", "special"]

INTEGER_RECIPES = ["i16", "i8"]
MOST_EMULATED_PRODUCTS = 50_000

FORMATS, PLANS = list(selftest.FORMATS), list(selftest.MATMUL_PLANS)


def sprinkled(rng, values, others, count=3):
    """The values, with a few of them replaced."""
    values = values.copy()
    if values.size:
        values.flat[rng.integers(0, values.size, count)] = rng.choice(others, count)
    return values


def activations(rng, shape, dtype, flavour="gaussian"):
    x = rng.standard_normal(shape)
    if flavour != "gaussian":
        x *= 2.0 ** rng.integers(-12, 8, shape) * (rng.random(shape) < 0.9)
    if flavour == "special":
        info = ml_dtypes.finfo(dtype)
        x = sprinkled(
            rng, x, [np.nan, np.inf, -np.inf, -0.0, float(info.max), float(info.smallest_subnormal)]
        )
    return x.astype(dtype)


def from_lines(
    recipe, codes, scales, tensor_scale=1.0, direction="row", scale_layout="linear", signs=None
):
    """A Quantized with these [lines, length] codes and [scale lines, blocks] scales."""
    recipe = spec.recipe(recipe)
    shape = codes.shape if direction == "row" else codes.shape[::-1]
    geometry = Geometry(recipe, *shape, direction, scale_layout, signs)
    data = pack_codes(
        np.ascontiguousarray(codes.T if direction == "col" else codes), recipe.element.bits
    )
    stored = geometry.layout.store(scales).reshape(geometry.scales_shape)
    tensor_scale = tensor_scale if recipe.tensor_rule else None
    if recipe.per_line:
        tensor_scale = np.float32(tensor_scale) * np.linspace(1, 3, len(codes), dtype=np.float32)
    return spec.Quantized(recipe, shape, data, stored, tensor_scale, direction, scale_layout, signs)


def block_scaled(
    rng, lines, length, recipe, flavour="gaussian", direction="row", scale_layout="linear"
):
    recipe = spec.recipe(recipe)
    if flavour == "gaussian":
        w = rng.standard_normal((lines, length), np.float32)
        return spec.quantize(
            w if direction == "row" else w.T, recipe, direction=direction, scale_layout=scale_layout
        )
    all_codes = np.arange(1 << recipe.element.bits, dtype=np.uint8)
    is_finite = np.isfinite(recipe.element.values)
    codes = rng.choice(all_codes[is_finite], (lines, length))
    tile = recipe.block if recipe.square and recipe.scale_format == "float32" else 1
    shape = -(-lines // tile), -(-length // recipe.block)
    if recipe.scale_format == "float32":
        scales = (rng.standard_normal(shape) * 2.0 ** rng.integers(-20, 0, shape)).astype(
            np.float32
        )
        rare = np.array([np.nan, np.inf, 0, 1e-44, 3e38], np.float32)
    elif recipe.scale_format == "e8m0":
        scales, rare = (
            rng.integers(100, 126, shape, np.uint8),
            np.array([0, 1, 129, 135, 150, 254, 255], np.uint8),
        )
    else:
        scales = rng.integers(0, 127, shape, np.uint8) | rng.integers(0, 2, shape, np.uint8) << 7
        rare = np.array([0x7F, 0xFF, 0x80], np.uint8)
    if flavour == "special":
        scales = sprinkled(rng, scales, rare)
        codes = sprinkled(rng, codes, all_codes if is_finite.all() else all_codes[~is_finite], 2)
    return from_lines(recipe, codes, scales, rng.uniform(0.01, 3), direction, scale_layout)


def int4(rng, lines, length, flavour="gaussian", group_size=128):
    if flavour == "gaussian":
        return spec.quantize_int4(
            rng.standard_normal((lines, length), np.float32), group_size=group_size
        )
    shape = lines, -(-length // group_size)
    scales = (rng.standard_normal(shape) * 2.0 ** rng.integers(-20, 4, shape)).astype(np.float32)
    zeros = rng.uniform(-3, 18, shape).astype(np.float32)
    if flavour == "special":
        rare = [np.nan, np.inf, 0, 1e-44, 5000, 3e37, 1e5]
        scales, zeros = sprinkled(rng, scales, rare), sprinkled(rng, np.rint(zeros), rare)
    return spec.pack_int4(
        rng.integers(0, 16, (lines, length), np.uint8), scales, zeros, group_size=group_size
    )


def weights(rng, lines, length, name, flavour="gaussian"):
    return (
        int4(rng, lines, length, flavour)
        if name == "int4"
        else block_scaled(rng, lines, length, name, flavour)
    )


def placed(device, q, offset=0):
    """A record of the spec on the device. Block-scaled arrays lie between guards."""
    return q.to(device.name) if isinstance(q, spec.Int4Weights) else on_device(device, q, offset)


def runs_here(plan, *arguments, **options):
    """Whether this card can run the plan's kernel, and that kernel takes this call."""
    try:
        bq.plan_for(bq.matmul, *arguments, plan=plan, **options)
    except ValueError as error:
        if any(why in str(error) for why in ("shared memory", "needs a card", "takes only")):
            return False
        raise
    return True


@dataclasses.dataclass
class Placement:
    """Misalignments, and elements between rows."""

    x_offset: int = 0
    x_gap: int = 0
    w_offset: int = 0
    out_offset: int = 0
    out_gap: int = 0


def recipes_for(device, x, q, default):
    """The default first. A CPU has all, but large tensor-core products are slow in the spec."""
    if device.name != "cpu":
        return [default]
    described = matmul_arguments.describe_x(x), matmul_arguments.describe_weights(q)
    if math.prod(x.shape) * described[1].outputs > MOST_EMULATED_PRODUCTS:
        return INTEGER_RECIPES
    sides = [each.recipe for each in described]
    return INTEGER_RECIPES + [
        name
        for name, row in MATMUL_RECIPES.items()
        if name not in INTEGER_RECIPES and not matmul_arguments._OPERAND_CHECKS[row.method](*sides)
    ]


def check_matmul(
    device,
    x,
    q,
    bias=None,
    dtype=None,
    group_rows=None,
    cumulative=False,
    plans=(),
    at=None,
    recipes=None,
    threads=None,
):
    """Each recipe gives the spec's bytes, on every kernel and on each of `plans` that can run it.

    Returns the first recipe's result.
    """
    at = at or Placement()
    source = None
    if isinstance(x, spec.Quantized):
        x_there = placed(device, x, at.x_offset)
    else:
        source = Guarded.holding(device, x, offset=at.x_offset, gap=at.x_gap)
        x_there = source.array
    packed = bq.prepack(placed(device, q, at.w_offset))
    options = {
        "bias": None if bias is None else Guarded.holding(device, bias, offset=at.w_offset).array,
        "group_rows": device.put(group_rows) if isinstance(group_rows, np.ndarray) else group_rows,
        "cumulative": cumulative,
    }
    runnable = [
        plan
        for plan in plans
        if device.name == "cuda" and runs_here(plan, x_there, packed, **options)
    ]
    default = bq.matmul_recipe(x_there)

    def check(recipe):
        want = spec.matmul(x, q, bias, dtype, recipe, group_rows, cumulative)
        named = {} if recipe == default else {"recipe": recipe}

        def call(**plan):
            out = Guarded(device, want.shape, want.dtype, offset=at.out_offset, gap=at.out_gap)
            bq.matmul(x_there, packed, out=out.array, threads=threads, **named, **options, **plan)
            return out

        planned = ((plan, call(plan=plan)) for plan in runnable)
        forced = ((kernel.name, out) for kernel, out in each_kernel(device, "matmul", call))
        for how, out in itertools.chain(forced, planned, [("the default", call())]):
            assert_same_bits(out.read(), want, f"{recipe}, {how}, {q!r}, x of shape {x.shape}")
        return want

    results = [check(recipe) for recipe in recipes or recipes_for(device, x, q, default)]
    if source:
        source.assert_untouched()
    return results[0]
