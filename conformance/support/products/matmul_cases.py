"""Operands for pack, mmt4d and matmul_int4, and the checks of one case on every kernel."""

import itertools
import re

import ml_dtypes
import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.products.int4 import quantize_activations
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from blockquant_spec.products.tiling import NIBBLE_TYPES, join_nibbles
from blockquant_spec.records.int4_weights import GROUP_SIZES
from support.devices import Guarded, Host, assert_same_bits
from support.harness import each_kernel

HOST = Host()


def rows_of(op):
    return [kernel for kernel in bq.kernels() if kernel.op == op]


def tuned_tile(name):
    """The types and tile in a kernel's name, or None for the portable kernel."""
    found = re.fullmatch(r"mmt4d_(\w+)_(\d+)x(\d+)x(\d+)_\w+", name)
    return found and (found[1], tuple(map(int, found.groups()[1:])))


def integers(rng, shape, dtype, fill="random"):
    limits = ml_dtypes.iinfo(dtype)
    if fill == "random":
        return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
    values = {
        "least": [limits.min],
        "most": [limits.max],
        "corners": [limits.min, limits.min + 1, 0, 1, limits.max],
    }[fill]
    return rng.choice(values, shape).astype(dtype)


def mmt4d_operands(rng, types, tile, outer, batch=(), fills=("random", "random")):
    """lhs, rhs and an accumulator."""
    (m0, n0, k0), (m1, n1, k1) = tile, outer
    lhs_type, rhs_type = MMT4D_TYPES[types]
    lhs = integers(rng, (*batch, m1, k1, m0, k0), lhs_type, fills[0])
    rhs = integers(rng, (*batch, n1, k1, n0, k0), rhs_type, fills[1])
    acc = integers(rng, (*batch, m1, n1, m0, n0), "int32", fills[0].replace("most", "corners"))
    return lhs, join_nibbles(rhs) if rhs_type in NIBBLE_TYPES else rhs, acc


