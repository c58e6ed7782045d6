"""The planner of `matmul`, which plans for a described card and needs no GPU."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant import Card, MatmulPlan
from blockquant.selftest.products import FORMATS, MATMUL_PLANS
from blockquant_spec.casts.geometry import Geometry
from support import cases, strategies

ADA = Card(89, False, 128, 99 << 10)
NO_KERNEL = "no kernel for this card has the plan's x_rows, weight_rows, teams and cluster"
CARDS = {"H100": Card.H100, "A100": Card.A100, "B200": Card.B200, "sm_89": ADA}
each_card = pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)

formats = st.sampled_from([*FORMATS, 32, 256]) | strategies.recipes
lengths = strategies.sizes | st.sampled_from([1024, 1025, 4096, 14336])


def unread_weights(name, outputs, inputs):
    """Planning reads no values, so these touch no memory. A number is an int4 group size."""
    if name == "int4" or isinstance(name, int):
        return spec.Int4Weights.empty((outputs, inputs), 128 if name == "int4" else name)
    geometry = Geometry(spec.recipe(name), outputs, inputs, "row")
    data = np.empty(geometry.data_shape, np.uint8)
    scales = np.empty(geometry.scales_shape, geometry.scales_dtype)
    tensor_scale = (
        np.ones(geometry.tensor_scale_shape, "f4") if geometry.recipe.tensor_rule else None
    )
    return spec.Quantized.of(geometry, (outputs, inputs), data, scales, tensor_scale)


def plan_of(card=Card.H100, name="nvfp4", shape=(16, 4096, 4096), dtype=cases.BFLOAT16, **options):
    m, n, k = shape
    x, w = np.empty((m, k), dtype), unread_weights(name, n, k)
    return bq.plan_for(bq.matmul, x, w, card=card, **options)


def check_plan(card, plan):
    """It is whole, and within the table of docs/matmul.md."""
    assert None not in dataclasses.astuple(plan)
    if plan.kernel == "mma":
        assert plan.x_rows in (8, 16, 32) and plan.cluster == "none"
        assert plan.weight_rows % 32 == 0 and plan.teams * plan.weight_rows <= 256
    elif plan.kernel == "skinny":
        assert card.capability == 90 and 1 <= plan.x_rows <= 8 and plan.cluster == "none"
        assert plan.weight_rows % 16 == 0 and plan.teams * plan.weight_rows <= 256
    else:
        assert card.capability == 90 and plan.teams * plan.weight_rows == 128
        assert plan in {p.replace(weight_rows=plan.weight_rows) for p in MATMUL_PLANS}


@each_card
@given(formats, st.tuples(lengths, lengths, lengths), strategies.dtypes)
def test_every_product_gets_a_plan_that_is_taken_back(card, name, shape, dtype):
    plan = plan_of(card, name, shape, dtype)
    check_plan(card, plan)
    assert plan_of(card, name, shape, dtype, plan=plan) == plan


@each_card
@given(strategies.recipes, st.integers(0, 9), lengths, strategies.sizes, st.booleans())
def test_experts_and_a_quantized_x_get_a_plan(card, recipe, experts, m, k, is_quantized):
    w = bq.quantize_grouped(np.zeros((experts, 40, k), cases.BFLOAT16), recipe)
    x = unread_weights("mxfp8", m, k) if is_quantized else np.empty((m, k), cases.FLOAT16)
    options = {"card": card, "group_rows": [m // max(experts, 1)] * experts}
    plan = bq.plan_for(bq.matmul, x, w, **options)
    check_plan(card, plan)
    assert plan.kernel != "skinny"
    assert bq.plan_for(bq.matmul, x, w, plan=plan, **options) == plan


partial_plans = st.builds(
    MatmulPlan,
    kernel=st.sampled_from([None, "mma", "wgmma", "skinny"]),
    x_rows=st.none() | st.sampled_from([1, 8, 16, 24, 32, 64, 128, 176, 256]),
    weight_rows=st.none() | st.sampled_from([16, 32, 48, 64, 128, 256]),
    teams=st.none() | st.sampled_from([1, 2, 3, 8]),
    cluster=st.none() | st.sampled_from(["none", "split_k", "multicast"]),
)


@each_card
@given(formats, st.tuples(lengths, lengths, lengths), partial_plans)
def test_a_wanted_plan_is_completed_or_refused_and_never_changed(card, name, shape, wanted):
    try:
        plan = plan_of(card, name, shape, plan=wanted)
    except ValueError as error:
        assert "plan" in str(error)
        return
    check_plan(card, plan)
    assert plan.replace(**{k: v for k, v in vars(wanted).items() if v is not None}) == plan


def test_only_hopper_gets_wgmma():
    large = (4096, 4096, 4096)
    kernels = {name: plan_of(card, shape=large).kernel for name, card in CARDS.items()}
    assert kernels == {"H100": "wgmma", "A100": "mma", "B200": "mma", "sm_89": "mma"}
    assert plan_of(dataclasses.replace(Card.H100, has_tma=False), shape=large).kernel == "mma"


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((1, 14336, 4096), "skinny"),
        ((4, 4096, 14336), "skinny"),
        ((16, 1024, 4096), "skinny"),
        ((16, 4096, 4096), "wgmma"),
        ((17, 64, 64), "wgmma"),
    ],
)
def test_few_rows_get_the_skinny_kernel_on_hopper(shape, kernel):
    assert plan_of(shape=shape).kernel == kernel
    assert plan_of(Card.A100, shape=shape).kernel == plan_of(Card.B200, shape=shape).kernel == "mma"


def test_the_skinny_kernel_names_its_limits():
    plan, limits = MatmulPlan(kernel="skinny"), "takes only one matrix .* at most 65535 rows"
    assert plan_of(shape=(65535, 16, 16), plan=plan).kernel == "skinny"
    with pytest.raises(ValueError, match=limits):
        plan_of(shape=(65536, 16, 16), plan=plan)
    x, w = np.ones((2, 32), np.float32), bq.quantize_grouped(np.ones((1, 16, 32), "f4"), "mxfp4")
    with pytest.raises(ValueError, match=limits):
        bq.plan_for(bq.matmul, x, w, group_rows=[2], card=Card.H100, plan=plan)


@pytest.mark.parametrize(
    ("card", "fields", "message"),
    [
        (Card.A100, {"kernel": "wgmma"}, "needs a card and a build for sm_90"),
        (Card.B200, {"kernel": "wgmma"}, "needs a card and a build for sm_90"),
        (Card.B200, {"kernel": "skinny"}, "needs a card and a build for sm_90"),
        (Card.H100, {"kernel": "skinny", "x_rows": 16}, NO_KERNEL),
        (Card.H100, {"kernel": "skinny", "cluster": "split_k"}, NO_KERNEL),
        (Card.H100, {"kernel": "skinny", "weight_rows": 48, "teams": 6}, NO_KERNEL),
        (Card.A100, {"cluster": "multicast"}, NO_KERNEL),
        (Card.H100, {"kernel": "mma", "cluster": "split_k"}, NO_KERNEL),
        (Card.H100, {"kernel": "mma", "x_rows": 64}, NO_KERNEL),
        (Card.H100, {"kernel": "mma", "weight_rows": 48}, NO_KERNEL),
        (Card.H100, {"weight_rows": 256, "teams": 2}, NO_KERNEL),
        (Card.H100, {"x_rows": 24}, NO_KERNEL),
        (Card.H100, {"x_rows": 176, "cluster": "split_k"}, NO_KERNEL),
        (Card.H100, {"teams": 2, "cluster": "multicast"}, NO_KERNEL),
        (ADA, {"x_rows": 32, "weight_rows": 32, "teams": 8}, "101376 bytes of shared memory"),
        (Card.H100, {"x_rows": 257}, "plan.x_rows is 257"),
        (Card.H100, {"weight_rows": 288}, "plan.weight_rows is 288"),
        (Card.H100, {"teams": 9}, "plan.teams is 9"),
        (Card.H100, {"teams": 0}, "teams is 0"),
        (Card.H100, {"kernel": "tiles"}, "kernel is 'tiles'"),
    ],
)
def test_a_bad_plan_is_refused(card, fields, message):
    with pytest.raises(ValueError, match=message):
        plan_of(card, plan=MatmulPlan(**fields))


@pytest.mark.parametrize(("card", "recipe"), [(Card.H100, "sm80"), (Card.A100, "sm90")])
def test_a_recipe_that_the_card_cannot_give_is_refused(card, recipe):
    with pytest.raises(
        bq.UnsupportedError, match=f'recipe is "{recipe}", but .* sm_{card.capability}'
    ):
        plan_of(card, recipe=recipe)
