"""Integer sums that saturate in a 16-bit intermediate on some instruction sets."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant_spec.products.mmt4d import MMT4D_TYPES
from support.calls import HOST, Call, results_everywhere
from support.products.matmul_cases import tuned_tile

# The types, every element of lhs, every byte or element of rhs, K, the accumulator, and the sum.
KNOWN_SUMS = [
    ("s16u4", -32768, 0xFF, 8, 0, -3932160),
    ("s16u4", 32767, 0xFF, 8, 0, 3932040),
    ("s16u4", -32768, 0xFF, 8 * 547, 0, 2144075776),
    ("s16s4", -32768, 0xFF, 8, 0, 262144),
    ("s16s4", -32768, 0x88, 8, 2**31 - 1, -2145386497),
    ("s8s4", -128, 0x88, 8, 0, 8192),
    ("s8s8", -128, -128, 8, 0, 131072),
    ("s16s16", -32768, -32768, 8, 5, 5),
]


@pytest.mark.parametrize("case", KNOWN_SUMS, ids=str)
def test_sums_wrap_and_never_saturate(case):
    types, left, right, depth, acc, want = case
    lhs_type, rhs_type = MMT4D_TYPES[types]
    per_byte, rhs_type = (2, "uint8") if types.endswith("4") else (1, rhs_type)
    for kernel in HOST.kernels("mmt4d"):
        its_types, (m0, n0, k0) = tuned_tile(kernel.name) or (types, (1, 32, 8))
        if its_types != types:
            continue
        lhs = np.full((1, depth // k0, m0, k0), left, lhs_type)
        rhs = np.full((1, depth // k0, n0, k0 // per_byte), right, rhs_type)
        for library in (spec, bq):
            with bq.use_kernel(kernel):
                got = library.mmt4d(lhs, rhs, types, acc=np.full((1, 1, m0, n0), acc, np.int32))
            assert got.ravel().tolist() == [want] * (m0 * n0), kernel.name


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_activations_times_the_largest_weights(rows, sign):
    weights = spec.pack_int4(np.full((32, 8), 15), np.ones((32, 1)), 0)
    call = Call("matmul_int4", np.full((rows, 8), sign * 32767, np.float32), weights)
    assert (results_everywhere(HOST, call) == sign * 3932040).all()