def random_weights(rng, outputs, inputs, group_size, fill="random"):
    """Scales of either sign, and zero points that are not integers."""
    per_group = outputs, -(-inputs // group_size)
    codes = integers(rng, (outputs, inputs), "uint4", fill)
    scales, zeros = rng.normal(0, 0.02, per_group), rng.uniform(0, 15, per_group)
    return spec.pack_int4(codes, scales, zeros, group_size=group_size)


def edge_rows(inputs):
    """One row of activations for each edge of the recipes. Rows are independent."""
    ramp = np.linspace(-1, 1, inputs, dtype=np.float32)
    halves = np.arange(inputs, dtype=np.float32) % 32 - 15.5
    halves[::32] = 32767
    rows = [halves, ramp * 0, -np.abs(ramp) * 0, np.ones_like(ramp), -np.ones_like(ramp)]
    # Scales of zero, of a few subnormal steps, under which codes saturate, and that overflow.
    for amax in (2.0**-149, 2.0**-136, 1.4 * 2.0**-134, 2.4 * 2.0**-134, 1e-36, 1e35, 3.4e38):
        rows += [ramp * np.float32(amax), np.full(inputs, -amax, np.float32)]
    for special in (np.nan, -np.nan, np.inf, -np.inf):
        rows.append(np.where(np.arange(inputs) == inputs // 2, np.float32(special), ramp))
    return np.stack(rows)


def guarded_weights(weights, offset=0):
    """The same weights, with their arrays placed between guards, at any alignment."""
    copy = spec.Int4Weights.empty(weights.shape, weights.group_size)
    for field in ("data", "scales", "zeros"):
        array = Guarded.holding(HOST, getattr(weights, field), offset=offset).array
        object.__setattr__(copy, field, array)
    return copy


def check_on_each_kernel(op, want, call, offset=0):
    """`call(out)` must write exactly `want` into a poisoned buffer."""

    def run():
        out = Guarded(HOST, want.shape, want.dtype, offset=offset)
        call(out.array)
        return out

    for kernel, out in each_kernel(HOST, op, run):
        assert_same_bits(out.read(), want, kernel.name)


def assert_same_weights(got, want):
    assert (got.shape, got.group_size) == (want.shape, want.group_size)
    for field in ("data", "scales", "zeros"):
        assert_same_bits(getattr(got, field), getattr(want, field), field)


FILLS = ("least", "most", "corners")


def tiles_for(kernel):
    tuned = tuned_tile(kernel.name)
    return [tuned] if tuned else [(types, (3, 5, 6)) for types in MMT4D_TYPES]


def check_mmt4d(types, lhs, rhs, acc, offset=0, threads=None):
    """On the forced kernel, with and without `acc`."""
    inputs = [Guarded.holding(HOST, array, offset=offset) for array in (lhs, rhs, acc)]
    left, right, start = (buffer.array for buffer in inputs)
    product = spec.mmt4d(lhs, rhs, types)
    for given_acc, want in ((None, product), (start, product + acc)):
        out = Guarded(HOST, want.shape, want.dtype, offset=offset)
        bq.mmt4d(left, right, types, acc=given_acc, out=out.array, threads=threads)
        assert_same_bits(out.read(), want, f"{types}, lhs {lhs.shape}, rhs {rhs.shape}")
    for buffer in inputs:
        buffer.assert_untouched()
    bq.mmt4d(left, right, types, acc=start, out=start, threads=threads)
    assert_same_bits(inputs[2].read(), want, "in place")


def check_packing_then_mmt4d(lib, types):
    rng = np.random.default_rng(0)
    a, b = (integers(rng, (n, 45), t) for n, t in zip((11, 37), MMT4D_TYPES[types], strict=True))
    exact = a.astype(np.int64).astype(object) @ b.astype(np.int64).astype(object).T
    m0, n0, k0 = bq.mmt4d_tile(types, len(a))
    lhs = lib.pack(a, (m0, k0))
    from_transpose = lib.pack(b.T, (k0, n0), transpose_inner=True, transpose_outer=True)
    for rhs in (lib.pack(b, (n0, k0)), from_transpose):
        got = lib.unpack(lib.mmt4d(lhs, rhs, types), exact.shape)
        assert got.tolist() == ((exact + 2**31) % 2**32 - 2**31).tolist()


def check_mmt4d_at_the_extremes(tiles):
    rng = np.random.default_rng(1)
    for (types, tile), fills in itertools.product(tiles, itertools.product(FILLS, FILLS)):
        check_mmt4d(types, *mmt4d_operands(rng, types, tile, (1, 2, 17), fills=fills))
    for types, tile in tiles:
        wrapping = mmt4d_operands(rng, types, tile, (1, 1, 1100), fills=("least", "most"))
        check_mmt4d(types, *wrapping)


def check_mmt4d_around_its_tile(tiles):
    rng = np.random.default_rng(2)
    outers = [(0, 1, 1), (1, 0, 1), (2, 2, 0), *((1 + n % 3, n, 1 + n % 5) for n in range(1, 10))]
    for (types, (m0, n0, k0)), (index, outer) in itertools.product(tiles, enumerate(outers)):
        tile = (m0 * (1 + index % 3), n0 * (1 + index % 2), k0)
        operands = mmt4d_operands(rng, types, tile, outer, batch=(2,) * (index % 4 == 0))
        check_mmt4d(types, *operands, offset=index % 4)


def check_matmul_int4(x, weights, recipe="i16", offset=0, gap=0, threads=None):
    source, placed = (
        Guarded.holding(HOST, x, offset=offset, gap=gap),
        guarded_weights(weights, offset),
    )

    def call(out):
        bq.matmul_int4(source.array, placed, recipe=recipe, out=out, threads=threads)

    check_on_each_kernel("matmul_int4", spec.matmul_int4(x, weights, recipe=recipe), call, offset)
    source.assert_untouched()


def check_a_count_of_rows(rows):
    rng = np.random.default_rng(rows)
    inputs = 300 if rows > 17 else 2100
    weights = random_weights(rng, 290, inputs, GROUP_SIZES[rows % 4])
    x = rng.normal(size=(rows, inputs)).astype(np.float32)
    check_matmul_int4(x, weights, threads=1)
    check_matmul_int4(x, weights, threads=5)


def check_edge_rows(recipe, group_size, fill):
    """Codes of -32768 meet weights of 15 here."""
    x = edge_rows(288)
    assert quantize_activations(x, group_size, recipe).codes.min() == -32768
    weights = random_weights(np.random.default_rng(0), 33, 288, group_size, fill)
    for rows in (x, *x):
        check_matmul_int4(rows, weights, recipe)


def check_int4_weights(w, offset=0, gap=0, threads=None, **options):
    want = spec.quantize_int4(w, **options)
    source = Guarded.holding(HOST, w, offset=offset, gap=gap).array
    placed = guarded_weights(want, offset)

    def quantize():
        return bq.quantize_int4(source, threads=threads, **options)

    def dequantize(out):
        bq.dequantize_int4(placed, out=out, threads=threads)

    for _, got in each_kernel(HOST, "quantize_int4", quantize):
        assert_same_weights(got, want)
    check_on_each_kernel("dequantize_int4", spec.dequantize_int4(want), dequantize, offset)


def check_edge_groups(symmetric, **options):
    subnormal = np.outer(np.arange(40), np.linspace(-1, 0.5, 96)) * 2.0**-149
    w = np.concatenate([edge_rows(96), subnormal.astype(np.float32)])
    for group_size in (32, 128):
        check_int4_weights(w, group_size=group_size, symmetric=symmetric, **options)
