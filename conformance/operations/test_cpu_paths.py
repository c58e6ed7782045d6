"""What only the CPU kernels have: streaming stores, regions for threads, and a stack budget."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from support import cases, fences, fusion_cases
from support.devices import Host, assert_same_bits
from support.harness import assert_same_result, check_dequantize, check_quantize, each_kernel

HOST = Host()


def fenced(q):
    arrays = fences.copy(q.data), fences.copy(q.scales), q.tensor_scale
    return spec.Quantized.of(q.geometry, q.shape, *arrays)


@pytest.mark.parametrize(("recipe", "shape"), [("mxfp8", (2112, 2100)), ("mxfp4", (2176, 3900))])
def test_large_aligned_transposes_are_streamed_from_several_regions(recipe, shape):
    x = np.resize(cases.random_values((1, 100_003), cases.BFLOAT16, 0), shape)
    want = spec.quantize(x, recipe, direction="transpose")
    out = fenced(want)
    assert out.data.ctypes.data % 64 == out.data.shape[1] % 64 == 0

    def call(threads):
        out.data[...] = out.scales[...] = 0xA5
        return bq.quantize(x, recipe, direction="transpose", out=out, threads=threads)

    for threads in (1, 3):
        for _, got in each_kernel(HOST, "quantize", lambda threads=threads: call(threads)):
            assert_same_result(HOST, got, want)


@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp6_e2m3", "mxfp8", "fp8_128x128"])
@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
def test_nothing_is_read_past_the_end_of_a_buffer(recipe, direction):
    for shape in [(1, 1), (33, 65), (64, 64), (130, 192), (128, 128)]:
        x = fences.copy(cases.random_values(shape, cases.BFLOAT16, 0))
        want = fenced(spec.quantize(x, recipe, direction=direction))
        for _, got in each_kernel(
            HOST, "quantize", lambda x=x: bq.quantize(x, recipe, direction=direction)
        ):
            assert_same_result(HOST, got, want)
        for kernel, got in each_kernel(HOST, "dequantize", lambda q=want: bq.dequantize(q)):
            assert_same_bits(got, spec.dequantize(want), kernel.name)


def on_a_stack_of(kib, work):
    usual = threading.stack_size(kib << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
    finally:
        threading.stack_size(usual)


def test_the_deepest_calls_fit_a_stack_of_128_kib():
    """That is musl's default for a thread."""
    x = cases.random_values((256, 400), cases.FLOAT32, 0)
    options = {"direction": "transpose", "hadamard": "transpose", "rounding": "stochastic"}

    def work():
        for recipe in ("nvfp4", "fp8_128x128"):
            check_quantize(HOST, x, recipe, threads=1, **options)
            check_dequantize(HOST, spec.quantize(x, recipe, **options), cases.FLOAT32, threads=1)

    on_a_stack_of(128, work)


@pytest.mark.parametrize("shape", [(1, 1), (37, 67), (130, 16), (300, 259)])
def test_fused_calls_and_transposes_stop_at_the_ends_of_their_buffers(shape):
    for dtype in (cases.FLOAT32, cases.BFLOAT16):
        x = cases.random_values(shape, dtype, 0)
        inputs = fences.copy(x), fences.copy(x.T).T, fences.copy(x[0])
        for op, arguments in [
            ("transpose", (inputs[0],)),
            ("transpose_fused", (bq.ops.fma, inputs)),
            ("transpose_fused", (bq.ops.fma, inputs, (0, 1))),
        ]:
            want = getattr(spec, op)(*arguments)
            call = partial(getattr(bq, op), *arguments, out=fences.copy(np.zeros_like(want)))
            for kernel, got in each_kernel(HOST, op, call):
                assert_same_bits(got, want, kernel.name)
        want = spec.quantize_fused(bq.ops.fma, inputs, "mxfp8", unquantized=True)
        out = fenced(want)
        out.unquantized = fences.copy(np.zeros_like(x))
        call = partial(bq.quantize_fused, bq.ops.fma, inputs, "mxfp8", unquantized=True, out=out)
        for kernel, got in each_kernel(HOST, "quantize_fused", call):
            assert_same_bits(got.unquantized, want.unquantized, kernel.name)


@pytest.mark.parametrize("name", fusion_cases.PRIMITIVES)
def test_each_operand_may_be_an_input_a_result_or_a_number(name):
    """The interpreter has other steps for each, and swaps operands to keep one in its registers."""
    count, operation = fusion_cases.PRIMITIVES[name]
    special = np.array([0.0, -0.0, 1.5, -2.0, 1e-40, np.inf, -np.inf, np.nan], np.float32)
    grids = [grid.ravel() for grid in np.meshgrid(*[special] * count)]
    kinds = [cases.FLOAT32, cases.BFLOAT16, cases.FLOAT16, "result"]
    for chosen in itertools.product(kinds, repeat=count):
        computed = [isinstance(kind, str) for kind in chosen]
        inputs = [x if c else x.astype(k) for x, k, c in zip(grids, chosen, computed, strict=True)]

        def f(*values, computed=computed):
            return operation(*(-x if c else x for x, c in zip(values, computed, strict=True)))

        fusion_cases.check_transpose_fused(HOST, f, inputs, dtype="float32")
    for position, number in itertools.product(range(count), special.tolist() if count > 1 else ()):
        inputs = [*grids[:position], number, *grids[position + 1 :]]
        fusion_cases.check_transpose_fused(HOST, operation, inputs)


@pytest.mark.parametrize("dtype", [cases.FLOAT32, cases.BFLOAT16, cases.FLOAT16])
@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (7, 64), (33, 100)])
def test_a_measured_amax_is_rounded_and_has_no_padding_in_it(dtype, shape):
    x = np.linspace(1, 2, np.prod(shape)).astype(dtype).reshape(shape)
    x.flat[1::7] = np.nan
    for placed in (x, fusion_cases.Placed(x, (1, 0))):
        fusion_cases.check_quantize_fused(HOST, lambda x: -1.001 / x, [placed], "nvfp4")


@pytest.mark.parametrize("dtype", [cases.FLOAT32, cases.BFLOAT16])
@pytest.mark.parametrize(("rows", "offset"), [(1088, 16), (1027, 4), (129, 0), (200, 16)])
def test_streamed_tiles_meet_at_cache_lines(dtype, rows, offset):
    x = np.resize(cases.random_values((1, 100_003), dtype, 0), (rows, 2_200_000 // rows & -32))
    placed, options = fusion_cases.Placed(x, offset=offset), {"out_offset": offset, "threads": 3}
    fusion_cases.check_transpose(HOST, placed, **options)
    fusion_cases.check_transpose_fused(HOST, bq.ops.neg, [placed], **options)


def test_transposes_fit_a_stack_of_128_kib_and_fused_quantization_256():
    x = cases.random_values((256, 400), cases.FLOAT32, 0)
    call = HOST, bq.ops.swiglu, (x, fusion_cases.Placed(x, (1, 0)))
    options = {"direction": "transpose", "hadamard": "transpose", "dbias": True, "threads": 1}
    on_a_stack_of(128, partial(fusion_cases.check_transpose_fused, *call, threads=1))
    narrow = x.view(np.int8)
    on_a_stack_of(128, partial(fusion_cases.check_transpose, HOST, narrow, threads=1))
    on_a_stack_of(256, partial(fusion_cases.check_quantize_fused, *call, "fp8_128x128", **options))
