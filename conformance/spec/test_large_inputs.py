"""The spec's time and memory follow the number of elements, whatever the shape or the values."""

import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec import ops
from support.devices import assert_same_bits

# Its calls run in a process of their own, since a stall inside numpy cannot be interrupted.
ON_EMPTY_SHAPES = """
import numpy as np, pytest, blockquant_spec as spec
from blockquant_spec.casts.geometry import Geometry
from blockquant_spec.casts.stochastic import RandomStream

for shape in [(2**42, 0), (0, 2**42)]:
    x, none = np.empty(shape, "f4"), np.empty((0, shape[1]), "f4")
    w = spec.quantize_int4(x)
    assert spec.dequantize_int4(spec.pack_int4(*spec.unpack_int4(w))).shape == shape
    assert spec.matmul_int4(none, w).shape == (0, shape[0])
    assert spec.matmul_int4(x, spec.quantize_int4(none), recipe="i16:iree").shape == (shape[0], 0)
    assert spec.unpack(spec.pack(x, (2, 2)), shape).shape == shape
    lhs, rhs = np.empty((*shape, 1, 2), "i1"), np.empty((0, shape[1], 1, 1), "u1")
    assert spec.mmt4d(lhs, rhs, "s8s4").shape == (shape[0], 0, 1, 1)
    assert spec.evaluate(spec.ops.gelu, x).shape == shape
    assert spec.E2M1.decode(spec.E2M1.encode(x)).shape == shape

    def empty(recipe, shape, layout):
        geometry = Geometry(spec.recipe(recipe), *shape, "row", layout)
        data = np.empty(geometry.data_shape, "u1")
        scales = np.empty(geometry.scales_shape, geometry.scales_dtype)
        return spec.Quantized(recipe, shape, data, scales, scale_layout=layout)

    for recipe, layout in [("mxfp4", "128x4"), ("mxfp6_e2m3", "amd"), ("fp8_128x128", "linear")]:
        q = empty(recipe, shape, layout)
        assert q.codes().shape == shape
        assert spec.scaled_matmul(q, empty(recipe, none.shape, layout)).shape == (shape[0], 0)
        assert RandomStream(0, 0, (0, 0), 0).bytes_for(q.geometry).shape == shape
        with pytest.raises(ValueError, match="expected at least one element"):
            spec.explain(x, q)
"""


def test_empty_but_huge_shapes_return_at_once():
    folder = Path(spec.__file__).parents[1]
    subprocess.run([sys.executable, "-c", ON_EMPTY_SHAPES], cwd=folder, check=True, timeout=60)


@pytest.fixture(scope="module")
def x():
    return np.random.default_rng(0).standard_normal((2048, 2048), np.float32).astype("bfloat16")


def tiles(x, dtype):
    return x.view(dtype).reshape(len(x) // 8, -1, 8, 8)


# Each function, with its arguments for an x of 8 MiB.
CALLS = {
    "quantize_int4": (spec.quantize_int4, lambda x: [x]),
    "dequantize_int4": (spec.dequantize_int4, lambda x: [spec.quantize_int4(x[:1024])]),
    "matmul_int4, many rows": (spec.matmul_int4, lambda x: [x, spec.quantize_int4(x[:8])]),
    "matmul_int4, many weights": (spec.matmul_int4, lambda x: [x[:8], spec.quantize_int4(x)]),
    "pack": (spec.pack, lambda x: [x, (8, 8)]),
    "mmt4d": (spec.mmt4d, lambda x: [tiles(x, "i2"), tiles(x, "i2")[:1], "s16s16"]),
    "evaluate": (spec.evaluate, lambda x: [ops.dgelu, x]),
    "explain": (spec.explain, lambda x: [x, spec.quantize(x, "nvfp4", hadamard="row")]),
}


def peak_memory(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", CALLS)
def test_memory_is_a_few_times_the_input(x, name):
    function, arguments = CALLS[name]
    assert peak_memory(function, *arguments(x)) < 5 * x.nbytes


def test_a_scaled_product_decodes_a_tile_at_a_time(x):
    half, whole, row = (spec.quantize(x[:rows], "mxfp4") for rows in (1024, 2048, 1))
    growth = peak_memory(spec.scaled_matmul, whole, row) - peak_memory(
        spec.scaled_matmul, half, row
    )
    assert growth < 5 * (whole.nbytes - half.nbytes)


def test_bands_give_what_their_rows_give_alone(x):
    x = x[:600, :1000]
    w, q, few = spec.quantize_int4(x[:40]), spec.quantize(x, "mxfp4"), spec.quantize(x[:3], "mxfp8")
    for function in (
        lambda rows: spec.dequantize_int4(spec.quantize_int4(rows)),
        lambda rows: spec.matmul_int4(rows, w),
        lambda rows: spec.evaluate(lambda a, b: ops.swiglu(a + b), (rows, x[0])),
        lambda rows: np.asarray(spec.scaled_matmul(spec.quantize(rows, "mxfp4"), few)),
        lambda rows: np.asarray(spec.scaled_matmul(few, spec.quantize(rows, "mxfp4"))).T.copy(),
    ):
        parts = [function(x[top : top + 30]) for top in range(0, len(x), 30)]
        assert_same_bits(function(x), np.concatenate(parts), "values")
    assert spec.scaled_matmul(q, few).admits(spec.dequantize(q) @ spec.dequantize(few).T).all()


@pytest.mark.parametrize("recipe", ["mxfp8_e5m2", "fp8_1x128:fp32"])
def test_sums_that_cancel_take_only_a_few_times_longer(x, recipe):
    sizes = 2.0 ** np.random.default_rng(0).integers(-8, 8, (128, 8)).repeat(128, 1)
    a, b = ((x[top : top + 128, :1024] * sizes).astype("f4") for top in (0, 128))
    qa = spec.quantize(np.hstack([a, a]), recipe)
    plain, cancelling = (spec.quantize(np.hstack([b, sign * b]), recipe) for sign in (1, -1))

    def seconds(qb):
        start = time.thread_time()
        spec.scaled_matmul(qa, qb)
        return time.thread_time() - start

    assert not np.asarray(spec.scaled_matmul(qa, cancelling)).view("u4").any()
    assert min(map(seconds, [cancelling] * 3)) < 20 * min(map(seconds, [plain] * 3))
