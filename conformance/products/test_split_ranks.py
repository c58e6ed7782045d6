"""Plans that split K, and the plans that the other tests may pass over."""

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from support.devices import assert_same_bits
from support.products.product_cases import BFLOAT16, FORMATS, PLANS, activations, runs_here, weights


@pytest.mark.parametrize("name", FORMATS)
def test_an_h100_refuses_only_the_largest_stages(name):
    rng = np.random.default_rng(0)
    x, q = activations(rng, (200, 256), BFLOAT16), weights(rng, 32, 256, name)
    refused = [plan for plan in PLANS if not runs_here(plan, x, q, card=bq.Card.H100)]
    assert all((plan.x_rows, plan.teams) == (128, 2) for plan in refused)


def test_a_plan_that_does_not_exist_is_not_blamed_on_shared_memory():
    rng = np.random.default_rng(0)
    x, q = activations(rng, (8, 64), BFLOAT16), weights(rng, 32, 64, "nvfp4")
    for plan in (bq.MatmulPlan(x_rows=24), bq.MatmulPlan(kernel="mma", cluster="split_k")):
        with pytest.raises(ValueError, match="no kernel for this card has the plan's"):
            bq.plan_for(bq.matmul, x, q, plan=plan, card=bq.Card.H100)


@pytest.mark.parametrize("teams", [1, 2])
def test_a_rank_with_no_segment_may_fall_behind(gpu, teams):
    """One block of a pair has a long dead row to fill, so the other runs far ahead."""
    rng = np.random.default_rng(0)
    x = activations(rng, (2, 128), BFLOAT16)
    g = spec.quantize_grouped(rng.standard_normal((1, 1 << 15, 128), np.float32), "mxfp4")
    there, packed = gpu.put(x), bq.prepack(g.to("cuda"))
    plan, counts = bq.MatmulPlan(kernel="wgmma", teams=teams, cluster="split_k"), [1]
    if not runs_here(plan, there, packed, group_rows=counts):
        pytest.skip("this GPU has no wgmma")
    results = [bq.matmul(there, packed, group_rows=counts, plan=plan) for _ in range(50)]
    want = spec.matmul(x, g, group_rows=counts, recipe="sm90")
    for y in results:
        assert_same_bits(gpu.get(y), want, repr(plan))
