"""Indices past 32 bits, and more rows or columns than a CUDA grid has along y or z."""

import fcntl

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from support.calls import HOST
from support.devices import assert_same_bits
from support.products.matmul_cases import random_weights

from . import sparse
from .sparse_products import check_product

PAST_2_31 = (65537, 32768)  # in elements; in bytes, past 2^32
PAST_2_32 = (131456, 32768)  # one member of its group is too
LONG = 2**31 + 8
# Scales padded to 128 lines, or four bytes of dbias for each column, would not fit.
THIN = [*sparse.ALONG_EITHER_AXIS, sparse.quantize_fused_grouped]

ON_A_GPU = {
    PAST_2_31: sparse.ON_EVERY_BACKEND,
    PAST_2_32: sparse.ON_EVERY_BACKEND,
    # More than 65535 thread blocks of up to 1024 lines each.
    (2**26 + 8, 32): sparse.ON_EVERY_BACKEND,
    (32, 2**26 + 8): sparse.ON_EVERY_BACKEND,
    (LONG, 1): [*THIN, sparse.convert_scales],
    (1, LONG): THIN,
}
ON_THE_CPU = {
    PAST_2_31: [*sparse.ON_EVERY_BACKEND, *sparse.ON_THE_CPU],
    PAST_2_32: [*sparse.ON_EVERY_BACKEND, sparse.pack_and_unpack, sparse.quantize_int4],
    (1, LONG): [*sparse.ALONG_ROWS, sparse.pack_and_unpack],
}


def name_of(value):
    return getattr(value, "__name__", str(value))


@pytest.fixture
def alone(tmp_path_factory):
    """Parallel workers take turns at the tests that need many gigabytes."""
    with open(tmp_path_factory.getbasetemp().parent / "large.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def large_gpu(gpu, alone):
    cuda = gpu.torch.cuda
    cuda.empty_cache()
    if cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("this GPU has less than 30 GiB free")
    yield gpu
    cuda.empty_cache()


@pytest.mark.parametrize("shape", ON_A_GPU, ids=str)
def test_billions_of_elements_on_a_gpu(large_gpu, shape):
    matrix = sparse.Sparse(large_gpu, shape)
    try:
        for check in ON_A_GPU[shape]:
            check(matrix)
    finally:
        matrix.x = None


# (M, N, K) and options, by what has more than 2^31 elements.
LARGE_PRODUCTS = {
    "x": ((65540, 16, 32768), {}),
    "a float32 x": ((65540, 16, 32768), {"x_type": "float32"}),
    "a quantized x": ((65540, 16, 32768), {"x_type": "mxfp8"}),
    "the weights": ((4, 65540, 32768), {}),
    "the result": ((65540, 32768, 32), {}),
    "x, for experts": ((65540, 16, 32768), {"experts": 2}),
    "the experts": ((4, 32770, 32768), {"experts": 2}),
}
LARGER_PRODUCTS = {
    "x, past 2^32": ((131076, 16, 32768), {"x_type": "float16"}),
    "the weights, past 2^32": ((4, 131076, 32768), {}),
    "the experts, past 2^32": ((4, 65540, 32768), {"experts": 2}),
    "the result, past 2^32": ((131076, 32768, 32), {"experts": 2}),
    # More than 65535 thread blocks along either side.
    "a tall grid": ((2**24 + 8, 16, 32), {}),
    "a tall grid of a staged x": ((2**24 + 8, 16, 33), {}),
    "a wide grid": ((4, 2**24 + 8, 32), {}),
}
CLUSTERS = [bq.MatmulPlan(kernel="wgmma", cluster=cluster) for cluster in ("split_k", "multicast")]


@pytest.mark.parametrize("name", LARGE_PRODUCTS | LARGER_PRODUCTS)
def test_large_products_on_a_gpu(large_gpu, name):
    shape, options = (LARGE_PRODUCTS | LARGER_PRODUCTS)[name]
    check_product(large_gpu, shape, plans=CLUSTERS, **options)


@pytest.mark.large
@pytest.mark.parametrize("name", LARGE_PRODUCTS)
def test_large_products_on_the_cpu(alone, name):
    shape, options = LARGE_PRODUCTS[name]
    check_product(HOST, shape, every_kernel=False, **options)


@pytest.mark.parametrize("shape", [(65535 * 2 + 1, 4, 32), (4, 65535 * 2 + 1, 32)], ids=str)
@pytest.mark.parametrize("options", [{}, {"x_type": "mxfp8"}, {"experts": 2}], ids=str)
def test_tall_and_wide_products(device, shape, options):
    check_product(device, shape, **options)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "check"),
    [(shape, check) for shape, checks in ON_THE_CPU.items() for check in checks],
    ids=name_of,
)
def test_billions_of_elements_on_the_cpu(alone, shape, check):
    """The instruction sets share their outer loops, so after one shape the fastest will do."""
    check(sparse.Sparse(HOST, shape, every_kernel=shape == PAST_2_31))


