"""Every unit, and the recipe "sm100:mx", against MMA-Sim's own package."""

import sys
import types

import ml_dtypes
import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec.casts.bit_packing import pack_codes
from support.devices import assert_same_bits
from support.peers import require, tensor

M, N, K = 12, 16, 192
PTX_TYPES = {"bf16": "bfloat16", "f16": "float16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
HALVES = [("bf16", "bf16"), ("f16", "f16")]
FP8 = [("e4m3", "e4m3"), ("e5m2", "e5m2"), ("e4m3", "e5m2")]

# Our unit, the peer's class, its architecture and instruction, and the pairs of input types.
INSTRUCTIONS = [
    ("sm80", "MMA", "Ampere", "m16n8k16.f32.{}.{}.f32", HALVES),
    ("sm89", "MMA", "Ada Lovelace", "m16n8k16.f32.{}.{}.f32", HALVES),
    ("sm89", "MMA", "Ada Lovelace", "m16n8k32.f32.{}.{}.f32", FP8),
    ("sm90", "MMA", "Hopper", "m16n8k16.f32.{}.{}.f32", HALVES),
    ("sm90", "WGMMA", "Hopper", "m64n16k16.f32.{}.{}", HALVES),
    ("sm90", "WGMMA", "Hopper", "m64n16k32.f32.{}.{}", FP8),
    ("sm100", "MMA", "Blackwell", "m16n8k16.f32.{}.{}.f32", HALVES),
    ("sm100", "TCGen05MMA", "Blackwell", "m64n16k16.kind::f16.f32.{}.{}", HALVES),
    ("sm100", "TCGen05MMA", "Blackwell", "m64n16k32.kind::f8f6f4.f32.{}.{}", FP8),
]


@pytest.fixture(scope="module")
def peer():
    """Importing it would compile a C++ kernel, which only its float64 instructions use."""
    require("torch"), require("mmasim")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "mmasim.arithmetic.fma", types.ModuleType("fma"))
        yield require("mmasim.nv_ptx")


def values(rng, shape, dtype, kind):
    limits = ml_dtypes.finfo(dtype)
    half = limits.minexp // 2
    low, high = {
        "tiny": (half - 14, half - 4) if dtype == "bfloat16" else (limits.minexp - 5, half),
        "subnormal": (limits.minexp - limits.nmant, limits.minexp + 2),
        "huge": (limits.maxexp // 2 - 4, limits.maxexp // 2 - 1),
        "wide": (max(limits.minexp, -30), min(limits.maxexp - 3, 30)),
    }.get(kind, (0, 1))
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(low, high, shape)
    x[rng.random(shape) < (0.9 if kind == "sparse" else 0.1)] = 0
    if kind == "special":
        x.flat[rng.integers(x.size, size=6)] = [np.inf, -np.inf] * 2 + [np.nan, -0.0]
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("unit", "simulator", "architecture", "instruction", "types"),
    [(*row[:3], row[3].format(*pair), pair) for row in INSTRUCTIONS for pair in row[4]],
)
def test_units(peer, unit, simulator, architecture, instruction, types):
    theirs, rng = getattr(peer, simulator)(architecture, instruction), np.random.default_rng(0)
    for kind in ("normal", "wide", "sparse", "tiny", "subnormal", "huge", "special"):
        a = values(rng, (M, K), PTX_TYPES[types[0]], kind)
        b = values(rng, (N, K), PTX_TYPES[types[1]], "wide" if kind == "subnormal" else kind)
        c = values(rng, (M, N), "float32", "subnormal" if kind == "tiny" else kind)
        c[::2] = 0
        want = theirs(tensor(a), tensor(b).T, tensor(c)).numpy()
        assert_same_bits(spec.mma(a, b, c, unit), want, kind)


def random_operand(rng, lines, recipe, scale_codes):
    """Finite codes, a third of them zeros, with whole blocks of zeros and one NaN scale."""
    element = recipe.element
    codes = rng.choice(np.flatnonzero(np.isfinite(element.values)), (lines, K)).astype(np.uint8)
    codes[(rng.random((lines, K)) < 0.3) | (rng.random((lines, K // 16)) < 0.2).repeat(16, 1)] = 0
    scales = rng.integers(*scale_codes, (lines, K // recipe.block), np.uint8)
    scales[(scales == 0x7F) & (recipe.scale_format == "e4m3")] = 0
    scales[0, 1] = 0xFF
    tensor_scale = 1.0 if recipe.tensor_rule else None
    return spec.Quantized(recipe, (lines, K), pack_codes(codes, element.bits), scales, tensor_scale)


def peer_arguments(q, is_packed):
    """Narrow codes lie one to a byte, FP4's two bits up, unless the instruction packs them."""
    element, codes = q.recipe.element, q.codes()
    if is_packed:
        codes = q.packed("high_first")
    elif element.bits == 8:
        codes = codes.view(PTX_TYPES[element.name])
    else:
        codes = codes << (6 - element.bits)
    scale_type = "float8_e4m3fn" if q.recipe.scale_format == "e4m3" else "float8_e8m0fnu"
    return tensor(codes), tensor(q.scales.view(scale_type))


MXFP4, NVFP4 = spec.recipe("mxfp4"), spec.recipe("nvfp4:torchao")


@pytest.mark.parametrize(
    ("kind", "left", "right"),
    [
        ("mxf8f6f4", "mxfp8", "mxfp8"),
        ("mxf8f6f4", "mxfp8_e5m2", "mxfp6_e2m3"),
        ("mxf8f6f4", "mxfp6_e3m2", "mxfp4"),
        ("mxf8f6f4", "mxfp4", "mxfp8"),
        ("mxf4", MXFP4, MXFP4),
        ("mxf4nvf4", NVFP4, NVFP4),
        ("mxf4nvf4", MXFP4.replace(block=16), MXFP4.replace(block=16)),
    ],
    ids=str,
)
def test_block_scaled_instructions(peer, kind, left, right):
    left, right, rng = spec.recipe(left), spec.recipe(right), np.random.default_rng(0)
    is_packed = kind != "mxf8f6f4"
    theirs = peer.TCGen05MMABlockScale(
        "Blackwell",
        f"m128n16k{64 if is_packed else 32}.kind::{kind}.block{left.block}.f32."
        f"{left.element.name}.{right.element.name}.u{left.scale_format}",
    )
    # The peer takes one scale for each call of mxf8f6f4, and any number for the other kinds.
    blocks = K // left.block if is_packed else 1
    ranges = [(120, 134), (100, 150), (45, 62), (0, 4), (182, 192)]
    for scale_codes in [(0, 255), (0, 12)] if left.scale_format == "e4m3" else ranges:
        x = random_operand(rng, M, left, scale_codes)
        w = random_operand(rng, N, right, (125, 140) if scale_codes == (0, 4) else scale_codes)
        (a, a_scales), (b, b_scales) = peer_arguments(x, is_packed), peer_arguments(w, is_packed)
        want, calls = tensor(np.zeros((M, N), np.float32)), K // left.block // blocks
        pieces = (tensor.chunk(calls, 1) for tensor in (a, b, a_scales, b_scales))
        for a_k, b_k, alpha, beta in zip(*pieces, strict=True):
            want = theirs(a_k, b_k.T, want, alpha, beta.T)
        got = spec.matmul(x, w, dtype="float32", recipe="sm100:mx")
        assert_same_bits(got, want.numpy(), f"scales in {scale_codes}")
