"""Grouped quantization: the spec's layout, and every kernel against it."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant._native.call import Call
from support import cases, strategies
from support.devices import Host, assert_same_bits
from support.harness import (
    GROUP_FIELDS,
    PAYLOAD,
    SHARED_FIELDS,
    assert_same_result,
    check_dequantize,
    check_quantize_grouped,
    each_kernel,
    poisoned,
    with_arrays,
)
from support.strategies import as_tuple


@pytest.mark.parametrize("case", strategies.GROUP_KINDS)
@given(st.data())
def test_each_member_is_quantized_by_itself(case, data):
    x, recipe, options, members = data.draw(strategies.groups(case))
    results = as_tuple(spec.quantize_grouped(x, recipe, **options))
    alone = {
        k: v for k, v in options.items() if k not in ("group_rows", "group_cols", "cumulative")
    }
    for index, member in enumerate(members):
        own = alone | {"member": options.get("member", 0) + index}
        if isinstance(alone.get("amax"), np.ndarray):
            own["amax"] = alone["amax"][index]
        for g, want in zip(results, as_tuple(spec.quantize(member, recipe, **own)), strict=True):
            assert g[index].geometry == want.geometry
            assert_same_result(Host(), g[index], want)
    for g in results:
        assert len(g) == len(list(g)) == len(members)
        assert not (g.data_offsets % 16).any()
        assert not (g.scale_offsets * g.scales.itemsize % 16).any()
        assert g.data_offsets[-1] <= g.data.size
        assert g.scale_offsets[-1] <= g.scales.size


@pytest.mark.parametrize("case", strategies.GROUP_KINDS)
@given(st.data())
def test_kernels_match_the_spec(device, case, data):
    x, recipe, options, _ = data.draw(strategies.groups(case))
    placement = {
        "out_offset": data.draw(strategies.offsets),
        "gap": data.draw(strategies.gaps) * (x.ndim > 1),
        "threads": data.draw(strategies.threads),
    }
    offset = data.draw(strategies.offsets)
    check_quantize_grouped(device, x, recipe, x_offset=offset, **placement, **options)
    g = as_tuple(spec.quantize_grouped(x, recipe, **options))[-1]
    check_dequantize(device, g, x.dtype, q_offset=offset, **placement)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_thousands_of_members(device, recipe):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 4, 4200) * rng.integers(0, 2, 4200)
    rows[[0, 1, 2000, -1]] = 0, 300, 129, 0
    x = cases.random_values((rows.sum() + 5, 160), cases.BFLOAT16, 0)
    check_quantize_grouped(device, x, recipe, group_rows=rows, direction=("row", "transpose"))


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8_1x128"])
@pytest.mark.parametrize("rows", [[1280, 0, 128, 2560, 256], [1271, 0, 133, 2559, 261]], ids=str)
def test_members_of_many_tiles(device, recipe, rows):
    x = cases.random_values((4224, 2304 if device.name == "cuda" else 256), cases.BFLOAT16, 0)
    direction = ("row", "col" if recipe == "mxfp8" else "transpose")
    layout = strategies.scale_layouts(spec.recipe(recipe))[1]
    options = {"group_rows": np.array(rows), "direction": direction, "scale_layout": layout}
    check_quantize_grouped(device, x, recipe, **options)


@pytest.mark.parametrize("rows", [[128, 0, 128], [0, 128], [0, 0], [1, 33, 44]], ids=str)
def test_results_are_indexed_on_their_device(device, rows):
    x = cases.random_values((256, 64), cases.BFLOAT16, 0)
    g = bq.quantize_grouped(device.put(x), "nvfp4", group_rows=rows, direction="col")
    for index, (member, end) in enumerate(zip(g, np.cumsum(rows), strict=True)):
        want = spec.quantize(x[end - rows[index] : end], "nvfp4", direction="col")
        assert_same_result(device, member, want)
        assert_same_result(device, g[index - len(rows)], want)
    assert not device.get(bq.dequantize(g))[sum(rows) :].any()
    with pytest.raises(IndexError):
        g[len(rows)]


BAD_SIZES = [
    ({"group_rows": [16, -16, 16]}, "negative|size -16"),
    ({"group_rows": [32, 16, 48], "cumulative": True}, "negative|size -16"),
    ({"group_rows": [2**62, 2**62, 2**62]}, r"2\^31"),
    ({"group_rows": [-(2**63), 2**63 - 1, 0], "cumulative": True}, "negative|size -"),
    ({"group_rows": [32, 32, 16]}, "capacity|need 80 rows"),
    ({"group_rows": [2**31 - 16] * 3, "group_cols": [2**31 - 16] * 3}, "capacity|elements"),
    ({"group_rows": [16, 8, 16]}, "multiple of 16"),
]


def guarded_group(device, sizes):
    """x and poisoned outputs for a call with sizes like these."""
    x = cases.random_values((64, 32), cases.BFLOAT16, 0)
    options = {"direction": "col", "hadamard": "col"}
    valid = {k: [0, 0, 0] if isinstance(v, list) else v for k, v in sizes.items()}
    like = spec.quantize_grouped(x, "nvfp4", **options, **valid)
    buffers = poisoned(device, like, PAYLOAD + GROUP_FIELDS + SHARED_FIELDS, 0)
    return device.put(x), options | {"out": with_arrays(like, buffers)}, buffers


@pytest.mark.parametrize(("sizes", "message"), BAD_SIZES, ids=str)
def test_bad_sizes_on_the_host_are_an_error(device, sizes, message):
    x, options, buffers = guarded_group(device, sizes)
    with pytest.raises(ValueError, match=message):
        bq.quantize_grouped(x, "nvfp4", **options, **sizes)
    for buffer in buffers.values():
        buffer.assert_untouched()


@pytest.mark.parametrize(("sizes", "message"), BAD_SIZES, ids=str)
def test_bad_sizes_on_a_gpu_set_the_status(gpu, sizes, message):
    def call():
        x, options, buffers = guarded_group(gpu, sizes)
        moved = {k: gpu.put(np.array(v)) if isinstance(v, list) else v for k, v in sizes.items()}
        return bq.quantize_grouped(x, "nvfp4", **options, **moved), buffers

    for _, (g, buffers) in each_kernel(gpu, "quantize", call):
        assert buffers["status"].read() != 0
        for field in PAYLOAD:
            buffers[field].assert_untouched()
        for field in (*GROUP_FIELDS, "member_rows", "member_cols"):
            assert not buffers[field].read().any()
        with pytest.raises(ValueError, match=message):
            g[0]


@pytest.fixture
def dirty_memory(monkeypatch):
    """Arrays that a call does not ask to have zeroed start full of ones."""
    empty = Call.empty

    def dirty(call, shape, dtype, zeroed=False):
        array = empty(call, shape, dtype, zeroed)
        if not zeroed:
            array[...] = 1
        return array

    monkeypatch.setattr(Call, "empty", dirty)


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_per_row", "mxfp6_e2m3", "fp8_1x128"])
@pytest.mark.parametrize("rows", [[0, 0, 0], [3, 0, 130], [300, 0, 1]], ids=str)
@pytest.mark.parametrize(("cols", "layout"), [(70, "linear"), (72, "128x4")])
def test_a_false_noop_zeroes_the_spare_capacity(device, dirty_memory, recipe, rows, cols, layout):
    x = cases.random_values((301, cols), cases.BFLOAT16, 0)
    layout = "linear" if recipe == "fp8_1x128" else layout
    options = {"group_rows": rows, "scale_layout": layout, "direction": ("row", "transpose")}
    pair = spec.quantize_grouped(x, recipe, **options)

    def call():
        return bq.quantize_grouped(device.put(x), recipe, noop=False, **options)

    fused = bq.quantize_fused(lambda x: x, [device.put(x)], recipe, noop=False, **options)
    forced = [(kernel.name, results) for kernel, results in each_kernel(device, "quantize", call)]
    for how, results in [("fused", fused), *forced]:
        for got, want in zip(results, pair, strict=True):
            for field in PAYLOAD:
                if (expected := getattr(want, field)) is not None:
                    assert_same_bits(device.get(getattr(got, field)), expected, how)


@pytest.mark.parametrize("recipe", ["nvfp4", "nvfp4_per_row"])
def test_a_false_noop_zeroes_everything_after_bad_sizes(gpu, dirty_memory, recipe):
    x, rows = gpu.put(np.ones((64, 32), cases.BFLOAT16)), gpu.put(np.array([60, 60]))

    def call():
        return bq.quantize_grouped(x, recipe, group_rows=rows, noop=False)

    for kernel, g in each_kernel(gpu, "quantize", call):
        assert int(g.status) != 0
        assert not any(gpu.get(getattr(g, field)).any() for field in PAYLOAD), kernel.name


def test_noop_flag(device):
    sizes = {"group_rows": [16, 0, 32]}

    def call():
        x, options, buffers = guarded_group(device, sizes)
        bq.quantize_grouped(x, "nvfp4", noop=device.put(np.ones(1, np.float32)), **options, **sizes)
        return buffers

    for _, buffers in each_kernel(device, "quantize", call):
        for buffer in buffers.values():
            buffer.assert_untouched()


@pytest.mark.parametrize("layout", ["linear", "128x4"])
@pytest.mark.parametrize("shapes", [[(1, 129)] * 9, [(129, 1)] * 9, [(1, 1)] * 40], ids=len)
def test_buffers_hold_the_thinnest_members(device, layout, shapes):
    x = cases.random_values((sum(map(math.prod, shapes)),), cases.FLOAT16, 0)
    rows, cols = np.array(shapes).T
    options = {"direction": ("row", "transpose"), "scale_layout": layout}
    check_quantize_grouped(device, x, "nvfp4", group_rows=rows, group_cols=cols, **options)
