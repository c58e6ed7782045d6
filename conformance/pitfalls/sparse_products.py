"""Products too large for the spec, whose operands are zero but for their first and last rows.

A result depends only on its own row of x and of the weights, so the corners of the product are the
product of those rows alone. An index that wraps reads zeros or another row.
"""

from functools import partial

import numpy as np

import blockquant as bq
import blockquant_spec as spec
from support import cases
from support.devices import assert_same_bits
from support.harness import each_kernel

from .sparse import zeros

END = 2  # the rows at each end that are not zero


def with_ends(device, shape, dtype, seed):
    """A matrix or a stack of them on the device, and the same with only the rows at the ends."""
    whole = zeros(device, shape, dtype)
    ends = cases.random_values((*shape[:-2], 2 * END, shape[-1]), np.dtype(dtype), seed, "normal")
    whole[..., :END, :] = device.put(ends[..., :END, :])
    whole[..., -END:, :] = device.put(ends[..., END:, :])
    return whole, ends


def ends_of(device, array, axis=0):
    parts = (array[(slice(None),) * axis + (end,)] for end in (np.s_[:END], np.s_[-END:]))
    return np.concatenate([device.get(part) for part in parts], axis)


def check_product(device, shape, x_type="bfloat16", experts=None, plans=(), every_kernel=True):
    """`shape` is (M, N, K), and `x_type` a float type or "mxfp8". There may be two `experts`."""
    m, n, k = shape
    cast = "quantize_grouped" if experts else "quantize"
    w, w_ends = with_ends(device, (experts, n, k) if experts else (n, k), "bfloat16", 0)
    w, w_ends = getattr(bq, cast)(w, "mxfp8"), getattr(spec, cast)(w_ends, "mxfp8")
    w = bq.prepack(w)
    if not experts:
        back = w.unpack()
        for field in ("data", "scales"):
            assert_same_bits(ends_of(device, getattr(back, field)), getattr(w_ends, field), field)
        del back

    x, x_ends = with_ends(device, (m, k), "bfloat16" if x_type == "mxfp8" else x_type, 1)
    if x_type == "mxfp8":
        x, x_ends = bq.quantize(x, "mxfp8"), spec.quantize(x_ends, "mxfp8")
    counts, end_counts = ([m - END, END], [END, END]) if experts else (None, None)
    want = spec.matmul(x_ends, w_ends, None, "bfloat16", bq.matmul_recipe(x), end_counts)

    # One `out` serves every kernel, and its corners are spoiled after each.
    out = zeros(device, (m, n), "bfloat16")
    call = partial(bq.matmul, x, w, group_rows=counts, out=out)
    for kernel, _ in each_kernel(device, "matmul", call, plans):
        got = np.concatenate([ends_of(device, rows, 1) for rows in (out[:END], out[-END:])])
        assert_same_bits(got, want, f"{kernel.name}, {shape}")
        out[:END] = out[-END:] = 5
        if not every_kernel:
            break
