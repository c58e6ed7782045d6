"""quantize_fused, on every kernel."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops
from blockquant_spec.fusion.fused import column_sums
from support import cases, fusion_cases, strategies
from support.devices import Host, assert_same_bits
from support.fusion_cases import check_quantize_fused, for_examples, poisoned_like
from support.harness import assert_same_result

PAIR = ("row", "transpose")
BOTH = {"unquantized": True, "dbias": True}


def normal(*shape, dtype=cases.BFLOAT16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def bias_relu(x, b):
    return ops.relu(x + b)


def gelu_backward(grad, x):
    return grad * ops.dgelu(x)


def test_the_spec_quantizes_the_rounded_value_and_sums_the_unrounded_one():
    x, b = normal(1, 64), normal(64, seed=1)
    exact = np.maximum(x.astype(np.float32) + b.astype(np.float32), 0)
    q = spec.quantize_fused(bias_relu, (x, b), "nvfp4", **BOTH)
    assert_same_bits(q.unquantized, exact.astype(x.dtype), "unquantized")
    assert_same_result(Host(), q, spec.quantize(q.unquantized, "nvfp4"))
    assert_same_bits(q.dbias, exact[0], "dbias")
    assert (q.dbias != q.unquantized[0]).any()
    plain = spec.quantize_fused(bias_relu, (x, b), "nvfp4")
    assert plain.unquantized is plain.dbias is None


@pytest.mark.parametrize(
    ("ones", "total"),
    [
        ((16, 32), 0),  # in the large value's own partial sum, each is lost
        ((1, 17), 2),  # in another, they meet first
        ((1, 2), 0),  # partial sums are added one by one
        ((128, 129), 2),  # a band is summed before it meets the others
        ((128, 256), 0),  # and bands are added one by one
    ],
)
def test_the_order_of_dbias(ones, total):
    column = np.zeros((300, 1), np.float32)
    column[0], column[list(ones)] = 2**24, 1
    assert column_sums(column)[0] == 2**24 + total


def test_sums_start_from_positive_zero():
    assert column_sums(np.full((3, 1), -0.0, np.float32)).view("u4") == 0


def test_any_program_shape_and_options(device):
    run = for_examples(device, 300, 16)
    run(lambda data: fusion_cases.check_a_random_fused_quantization(device, data))


@pytest.mark.parametrize("case", strategies.GROUP_KINDS)
def test_any_program_on_groups(device, case):
    @for_examples(device, 40, 2)
    def check(data):
        fusion_cases.check_a_fused_group(device, data, data.draw(strategies.groups(case)))


def test_every_recipe(device):
    inputs = normal(150, 200), normal(200, seed=1)
    # On a GPU, each recipe is a compile.
    for recipe in cases.DISTINCT_RECIPES[:: 6 if device.name == "cuda" else 1]:
        check_quantize_fused(device, bias_relu, inputs, recipe, direction=PAIR, **BOTH)


@pytest.mark.parametrize("shape", [(512, 2304), (700, 1100)])
def test_the_usual_fusions_on_many_tiles(device, shape):
    x, grad, b = normal(*shape), normal(*shape, seed=1), normal(shape[1], seed=2)
    options = {"scale_layout": "128x4", "threads": 3}
    check_quantize_fused(device, bias_relu, (x, b), "nvfp4", **options)
    check_quantize_fused(device, ops.swiglu, (x,), "mxfp8", **options)
    options |= {"direction": ("row", "col"), "dbias": True}
    check_quantize_fused(device, gelu_backward, (grad, x), "mxfp8", **options)


def test_dbias_does_not_depend_on_the_recipe_or_the_threads(device):
    x = normal(1500, 270, dtype=np.float32)
    sizes = {"group_rows": np.array([129, 0, 1000, 127, 200], np.int32)}
    for recipe, threads, groups in [("mxfp8", 1, {}), ("fp8_128x128", 5, {}), ("nvfp4", 2, sizes)]:
        check_quantize_fused(device, ops.neg, (x,), recipe, dbias=True, threads=threads, **groups)


def test_packed_members_of_a_broadcast(device):
    inputs = normal(50, 48), normal(48, seed=1)
    sizes = {"group_rows": np.array([7, 0, 40]), "group_cols": 32}
    check_quantize_fused(device, bias_relu, inputs, "mxfp4", **sizes, **BOTH)


def test_a_scalar_on_the_device_is_read_by_the_kernel(device):
    x = normal(40, 64)
    check_quantize_fused(
        device, lambda x, k: x * k, (x, np.array(1.1, np.float32)), "mxfp8", **BOTH
    )


@pytest.mark.parametrize("groups", [{}, {"group_rows": [30, 9]}], ids=["one", "grouped"])
def test_new_results_and_calls_that_write_nothing(device, groups):
    x, options = normal(40, 64), {"direction": PAIR, **BOTH, **groups}
    wanted = spec.quantize_fused(ops.silu, x, "nvfp4", **options)
    first, second = bq.quantize_fused(ops.silu, device.put(x), "nvfp4", **options)
    assert type(first) is type(wanted[0])
    for field in BOTH:
        assert getattr(first, field) is getattr(second, field)
        assert_same_bits(device.get(getattr(first, field)), getattr(wanted[0], field), field)
    for skip in ({"prepare": True}, {"noop": device.put(np.ones((), np.int32))}):
        out, buffers = poisoned_like(device, wanted)
        bq.quantize_fused(ops.silu, device.put(x), "nvfp4", out=out, **skip, **options)
        for buffer in (*buffers[0].values(), *buffers[1].values()):
            buffer.assert_untouched()


@pytest.mark.parametrize("layout", ["8x4", "amd"])
@pytest.mark.parametrize("groups", [{}, {"group_rows": [130, 0, 9, 140]}], ids=["one", "grouped"])
def test_the_rarer_scale_layouts(device, layout, groups):
    options = {"scale_layout": layout, "direction": PAIR, **BOTH, **groups}
    check_quantize_fused(device, ops.gelu, (normal(290, 160),), "mxfp4", **options)


def test_the_longest_program_with_the_most_inputs_and_live_values(device):
    def widest(*arguments):
        total = -arguments[0]
        for a, b in zip(arguments[:12], arguments[12:], strict=True):
            total = ops.fma(a, b, total)
        for k in range(30):
            total = ops.fma(total, 1 + k / 64, k + 2)
        return -total

    assert len(spec.trace(widest, 24).instructions) == 128
    inputs = [*(normal(33, 70, seed=seed) for seed in range(8)), *np.linspace(-1, 1, 16).tolist()]
    check_quantize_fused(device, widest, inputs, "mxfp8", **BOTH)


@pytest.mark.parametrize("package", [bq, spec])
def test_dbias_is_refused_when_widths_vary(package):
    x = normal(32, 64)
    for sizes in ({"group_cols": [32, 32]}, {"group_rows": 16, "group_cols": [32, 16]}):
        with pytest.raises(ValueError, match="dbias needs members of one width"):
            package.quantize_fused(ops.relu, x, "mxfp8", dbias=True, **sizes)


def test_out_must_have_the_same_extra_results():
    x = normal(32, 64)
    with_sums = bq.quantize_fused(ops.relu, x, "mxfp8", dbias=True)
    with pytest.raises(ValueError, match="not from a call with dbias=False"):
        bq.quantize_fused(ops.relu, x, "mxfp8", out=with_sums)
    with pytest.raises(ValueError, match="not from a call with unquantized=True"):
        bq.quantize_fused(ops.relu, x, "mxfp8", out=with_sums, **BOTH)
    q = bq.quantize_fused(ops.relu, x, "mxfp8", unquantized=True)
    with pytest.raises(ValueError, match="result overlaps input 0"):
        bq.quantize_fused(ops.relu, q.unquantized, "mxfp8", unquantized=True, out=q)
