"""Operands for pack, mmt4d and matmul_int4, and the checks of one case on every kernel."""

import re

import ml_dtypes
import numpy as np

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from blockquant_spec.products.tiling import NIBBLE_TYPES, join_nibbles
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
