"""Experts with no tokens or with an odd count of them, and junk in the rows past the last."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant.selftest.cases import with_each_array
from support import cases
from support.calls import HOST, Call, X, each_backends_call, unchanged
from support.devices import POISON, Guarded, assert_same_bits
from support.harness import assert_same_result, each_kernel


def grouped_calls(x, recipe, rows, **options):
    options["group_rows"] = np.array(rows, np.int32)
    return [
        Call("quantize_grouped", x, recipe, **options),
        Call("quantize_fused", unchanged, (x,), recipe, **options),
    ]


def check_decoding(device, g):
    source = with_each_array(g, device.put)
    for kernel, y in each_kernel(device, "dequantize", lambda: bq.dequantize(source)):
        assert_same_bits(device.get(y), spec.dequantize(g), kernel.name)


@pytest.mark.parametrize("rows", [[128, 0, 128], [0, 128], [0, 0]], ids=str)
def test_an_empty_member_takes_no_room(device, rows):
    x = cases.random_values((256, 128), cases.BFLOAT16, 0)
    for call in grouped_calls(x, "mxfp8", rows, scale_layout="128x4"):
        call.check_each_kernel(device)
        g = call.expected
        assert np.diff(g.data_offsets).tolist() == [128 * count for count in rows]
        assert np.diff(g.scale_offsets).tolist() == [4 * count for count in rows]
        for member, part in zip(g, np.split(x, np.cumsum(rows)), strict=False):
            assert_same_result(HOST, member, spec.quantize(part, "mxfp8", scale_layout="128x4"))
    check_decoding(device, g)


@pytest.mark.parametrize("rows", [[128, 0, 128], [0, 128], [0, 0]], ids=str)
@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
def test_an_empty_member_writes_nothing(device, rows, direction):
    x = cases.random_values((256, 128), cases.BFLOAT16, 0)
    for call in grouped_calls(x, "mxfp8", rows, direction=direction, scale_layout="128x4"):
        inputs, want = call.placed(device.put), call.expected

        def run(call=call, inputs=inputs, **plan):
            out = with_each_array(call.expected, lambda a: Guarded(device, a.shape, a.dtype).array)
            return call(inputs, out=out, **plan)

        for kernel, g in call.each_kernel(device, run):
            call.check(device, g, kernel.name)
            assert (device.get(g.data)[want.data_offsets[-1] :] == POISON).all(), kernel.name
            assert (device.get(g.scales)[want.scale_offsets[-1] :] == POISON).all(), kernel.name


@each_backends_call
@pytest.mark.parametrize("shape", [(0, 160), (144, 0), (0, 0)], ids=str)
def test_an_empty_matrix(device, make, shape):
    make(np.zeros(shape, cases.BFLOAT16)).check_each_kernel(device)


def test_no_block_spans_two_members(device):
    """Each member is 1024 times the last, whose values would vanish under its scale."""
    rows = [1, 33, 44]
    x = np.repeat([1.0, 2.0**10, 2.0**20], rows)[:, np.newaxis].repeat(64, 1).astype("bfloat16")
    for call in grouped_calls(x, "mxfp8", rows, direction="col"):
        call.check_each_kernel(device)
        g = call.expected
        assert [q.scales[:, 0].tolist() for q in g] == [[119], [129, 129], [139, 139]]
        assert all((q.data == 0x78).all() for q in g)
    assert np.array_equal(spec.dequantize(g, "bfloat16"), x)
    check_decoding(device, g)


@pytest.mark.parametrize("direction", ["row", "col"])
def test_dead_rows_reach_no_scale_and_no_sum(device, direction):
    rows = np.array([1, 0, 3, 0, 0, 2, 1, 1], np.int32)
    live = cases.random_values((8, 128), cases.BFLOAT16, 0)
    options = {"group_rows": rows, "direction": direction}
    results = []
    for junk in (np.nan, 0, np.inf, 3e38):
        x = np.concatenate([live, np.full((56, 128), junk, live.dtype)])
        plain = Call("quantize_grouped", x, "nvfp4", **options)
        fused = Call("quantize_fused", unchanged, (x,), "nvfp4", dbias=True, **options)
        for call in (plain, fused):
            call.check_each_kernel(device)
        g = fused.expected
        results.append([array.tobytes() for array in (g.data, g.scales, g.tensor_scale, g.dbias)])
    assert results[1:] == results[:-1]


@pytest.mark.parametrize("rows", [[1, 0, 3, 0, 0, 2, 1, 1], [0, 0, 8], [0, 0]], ids=str)
def test_dead_rows_reach_no_product(device, rows):
    experts = spec.quantize_grouped(cases.random_values((len(rows), 24, 136), X.dtype, 0), "nvfp4")
    for junk in (np.nan, 3e38):
        x = X[:64, :136].copy()
        x[sum(rows) :] = junk
        call = Call("matmul", x, experts, group_rows=np.array(rows, np.int32))
        assert np.isfinite(call.expected).all() and not call.expected[sum(rows) :].any()
        call.check_each_kernel(device)


@each_backends_call
@pytest.mark.parametrize("junk", [np.nan, 3e38])
def test_nothing_around_an_input_is_used(device, make, junk):
    def among_junk(array):
        if array.ndim != 2 or array.dtype != cases.BFLOAT16:
            return device.put(array)
        rows, cols = array.shape
        return device.put(np.pad(array, ((8, 128), (8, 131)), constant_values=junk))[
            8 : 8 + rows, 8 : 8 + cols
        ]

    make(cases.random_values((131, 45), cases.BFLOAT16, 0)).check_each_kernel(device, among_junk)
