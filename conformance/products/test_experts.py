"""Products with a matrix of weights for each member of x."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from support import strategies
from support.devices import Guarded, assert_same_bits
from support.products.product_cases import (
    BFLOAT16,
    FLOAT_TYPES,
    PLANS,
    activations,
    check_matmul,
    placed,
    runs_here,
)

member_rows = st.sampled_from([0, 0, 1, 1, 2, 7, 8, 9, 16, 17, 33, 70])


def experts(rng, count, n, k, recipe="nvfp4", direction="row", **options):
    """Each has another magnitude, and so another tensor scale."""
    w = rng.standard_normal((count, n, k), np.float32) * rng.uniform(0.1, 9, (count, 1, 1)).astype(
        np.float32
    )
    return spec.quantize_grouped(
        w if direction == "row" else w.swapaxes(1, 2), recipe, direction=direction, **options
    )


@given(
    st.data(),
    st.lists(member_rows, max_size=6),
    strategies.recipes,
    st.integers(0, 140),
    st.sampled_from([0, 5, 64, 200, 1100]),
    strategies.seeds,
)
def test_any_members(device, data, counts, recipe, n, k, seed):
    rng = np.random.default_rng(seed)
    layout = data.draw(st.sampled_from(strategies.scale_layouts(recipe)))
    g = experts(
        rng,
        len(counts),
        n,
        k,
        recipe,
        data.draw(st.sampled_from(["row", "col", "transpose"])),
        scale_layout=layout,
    )
    x = activations(
        rng, (sum(counts) + data.draw(member_rows), k), data.draw(st.sampled_from(FLOAT_TYPES))
    )
    if data.draw(st.booleans()):
        x = spec.quantize(x, "nvfp4")
    else:
        x[sum(counts) :] = np.nan
    bias = activations(rng, (len(counts), n), BFLOAT16) if data.draw(st.booleans()) else None
    cumulative = data.draw(st.booleans())
    group_rows = np.array(
        np.cumsum(counts) if cumulative else counts,
        data.draw(st.sampled_from([np.int32, np.int64])),
    )
    group_rows = group_rows.tolist() if data.draw(st.booleans()) else group_rows
    plans = data.draw(st.lists(st.sampled_from(PLANS), min_size=3, max_size=3))
    check_matmul(device, x, g, bias, group_rows=group_rows, cumulative=cumulative, plans=plans)


def test_more_members_than_the_grid_has_blocks(device):
    """A long run of empty members fills whole windows of the kernel's search."""
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 3, 700)
    counts[100:200], counts[300] = 0, 200
    x = activations(rng, (counts.sum() + 5, 1040), BFLOAT16)
    check_matmul(device, x, experts(rng, 700, 18, 1040), group_rows=counts, plans=PLANS)


@pytest.mark.parametrize(
    ("counts", "cumulative"),
    [
        ([4, -1, 4], False),
        ([4, 4, 3], False),
        ([4, 3, 8], True),
        ([1 << 32, 0, 0], False),
        ([1 << 62] * 3, False),
    ],
)
def test_counts_that_a_gpu_cannot_refuse_make_all_nan(gpu, counts, cumulative):
    rng = np.random.default_rng(0)
    x, packed = (
        gpu.put(activations(rng, (10, 64), BFLOAT16)),
        bq.prepack(placed(gpu, experts(rng, 3, 40, 64))),
    )
    options = {"group_rows": gpu.put(np.array(counts)), "cumulative": cumulative}
    for plan in (plan for plan in PLANS if runs_here(plan, x, packed, **options)):
        out = Guarded(gpu, (10, 40), BFLOAT16)
        bq.matmul(x, packed, out=out.array, plan=plan, **options)
        assert (out.read().view(np.uint16) == 0x7FFF).all()
    with pytest.raises(ValueError, match=r"group_rows|members"):
        bq.matmul(x, packed, group_rows=counts, cumulative=cumulative)


def test_a_replayed_graph_takes_new_counts(gpu):
    torch, rng = gpu.torch, np.random.default_rng(0)
    x, g = activations(rng, (64, 256), BFLOAT16), experts(rng, 8, 48, 256)
    there, packed, counts = gpu.put(x), bq.prepack(placed(gpu, g)), gpu.put(np.zeros(8, np.int32))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = bq.matmul(there, packed, group_rows=counts)
    for new in ([8] * 8, [0, 0, 64, 0, 0, 0, 0, 0], [1, 0, 3, 0, 0, 2, 1, 1], [0] * 8):
        counts.copy_(torch.tensor(new))
        graph.replay()
        want = spec.matmul(x, g, group_rows=new, recipe=bq.matmul_recipe(there))
        assert_same_bits(gpu.get(y), want, str(new))
