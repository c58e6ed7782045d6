"""The kernels of the recipes that try several scales, or that give each line a tensor scale."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops
from support import cases, strategies
from support.devices import assert_same_bits
from support.harness import (
    assert_same_result,
    check_along_both_axes,
    check_dequantize,
    check_quantize,
    check_quantize_grouped,
    each_kernel,
)

SEARCHES = ["nvfp4:search", "mxfp4:search"]
PER_LINE = ["nvfp4_per_row", "nvfp4_per_row:4over6"]
PAIR = ("row", "transpose")

searches = st.one_of(
    st.sampled_from(SEARCHES).map(spec.recipe),
    st.builds(
        lambda name, **fields: spec.recipe(name).replace(**fields),
        st.sampled_from([n for n, r in spec.RECIPES.items() if r.element == spec.E2M1]).filter(
            lambda name: "4over6" not in name
        ),
        candidates=st.sampled_from(["-4..1", "-9..6"]),
        norm=st.sampled_from(["squared", "absolute"]),
    ),
)


def importance_of(shape, seed=0, binades=6):
    """Weights of many sizes, with single zeros and with whole blocks of them."""
    rng = np.random.default_rng(seed)
    weights = 2.0 ** rng.uniform(-binades, binades, shape) * (rng.random(shape) > 0.1)
    weights[..., 64:96] = 0
    return weights.astype(np.float32)


@given(st.data())
@settings(max_examples=max(settings().max_examples // 3, 1))
def test_any_weighted_search(device, data):
    recipe = data.draw(searches)
    options = data.draw(strategies.options(recipe))
    rows, cols = strategies.fit_to_hadamard(*data.draw(st.tuples(*[strategies.sizes] * 2)), options)
    dtype, seed = data.draw(strategies.dtypes), data.draw(strategies.seeds)
    x = cases.random_values((rows, cols), dtype, seed, data.draw(strategies.flavours))
    weights = tuple(
        importance_of(cols if direction == "row" else rows, seed, binades=(6, 127)[seed % 2])
        for direction in strategies.as_tuple(options["direction"])
    )
    importance = weights if len(weights) == 2 else weights[0]
    check_quantize(device, x, recipe, importance=importance, **options)


@pytest.mark.parametrize("recipe", SEARCHES)
def test_a_search_across_many_tiles_and_threads(device, recipe):
    x = cases.random_values((70, 4500), cases.BFLOAT16, 0)
    check_along_both_axes(device, x, recipe, importance=importance_of(4500), threads=3)


@pytest.mark.parametrize("recipe", SEARCHES)
@pytest.mark.parametrize(
    ("shape", "options", "importance"),
    [
        ((3, 40, 200), {}, (200,)),
        ((3, 40, 200), {}, (3, 200)),
        ((3, 140, 24), {"direction": "transpose"}, (3, 140)),
        ((200, 136), {"group_rows": [70, 0, 129]}, (3, 136)),
        ((200, 136), {"group_rows": [70, 0, 129], "direction": "col"}, (200,)),
        ((24, 300), {"group_cols": [7, 150, 0, 131]}, (300,)),
        ((5000,), {"group_rows": [9, 20], "group_cols": 130}, (2, 130)),
    ],
)
def test_the_importance_of_a_groups_members(device, recipe, shape, options, importance):
    x = cases.random_values(shape, cases.BFLOAT16, 1)
    check_quantize_grouped(device, x, recipe, importance=importance_of(importance), **options)


@pytest.mark.parametrize("name", ["nvfp4:4over6", "nvfp4:4over6-mse-448", "nvfp4_2d:4over6"])
@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_four_over_six_where_rounding_errors_decide(device, name, dtype):
    """Multiples of 1/12 of the amax leave both candidates with equal errors but for rounding."""
    rng = np.random.default_rng(2)
    steps = rng.choice([0, 1.5, 3, 3.5, 6, 6, 9, 12], (128, 16, 16), p=[0.5, *[0.5 / 7] * 7])
    steps[..., 0] = 12
    x = (steps * 2.0 ** rng.integers(-8, 1, (128, 16, 1))).reshape(128, 256)
    for size in (1.0, 0.37) if dtype == cases.FLOAT16 else (1.0, 0.37, 1e-20, 3e31, 2.5e37):
        check_along_both_axes(device, (x * size).astype(dtype), name)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 1.0) for name in ("nvfp4:4over6", "nvfp4_2d:4over6", "nvfp4_per_row:4over6")),
        *(("nvfp4:4over6-mse-448", 2.0**exponent) for exponent in (-70, -32, 0, 47, 70)),
    ],
)
def test_four_over_six_on_enough_blocks_for_near_ties(gpu, name, size):
    """A GPU divides by two products where it can. The CPU, which the spec checks, never does."""
    torch = gpu.torch
    x = size * torch.randn(4096, 4096, generator=torch.Generator().manual_seed(0))
    for direction in ("row", "transpose"):
        got, want = (bq.quantize(each, name, direction=direction) for each in (x.cuda(), x))
        assert torch.equal(got.scales.cpu(), want.scales)
        assert torch.equal(got.data.cpu(), want.data)


@pytest.mark.parametrize("recipe", PER_LINE)
@pytest.mark.parametrize("length", [0, 1, 1024, 1040, 3000, 4096, 7168, 8192, 8208, 20000])
def test_a_lines_amax_is_found_wherever_it_is(device, recipe, length):
    x = cases.random_values((11, length), cases.BFLOAT16, 3, "normal")
    if length:
        x[np.arange(11), np.linspace(0, length - 1, 11).astype(int)] = np.arange(11) * 5 + 9
    check_along_both_axes(device, x, recipe, scale_layout="128x4", threads=3)
    check_quantize(device, x, recipe, out_offset=1 if device.name == "cpu" else 4, threads=3)


@pytest.mark.parametrize("recipe", PER_LINE)
@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
def test_decoding_with_each_lines_own_scale(device, recipe, direction):
    x = cases.random_values((264, 400), cases.FLOAT32, 4)
    check_dequantize(device, spec.quantize(x, recipe, direction=direction), cases.BFLOAT16)
    for sizes in ({"group_rows": [130, 0, 99]}, {"group_cols": [3, 260]}):
        group = spec.quantize_grouped(x, recipe, direction=direction, **sizes)
        check_dequantize(device, group, cases.FLOAT32)


def test_packed_members_with_as_many_lines_each(device):
    x = cases.random_values((9000,), cases.BFLOAT16, 5)
    check_quantize_grouped(device, x, "nvfp4_per_row", group_rows=20, group_cols=[130, 0, 300])
    with pytest.raises(ValueError, match="packed members must all have as many lines"):
        bq.quantize_grouped(device.put(x), "nvfp4_per_row", group_rows=[20, 9], group_cols=30)


@pytest.mark.parametrize("direction", ["row", PAIR])
def test_noop_leaves_the_lines_amaxes_alone(device, direction):
    x = cases.random_values((40, 64), cases.BFLOAT16, 6)
    out = bq.quantize(device.put(x), "nvfp4_per_row", direction=direction)
    bq.quantize(device.put(x + x), "nvfp4_per_row", direction=direction, noop=True, out=out)
    wanted = spec.quantize(x, "nvfp4_per_row", direction=direction)
    for got, want in zip(*map(strategies.as_tuple, (out, wanted)), strict=True):
        assert_same_result(device, got, want)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("nvfp4_per_row", {}),
        ("nvfp4_per_row:4over6", {"direction": PAIR}),
        ("nvfp4:4over6", {}),
        ("nvfp4:search", {"importance": importance_of(272)}),
        ("mxfp4:search", {"direction": PAIR, "importance": (importance_of(272), None)}),
    ],
)
def test_fused_calls(device, recipe, options):
    inputs = [cases.random_values(shape, cases.BFLOAT16, 7) for shape in ((150, 272), (272,))]

    def function(x, bias):
        return ops.relu(x + bias)

    def call():
        return bq.quantize_fused(function, [*map(device.put, inputs)], recipe, **options)

    wanted = strategies.as_tuple(spec.quantize_fused(function, inputs, recipe, **options))
    for _, results in each_kernel(device, "quantize_fused", call, plans=()):
        for got, want in zip(strategies.as_tuple(results), wanted, strict=True):
            assert_same_result(device, got, want)


@pytest.mark.parametrize("weight", [-1e-30, np.nan, np.inf])
def test_a_bad_weight_is_refused_before_anything_is_written(device, weight):
    x, importance = device.put(np.ones((2, 40), np.float32)), np.ones(40, np.float32)
    weights = device.put(importance)
    out = bq.quantize(x + x, "nvfp4:search", importance=weights)
    for _ in range(3):  # A repeated call is checked too.
        bq.quantize(x, "nvfp4:search", importance=weights, out=out)
    before = device.get(out.tensor_scale).copy()
    weights[37] = weight
    with pytest.raises(ValueError, match=r"importance\[37\] is"):
        bq.quantize(x + x, "nvfp4:search", importance=weights, out=out)
    assert_same_bits(device.get(out.tensor_scale), before, "tensor_scale")


def test_a_captured_search_reads_its_importance_when_it_is_replayed(gpu):
    import torch

    x = cases.random_values((64, 256), cases.BFLOAT16, 8)
    source, weights = gpu.put(x), gpu.put(np.ones(256, np.float32))
    out, graph = bq.quantize(source, "nvfp4:search"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bq.quantize(source, "nvfp4:search", importance=weights, out=out)
    importance = importance_of(256)
    weights.copy_(gpu.put(importance))
    importance[:3], weights[:3] = 0, torch.tensor([-1, np.nan, np.inf])
    graph.replay()
    assert_same_result(gpu, out, spec.quantize(x, "nvfp4:search", importance=importance))
