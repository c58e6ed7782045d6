"""Every plan gives the spec's bytes on a GPU."""

import threading

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import Plan, ops
from blockquant.selftest import CASES
from blockquant.selftest.cases import TILES_WITHOUT_TMA
from support.calls import Call
from support.cases import BFLOAT16, FLOAT16, FLOAT32, random_values
from support.devices import Guarded, assert_same_bits
from support.harness import assert_same_result
from support.strategies import as_tuple

ROW_COL, ROW_TRANSPOSE = ("row", "col"), ("row", "transpose")
TMA_CHOICES = [
    {"tma_load": load, "tma_store": store} for load in (True, False) for store in (True, False)
]


@pytest.fixture
def tma(gpu):
    if not bq.Card.of().has_tma:
        pytest.skip("this GPU has no TMA")


def integers(shape, size):
    return np.random.default_rng(size).integers(1 << (8 * size - 1), size=shape, dtype=f"i{size}")


@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize("switches", TMA_CHOICES, ids=str)
def test_every_tile_and_thread_count(gpu, tma, size, switches):
    x = integers((2, 304, 272), size)
    source, want = gpu.put(x), spec.transpose(x, (0, 2, 1))
    sides = [side for side in (16, 32, 64, 128, 256) if side * size >= 128]
    plans = [
        Plan(tile_rows=rows, tile_cols=cols, threads=threads, **switches)
        for rows in sides
        for cols in sides
        for threads in (64, 128, 256, 512)[: 3 if size <= 2 else 4]
        if max(rows, cols) * size <= 16 * threads <= rows * cols * size * size // 16
        and rows * cols * size <= 1 << 16
    ]
    assert len(plans) >= 8
    for plan in plans:
        out = Guarded(gpu, want.shape, want.dtype)
        bq.transpose(source, (0, 2, 1), plan=plan, out=out.array)
        assert_same_bits(out.read(), want, str(plan))


@pytest.mark.parametrize("case", [*CASES["transpose"].paths()], ids=repr)
def test_each_transpose_kernel_stays_within_its_arrays(gpu, case):
    Call.of(case).check_each_kernel(gpu)


@pytest.mark.parametrize(
    ("shape", "dtypes", "plan"),
    [
        ((304, 272), (BFLOAT16, BFLOAT16), None),
        ((304, 272), (BFLOAT16, BFLOAT16), Plan(tile_rows=256, tile_cols=128, tma_store=False)),
        ((304, 272), (FLOAT16, FLOAT32), Plan(tile_rows=64, tile_cols=64)),
        ((304, 272), (FLOAT16, FLOAT16), Plan(tma_load=False)),
        ((259, 131), (BFLOAT16, FLOAT32), None),
        ((259, 131), (BFLOAT16, FLOAT32), TILES_WITHOUT_TMA),
        ((4096, 3), (FLOAT32, FLOAT16), TILES_WITHOUT_TMA),
        ((259, 131), (BFLOAT16, BFLOAT16), Plan(kernel="gather")),
    ],
    ids=str,
)
def test_fused_transposes(gpu, shape, dtypes, plan):
    arrays = [random_values(shape, dtype, seed) for seed, dtype in enumerate(dtypes)]
    arrays += [random_values(own_shape, dtypes[0], 2) for own_shape in (shape[1:], (shape[0], 1))]

    def function(a, b, bias, gain, factor):
        return ops.silu(a + bias) * b + gain * factor

    got = bq.transpose_fused(function, (*map(gpu.put, arrays), 0.3), plan=plan)
    assert_same_bits(gpu.get(got), spec.transpose_fused(function, (*arrays, 0.3)), str(plan))


@pytest.mark.parametrize("switches", TMA_CHOICES, ids=str)
def test_quantize_takes_a_plan(gpu, tma, switches):
    x = random_values((288, 160), BFLOAT16, 0)
    got = bq.quantize(gpu.put(x), "nvfp4", plan=Plan(kernel="tiles", **switches))
    assert "tiles" in bq.last_kernel()
    assert_same_result(gpu, got, spec.quantize(x, "nvfp4"))


def test_a_plan_is_not_lost_when_a_call_repeats(gpu):
    x = gpu.put(random_values((64, 64), BFLOAT16, 0))
    q = bq.quantize(x, "mxfp8")
    for plan, word in [(None, "rows"), (Plan(kernel="tiles"), "tiles"), (None, "rows")] * 2:
        bq.quantize(x, "mxfp8", out=q, plan=plan)
        assert word in bq.last_kernel()
    with pytest.raises(ValueError, match="threads is 64"):
        bq.quantize(x, "mxfp8", out=q, plan=Plan(threads=64))
    with bq.use_kernel("quantize_cuda_rows"), pytest.raises(ValueError, match="forced"):
        bq.quantize(x, "mxfp8", plan=Plan(kernel="tiles"))


def assert_same_results(gpu, results, wanted):
    for got, want in zip(as_tuple(results), as_tuple(wanted), strict=True):
        for name in ("dbias", "unquantized"):
            if getattr(want, name) is not None:
                assert_same_bits(gpu.get(getattr(got, name)), getattr(want, name), name)
        is_grouped = isinstance(want, spec.Grouped)
        for pair in zip(got, want, strict=True) if is_grouped else [(got, want)]:
            assert_same_result(gpu, *pair)


@pytest.mark.parametrize("case", [*CASES["quantize_fused"].paths()], ids=repr)
def test_fused_quantization(gpu, case):
    Call.of(case).check_each_kernel(gpu)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"direction": ROW_TRANSPOSE, "hadamard": "row", "dbias": True},
        {"group_rows": [0, 4100, 77, 3000], "unquantized": True},
        {"direction": ROW_COL, "dbias": True},
    ],
    ids=str,
)
def test_tma_loads_some_inputs_of_a_fused_quantization(gpu, tma, dtype, options):
    """Two halves go by TMA. The third matrix has no room, and the fourth another element size."""

    def function(x, a, b):
        return ops.swiglu(x) + a * b + 40.0

    described = [((7200, 1248), dtype), ((7200, 624), dtype), ((7200, 624), FLOAT16)]
    arrays = [random_values(*layout, seed, "normal") for seed, layout in enumerate(described)]
    options = options | {"dtype": dtype}
    sources, plan = [*map(gpu.put, arrays)], Plan(tma_load=True)
    got = bq.quantize_fused(function, sources, "nvfp4", plan=plan, **options)
    assert_same_results(gpu, got, spec.quantize_fused(function, arrays, "nvfp4", **options))


def test_a_prepared_call_can_be_captured(gpu):
    torch, x = gpu.torch, random_values((256, 256), BFLOAT16, 0)
    source = gpu.put(np.zeros_like(x))
    q = bq.quantize_fused(ops.squared_relu, [source], "nvfp4", prepare=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bq.quantize_fused(ops.squared_relu, [source], "nvfp4", out=q)
    source.copy_(gpu.put(x))
    graph.replay()
    assert_same_result(gpu, q, spec.quantize_fused(ops.squared_relu, [x], "nvfp4"))


def test_threads_may_race_to_a_first_call(gpu):
    x = random_values((64, 64), FLOAT32, 0)
    source, results = gpu.put(x), []
    threads = [
        threading.Thread(target=lambda: results.append(bq.transpose_fused(ops.dtanh, [source])))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == len(threads)
    for y in results:
        assert_same_bits(gpu.get(y), spec.transpose_fused(ops.dtanh, [x]), "result")
