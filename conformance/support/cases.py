"""Inputs on which implementations part ways. Random float32 data hides ties and operation order."""

import dataclasses
from functools import cache

import numpy as np

import blockquant_spec as spec
from blockquant_spec._support.floats import FLOAT_TYPES
from blockquant_spec.casts import scales

FLOAT32, BFLOAT16, FLOAT16 = DTYPES = tuple(FLOAT_TYPES.values())

# One recipe for each arithmetic: some have two names.
DISTINCT_RECIPES = list(
    {dataclasses.replace(r, name=""): r for r in reversed(spec.RECIPES.values())}.values()
)[::-1]

# MXFP4's recipe with each element format, whether or not a named recipe uses it.
FORMAT_RECIPES = [
    spec.recipe("mxfp4").replace(element=element) for element in spec.FORMATS.values()
]

# One recipe for each way in which one level of scales is decoded.
ONE_LEVEL_DECODERS = [*FORMAT_RECIPES, "fp8_1x128"]

# A tensor amax whose factors are far from powers of two.
AWKWARD_AMAX = 26.124828


def takes_amax(recipe):
    return recipe.tensor_rule is not None and not recipe.per_line


def has_fake_quantize_kernel(recipe):
    return not (recipe.square or recipe.per_line)


def nudged(values, ulps):
    """Each float32 with its neighbours up to `ulps` away, along a new last axis."""
    bits = np.asarray(values, np.float32).view(np.uint32).astype(np.int64)[..., np.newaxis]
    return np.clip(bits + np.arange(-ulps, ulps + 1), 0, 0x7F7FFFFF).astype("u4").view(np.float32)


def midpoints(element):
    grid = np.unique(np.abs(element.values[np.isfinite(element.values)])).astype(np.float64)
    return (grid[1:] + grid[:-1]) / 2


@cache
def all_patterns(dtype):
    """Every 16-bit pattern: in order, so that blocks hold neighbours, then shuffled."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    return (
        np.concatenate([bits, np.random.default_rng(0).permutation(bits)])
        .view(dtype)
        .reshape(-1, 256)
    )


@np.errstate(all="ignore")
def under_each_amax(amaxes, block, dtype):
    """One block for each amax, which sits at a random place among smaller values."""
    rng = np.random.default_rng(1)
    amaxes = np.asarray(amaxes, np.float32).reshape(-1, 1)
    fractions = rng.uniform(-1, 1, (len(amaxes), block)).astype(np.float32)
    fractions[np.arange(len(amaxes)), rng.integers(block, size=len(amaxes))] = 1
    return _as_matrix((amaxes * fractions).astype(dtype))


def every_amax(block, dtype):
    """Every 16-bit magnitude as a block's amax."""
    with np.errstate(all="ignore"):
        amaxes = np.arange(1 << 15, dtype=np.uint16).view(dtype).astype(np.float32)
    return under_each_amax(amaxes, block, dtype)


@np.errstate(all="ignore")
def scale_boundaries(recipe, tensor_amax):
    """Float32 blocks whose amaxes lie at and around each value where the scale steps."""
    largest = recipe.element.max_value
    if recipe.scale_format == "e4m3":
        steps = np.append(midpoints(spec.E4M3), 448)
        if recipe.candidates == "4over6":
            steps = np.append(steps, steps / 1.5)
        amaxes = nudged(steps * min(tensor_amax or AWKWARD_AMAX, 1e38) / recipe.bound, 6)
    else:
        powers = 2.0 ** np.arange(-149, 128)
        rounding_up = 2 - 2.0 ** -np.array([2, recipe.element.mantissa_bits + 1])
        # A float32 logarithm can be wrong 45 ulps from a power of two.
        wide = nudged(np.outer([1, largest], powers), 48 if "log" in recipe.scale_rule else 2)
        amaxes = np.append(wide, nudged(np.outer(rounding_up, powers), 1))
    return under_each_amax(amaxes, recipe.block, FLOAT32)


@np.errstate(all="ignore")
def ties(recipe, tensor_amax, dtype):
    """Blocks that scale to every midpoint between two codes, and to the floats around it."""
    if recipe.scale_format == "e4m3":
        tensor_amax = tensor_amax or AWKWARD_AMAX
        amaxes = spec.E4M3.values[1:0x7F:3] * np.float32(min(tensor_amax, 1e38) / recipe.bound)
        tensor = scales.tensor_scale_from_amax(recipe, np.float32(tensor_amax), dtype)
    else:
        exponents = [-135, -126, -120, -20, -1, 0, 9, 14, 127]
        amaxes, tensor = np.outer(2.0 ** np.array(exponents), [1.49, 1.74, 1.999]).ravel(), None
    amaxes = amaxes.astype(np.float32).astype(dtype).astype(np.float32)
    amaxes = amaxes[np.isfinite(amaxes)]
    factors = scales.block_scales(recipe, amaxes, tensor, dtype).factor.astype(np.float64)
    if not recipe.apply.startswith("x/"):
        factors = 1 / factors
    targets = np.append(midpoints(recipe.element), 0)
    values = nudged(np.outer(factors, targets), 2).reshape(len(amaxes), -1)
    values = np.minimum(values, amaxes[:, np.newaxis])
    values = np.concatenate([values, -values], axis=1)
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % (recipe.block - 1))))
    values = values.reshape(len(amaxes), -1, recipe.block - 1)
    anchors = np.broadcast_to(amaxes[:, np.newaxis, np.newaxis], (*values.shape[:2], 1))
    return _as_matrix(np.concatenate([anchors, values], axis=2).astype(dtype))


def special_values(block, dtype):
    """Each special value alone, and at each place of a block of ordinary or of special values."""
    info = np.finfo(np.float32)
    with np.errstate(all="ignore"):
        numbers = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, 2**-130, 2**-24], FLOAT32)
        magnitudes = numbers.astype(dtype).view(f"u{dtype.itemsize}")
    signalling_nan, largest = magnitudes[2] + 1, magnitudes[2] - 1
    magnitudes = np.append(magnitudes, np.array([signalling_nan, largest, 1], magnitudes.dtype))
    specials = np.concatenate([magnitudes, magnitudes | (1 << (8 * dtype.itemsize - 1))])
    blocks = np.empty((len(specials), len(specials), block), specials.dtype)
    blocks[...] = specials[:, np.newaxis, np.newaxis]
    outer, inner = np.indices(blocks.shape[:2])
    blocks[outer, inner, (outer * 7 + inner) % block] = specials[inner]
    return _as_matrix(blocks.view(dtype))


@np.errstate(all="ignore")
def random_values(shape, dtype, seed, flavour="mixed"):
    """ "normal" data, "mixed" magnitudes with ties and zeros, or raw "bits"."""
    rng = np.random.default_rng(seed)
    if flavour == "bits":
        return rng.integers(1 << (8 * dtype.itemsize), size=shape, dtype=f"u{dtype.itemsize}").view(
            dtype
        )
    x = rng.standard_normal(shape)
    if flavour == "mixed":
        x = np.where(rng.random(shape) < 0.5, np.round(x * 4) / 4, x)
        x = x * 2.0 ** rng.integers(-6, 6, (*shape[:-1], 1)) * 2.0 ** rng.integers(-4, 4, shape[-1])
    return x.astype(dtype)


def _as_matrix(blocks, width=256):
    flat = blocks.ravel()
    return np.concatenate([flat, np.zeros(-flat.size % width, flat.dtype)]).reshape(-1, width)
