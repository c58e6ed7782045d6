"""The direct and resident kernels, which take only the default recipes on aligned rows.

Random shapes and placements seldom reach them, so these tests draw from what they take.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant import Card, Plan
from support import cases, strategies
from support.devices import captured
from support.harness import assert_same_result, check_quantize, check_quantize_grouped

PAIR = ("row", "transpose")
each_direct_recipe = pytest.mark.parametrize(
    "name", ["mxfp8", "mxfp4", "nvfp4", "nvfp4:4over6", "nvfp4:4over6-mse-448"]
)
sixteen_bits = st.sampled_from([cases.BFLOAT16, cases.FLOAT16])
widths = st.integers(1, 50).map(lambda chunks: 8 * chunks)


def plan_of(shape, name, dtype=cases.BFLOAT16, card=Card.H100, **options):
    return bq.plan_for(bq.quantize, np.empty(shape, dtype), name, card=card, **options)


@pytest.mark.parametrize(
    ("shape", "name", "options", "kernel"),
    [
        ((128, 4096), "nvfp4", {}, "resident"),
        ((2048, 4096), "nvfp4", {"scale_layout": "128x4"}, "resident"),
        ((8192, 4096), "nvfp4", {}, "rows"),
        ((128, 4096), "nvfp4", {"amax": 1.0}, "rows"),
        ((128, 4080), "nvfp4", {}, "rows"),
        ((128, 4064), "nvfp4", {"scale_layout": "128x4"}, "rows"),
        ((128, 4096), "nvfp4:4over6", {}, "rows"),
        ((4096, 4096), "nvfp4:4over6", {}, "direct"),
        ((128, 4096), "nvfp4", {"hadamard": "row"}, "rows"),
        ((128, 4096), "nvfp4", {"plan": Plan(threads=256)}, "rows"),
        ((128, 4096), "nvfp4", {"direction": PAIR}, "direct"),
        ((128, 4096), "mxfp8", {"direction": ("row", "col")}, "direct"),
        ((32768, 4096), "mxfp8", {"direction": ("row", "col")}, "tiles"),
        ((128, 4096), "nvfp4", {"direction": "col"}, "tiles"),
        ((128, 4096), "nvfp4", {"direction": PAIR, "dtype": cases.FLOAT32}, "tiles"),
        ((128, 4096), "nvfp4", {"direction": PAIR, "plan": Plan(tma_load=False)}, "tiles"),
        ((128, 4096), "nvfp4_2d", {"direction": PAIR}, "tiles"),
    ],
    ids=str,
)
def test_the_planners_choice(shape, name, options, kernel):
    plan = plan_of(shape, name, **options)
    assert plan.kernel == kernel
    assert plan_of(shape, name, **options | {"plan": plan}) == plan


def test_a_reported_plan_still_serves_calls_of_other_sizes_and_recipes():
    rows, pair = plan_of((128, 4096), "nvfp4"), plan_of((128, 4096), "nvfp4", direction=PAIR)
    assert plan_of((2048, 4096), "nvfp4", plan=rows) == plan_of((2048, 4096), "nvfp4")
    assert plan_of((16384, 4096), "nvfp4", plan=rows).kernel == "rows"
    assert plan_of((128, 4096), "mxfp8", plan=rows).kernel == "rows"
    assert plan_of((128, 4096), "mxint8", direction=PAIR, plan=pair).kernel == "tiles"
    assert plan_of((128, 4096), "nvfp4", direction=PAIR, plan=pair.replace(tma_load=True)).tma_load
    x = np.empty((128, 4096), np.float16)
    fused = bq.plan_for(bq.quantize_fused, bq.ops.relu, [x], "nvfp4", plan=rows, card=Card.H100)
    assert fused.kernel == "rows"


def test_a_plan_for_a_call_that_they_do_not_take_is_refused():
    with pytest.raises(ValueError, match="direct, which takes only mxfp8"):
        plan_of((128, 128), "mxint8", plan=Plan(kernel="direct"))
    with pytest.raises(ValueError, match="resident, which takes only the row direction"):
        plan_of((128, 128), "mxfp8", plan=Plan(kernel="resident"))
    with pytest.raises(bq.UnsupportedError, match="shared memory holds"):
        plan_of((8192, 4096), "nvfp4", plan=Plan(kernel="resident"))
    x = np.empty((128, 128), np.float16)
    with pytest.raises(ValueError, match="is direct; for a transpose"):
        bq.plan_for(bq.transpose, x, plan=Plan(kernel="direct"), card=Card.H100)
    with pytest.raises(ValueError, match="is resident; for a fused call"):
        bq.plan_for(
            bq.quantize_fused,
            bq.ops.relu,
            [x],
            "nvfp4",
            plan=Plan(kernel="resident"),
            card=Card.H100,
        )


@each_direct_recipe
@given(st.data())
def test_direct_with_any_options(gpu, name, data):
    options = data.draw(strategies.options(spec.recipe(name)))
    shape = strategies.fit_to_hadamard(data.draw(strategies.sizes), data.draw(widths), options)
    dtype, seed, flavour = map(data.draw, (sixteen_bits, strategies.seeds, strategies.flavours))
    options |= {
        "gap": 8 * data.draw(st.integers(0, 2)),
        "out_offset": data.draw(strategies.offsets),
    }
    check_quantize(gpu, cases.random_values(shape, dtype, seed, flavour), name, **options)


@each_direct_recipe
@given(st.data())
def test_direct_with_any_stack_of_members(gpu, name, data):
    options = data.draw(strategies.options(spec.recipe(name)))
    heights = data.draw(st.lists(strategies.member_sizes, min_size=1, max_size=6))
    width = data.draw(widths)
    rows = [strategies.fit_to_hadamard(height, width, options)[0] for height in heights]
    shape = sum(rows) + data.draw(st.sampled_from([0, 130])), width - width % 16 or 16
    x = cases.random_values(shape, data.draw(sixteen_bits), data.draw(strategies.seeds))
    x[sum(rows) :] = np.inf
    check_quantize_grouped(gpu, x, name, group_rows=np.array(rows), **options)


@each_direct_recipe
@pytest.mark.parametrize("hadamard", [None, "transpose"])
def test_direct_on_more_tiles_than_multiprocessors(gpu, name, hadamard):
    """Only such a grid has both directions in one CTA. The CPU stands in for the slower spec."""
    x = cases.random_values((2000, 1288), cases.BFLOAT16, 0)
    rows = np.random.default_rng(0).multinomial(125, np.ones(1100) / 1100) * 16
    if not hadamard:
        rows = np.maximum(rows - np.arange(len(rows)) % 7, 0)
    for rounding in ("nearest", "stochastic")[: 1 if ":" in name else 2]:
        options = {"direction": PAIR, "hadamard": hadamard, "rounding": rounding}
        for function, sizes in ((bq.quantize, {}), (bq.quantize_grouped, {"group_rows": rows})):
            results = function(gpu.put(x), name, plan=Plan(kernel="direct"), **options, **sizes)
            for got, want in zip(results, function(x, name, **options, **sizes), strict=True):
                for pair in zip(got, want, strict=True) if sizes else [(got, want)]:
                    assert_same_result(gpu, *pair)


@each_direct_recipe
def test_a_transform_may_overflow_before_it_divides(gpu, name):
    x = np.zeros((32, 16), cases.BFLOAT16)
    x[:, :2] = np.exp2(np.linspace(124, 127.9, 32))[:, np.newaxis]
    options = {"amax": 3e38} if name.startswith("nvfp4") else {}
    check_quantize(gpu, x, name, hadamard="row", **options)


@given(st.data())
def test_resident_with_any_options(gpu, data):
    options = {
        "scale_layout": data.draw(st.sampled_from(strategies.scale_layouts(spec.recipe("nvfp4")))),
    }
    if data.draw(st.booleans()):
        options |= {"rounding": "stochastic", "seed": 5, "origin": (3, 4096)}
    shape = data.draw(strategies.sizes), 32 * data.draw(st.sampled_from([1, 3, 2, 4, 6, 12, 40]))
    dtype, seed, flavour = map(
        data.draw, (strategies.dtypes, strategies.seeds, strategies.flavours)
    )
    x = cases.random_values(shape, dtype, seed, flavour)
    check_quantize(gpu, x, "nvfp4", **options)


@pytest.mark.parametrize("dtype", [cases.BFLOAT16, cases.FLOAT32], ids=str)
def test_resident_at_the_most_that_fits(gpu, dtype):
    rows = 8192
    while plan_of((rows, 4096), "nvfp4", dtype, Card.of()).kernel != "resident":
        rows -= 16
    x = cases.random_values((rows, 4096), dtype, 0, "normal")
    x[-1, -1] = -77
    got = bq.quantize(gpu.put(x), "nvfp4")
    assert bq.last_kernel() == "quantize_cuda_resident"
    assert_same_result(gpu, got, bq.quantize(x, "nvfp4"))


def test_resident_forgets_the_last_amax_in_graphs_that_run_at_once(gpu):
    torch = gpu.torch
    xs = [cases.random_values((700, 1024), cases.BFLOAT16, seed, "normal") for seed in range(2)]
    sources = [gpu.put(x) * 1024 for x in xs]
    runs = [
        captured(torch, lambda source=source: bq.quantize(source, "nvfp4")) for source in sources
    ]
    streams = [torch.cuda.Stream() for _ in xs]
    torch.cuda.synchronize()
    for _ in range(10):
        for stream, source, (graph, _) in zip(streams, sources, runs, strict=True):
            with torch.cuda.stream(stream):
                source /= 2
                graph.replay()
    torch.cuda.synchronize()
    for x, (_, q) in zip(xs, runs, strict=True):
        assert_same_result(gpu, q, spec.quantize(x, "nvfp4"))