@pytest.mark.parametrize("shape", [(65535 * 2 + 1, 32), (32, 65535 * 2 + 1), (70000, 1)], ids=str)
@pytest.mark.parametrize("check", ON_THE_CPU[PAST_2_31], ids=name_of)
def test_tall_and_wide_on_the_cpu(shape, check):
    check(sparse.Sparse(HOST, shape))


def test_weights_past_2_to_the_32_codes():
    """Only the last panel is written, so the rest costs no memory."""
    rng, inputs = np.random.default_rng(0), 1 << 16
    last = random_weights(rng, 32, inputs, 128)
    weights = spec.Int4Weights.empty((inputs + 32, inputs), 128)
    weights.data[-1:], weights.scales[-1:], weights.zeros[-1:] = last.data, last.scales, last.zeros
    x = rng.standard_normal((5, inputs), np.float32)
    for rows in (x[:1], x):
        assert_same_bits(bq.matmul_int4(rows, weights)[:, -32:], spec.matmul_int4(rows, last), "y")
    lhs = rng.integers(-32768, 32768, (1, inputs // 8, 1, 8), np.int16)
    got = bq.mmt4d(lhs, weights.data, "s16u4")[:, -1:]
    assert_same_bits(got, spec.mmt4d(lhs, last.data, "s16u4"), "mmt4d")


def ends_of(array):
    return np.concatenate([array[:2], array[-2:]])


@pytest.mark.large
@pytest.mark.parametrize(("outputs", "inputs"), [(8, 32768), (32768, 32)], ids=["x", "result"])
def test_billions_of_activations_or_products(alone, outputs, inputs):
    rng = np.random.default_rng(0)
    weights, x = random_weights(rng, outputs, inputs, 32), np.zeros((65538, inputs), np.float16)
    x[:2], x[-2:] = rng.standard_normal((2, 2, inputs))
    want = spec.matmul_int4(ends_of(x), weights)
    assert_same_bits(ends_of(bq.matmul_int4(x, weights)), want, "y")


@pytest.mark.large
@pytest.mark.parametrize("is_tuned", [True, False], ids=["tuned", "generic"])
@pytest.mark.parametrize("large", ["lhs", "result"])
def test_billions_of_elements_in_mmt4d(alone, is_tuned, large):
    rng = np.random.default_rng(0)
    m0, n0, k0 = bq.mmt4d_tile("s16u4", 65536) if is_tuned else (16, 2, 2)
    n1, k1 = (1, 32768 // k0) if large == "lhs" else (32768 // n0, 1)
    lhs = np.zeros((65536 // m0 + 3, k1, m0, k0), np.int16)
    lhs[:2], lhs[-2:] = rng.integers(-32768, 32768, (2, 2, *lhs.shape[1:]))
    rhs = rng.integers(256, size=(n1, k1, n0, k0 // 2), dtype=np.uint8)
    want = spec.mmt4d(ends_of(lhs), rhs, "s16u4")
    assert_same_bits(ends_of(bq.mmt4d(lhs, rhs, "s16u4")), want, bq.last_kernel())
