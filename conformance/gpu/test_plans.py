"""The planners, which plan for a described card and need no GPU."""

import dataclasses
import math
import pickle
import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
from blockquant import Card, Plan, ops
from support.cases import BFLOAT16, FLOAT32

LARGE = (8192, 7168)
SMALL_CARD = Card(86, False, 20, 48 << 10)


def aligned_empty(shape, dtype):
    """Planning reads no values, so this touches no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 16, np.uint8)
    return memory[-memory.ctypes.data % 16 :][:size].view(dtype).reshape(shape)


def plan_of_transpose(shape=LARGE, dtype=BFLOAT16, axes=None, card=Card.H100, **fields):
    x = aligned_empty(shape, dtype)
    return bq.plan_for(bq.transpose, x, axes, card=card, plan=Plan(**fields))


def plan_of_quantize(recipe="mxfp8", shape=LARGE, card=Card.H100, plan=None, **options):
    x = aligned_empty(shape, BFLOAT16)
    return bq.plan_for(bq.quantize, x, recipe, card=card, plan=plan, **options)


def plan_of_fused(count=1, dtype=BFLOAT16, **options):
    inputs = [aligned_empty(LARGE, dtype) for _ in range(count)]
    return bq.plan_for(
        bq.quantize_fused, lambda *xs: sum(xs), inputs, "mxfp8", card=Card.H100, **options
    )


def test_a_plan_is_a_value():
    plan = plan_of_transpose()
    assert eval(repr(plan)) == plan == pickle.loads(pickle.dumps(plan))
    assert len({plan, plan_of_transpose()}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.threads = 64
    for field in dataclasses.fields(Plan):
        assert getattr(plan, field.name) is not None
        assert plan.replace(**{field.name: None}) != plan


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_an_aligned_transpose_uses_tma_where_the_card_has_it(size):
    for card in (Card.H100, Card.B200, Card.A100):
        plan = plan_of_transpose(dtype=f"u{size}", card=card)
        assert (plan.kernel, plan.tma_load, plan.vector_bytes) == ("tiles", card.has_tma, 16)


@pytest.mark.parametrize(
    ("shape", "axes", "kernel", "tma_load"),
    [
        ((4095, 4097), None, "tiles", False),
        ((4095, 4096), None, "tiles", True),
        ((16, 64, 128), (1, 0, 2), "gather", False),
        ((4096, 3), None, "gather", False),
        ((0, 64), None, "gather", False),
        ((2, 3, 16, 2, 3, 32), (4, 1, 5, 3, 0, 2), "tiles", False),
        ((2, 3, 16, 2, 3, 32), (3, 4, 5, 0, 1, 2), "tiles", True),  # two axes, once merged
    ],
)
def test_shapes_choose_the_kernel(shape, axes, kernel, tma_load):
    plan = plan_of_transpose(shape, axes=axes)
    assert (plan.kernel, plan.tma_load) == (kernel, tma_load)


def test_a_misaligned_address_rules_tma_out():
    x = aligned_empty((64 * 64 + 1,), BFLOAT16)[1:].reshape(64, 64)
    assert not bq.plan_for(bq.transpose, x, card=Card.H100).tma_load


def test_tiles_shrink_for_more_inputs_smaller_cards_and_smaller_arrays():
    def area(plan):
        return plan.tile_rows * plan.tile_cols

    inputs = [aligned_empty(LARGE, BFLOAT16) for _ in range(8)]
    many = bq.plan_for(bq.transpose_fused, lambda *xs: sum(xs), inputs, card=Card.H100)
    for smaller in (many, plan_of_transpose(card=SMALL_CARD), plan_of_transpose((512, 512))):
        assert area(smaller) < area(plan_of_transpose())


@given(
    st.lists(st.sampled_from([1, 2, 7, 16, 48, 129, 1024, 5000]), min_size=1, max_size=6).filter(
        lambda shape: math.prod(shape) < 1 << 26
    ),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([Card.H100, Card.A100, SMALL_CARD]),
    st.sampled_from([None, "tiles", "gather"]),
    st.randoms(),
)
def test_a_derived_plan_is_consistent_and_is_accepted_back(shape, size, card, kernel, random):
    call = (shape, f"u{size}", random.sample(range(len(shape)), len(shape)), card)
    plan = plan_of_transpose(*call, kernel=kernel)
    assert plan_of_transpose(*call, **dataclasses.asdict(plan)) == plan
    if plan.kernel == "tiles":
        tile_bytes = plan.tile_rows * plan.tile_cols * size
        assert plan.threads * plan.chunks_per_thread * 16 == tile_bytes < card.shared_per_block


def test_the_planner_fills_in_around_an_override():
    plan = plan_of_transpose(tile_rows=256, chunks_per_thread=32, tma_load=False, tma_store=True)
    assert plan == Plan(
        kernel="tiles",
        tile_rows=256,
        tile_cols=128,
        threads=128,
        chunks_per_thread=32,
        vector_bytes=16,
        tma_load=False,
        tma_store=True,
    )
    assert not plan_of_transpose(vector_bytes=2).tma_load
    assert plan_of_transpose((4096, 3), tile_rows=64).kernel == "tiles"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"kernel": "rows"}, "expected tiles or gather"),
        (
            {"tile_rows": 96},
            "tile_rows is 96; for this call expected a power of two from 64 to 256",
        ),
        ({"tile_cols": 32}, "tile_cols is 32"),
        ({"tile_rows": 512}, "tile_rows is 512"),
        ({"threads": 32}, "threads is 32"),
        (
            {"threads": 128, "chunks_per_thread": 8},
            "chunks_per_thread is 8; for this call expected 16",
        ),
        ({"chunks_per_thread": 1}, "chunks_per_thread is 1"),
        ({"vector_bytes": 8}, "expected 16, or the element's 2"),
        ({"vector_bytes": 2, "tma_load": True}, "vector_bytes is not 16"),
        ({"kernel": "gather", "tile_rows": 64}, "no such setting"),
        ({"kernel": "gather", "tma_load": True}, "only the tile kernel uses TMA"),
        ({"dtype": FLOAT32, "tile_rows": 256, "tile_cols": 256}, "bytes of shared memory"),
        ({"card": Card.A100, "tma_store": True}, "has no TMA"),
        ({"shape": (64, 63), "tma_load": True}, "multiples of 16"),
        ({"shape": (63, 64), "tma_store": True}, "the output's rows"),
        ({"card": Card(70, False, 80, 96 << 10)}, "card.capability is 70"),
        ({"card": Card(80, True, 80, 96 << 10)}, "card.has_tma is 1"),
    ],
    ids=str,
)
def test_an_invalid_plan_is_refused(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        plan_of_transpose(**call)


@pytest.mark.parametrize(
    "fields",
    [{"kernel": "tile"}, {"threads": 0}, {"threads": 1 << 31}, {"threads": 64.0}, {"tma_load": 1}],
)
def test_a_field_of_the_wrong_kind_is_refused(fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields))):
        Plan(**fields)


def test_plans_of_quantization():
    assert plan_of_quantize().kernel == "rows"
    assert plan_of_quantize("nvfp4_2d").kernel == "tiles"
    assert plan_of_quantize(direction=("row", "col")).kernel == "direct"
    pair = plan_of_quantize(direction=("row", "col"), plan=Plan(kernel="tiles"))
    assert (pair.kernel, pair.tma_load, pair.tma_store) == ("tiles", True, True)
    assert plan_of_quantize(plan=pair) == pair == plan_of_quantize(plan=Plan(tma_load=True))
    assert not plan_of_quantize(plan=pair.replace(tma_load=False)).tma_load
    assert not plan_of_quantize("mxfp6_e2m3", direction="col").tma_store
    with pytest.raises(ValueError, match="only the row direction"):
        plan_of_quantize(direction="col", plan=Plan(kernel="rows"))
    with pytest.raises(ValueError, match="x's rows are not at multiples of 16"):
        plan_of_quantize(shape=(64, 63), plan=Plan(tma_load=True))

    x = aligned_empty((32768, 4096), BFLOAT16)  # A smaller group would get the direct kernel.
    grouped = bq.plan_for(bq.quantize_grouped, x, "mxfp8", group_rows=[5, 99], card=Card.H100)
    assert (grouped.kernel, grouped.tma_load, grouped.tma_store) == ("tiles", True, False)


def test_plans_of_fused_quantization():
    assert plan_of_fused().kernel == "rows"
    assert plan_of_fused(dbias=True) == plan_of_fused(plan=Plan(tma_load=True))
    assert plan_of_fused(8, FLOAT32).chunks_per_thread < plan_of_fused().chunks_per_thread
    with pytest.raises(ValueError, match="with no dbias"):
        plan_of_fused(dbias=True, plan=Plan(kernel="rows"))
    for switch in (True, False):
        plan = plan_of_fused(3, dbias=True, plan=Plan(tma_load=switch))
        assert (plan.kernel, plan.tma_load) == ("tiles", switch)
    with pytest.raises(ValueError, match="no input is of the result's size"):
        plan_of_fused(plan=Plan(tma_load=True, vector_bytes=2))
    with pytest.raises(ValueError, match="packed members"):
        plan_of_fused(plan=Plan(tma_load=True), group_rows=[1], group_cols=16)


def test_a_fused_call_that_a_cards_shared_memory_cannot_hold_is_refused():
    x, ada = aligned_empty(LARGE, FLOAT32), Card(89, False, 128, 99 << 10)
    plan = partial(bq.plan_for, bq.quantize_fused, ops.relu, [x], dbias=True)
    many_scales = bq.recipe("fp8_1x128").replace(block=16)
    assert plan("fp8_1x128", card=ada).kernel == plan(many_scales, card=Card.A100).kernel == "tiles"
    with pytest.raises(bq.UnsupportedError, match="shared memory does not hold a tile"):
        plan(many_scales, card=ada)


def test_planning_runs_nothing_and_then_calls_run_again():
    x, out = np.ones((64, 64), np.float32), np.zeros((64, 64), np.float32)
    bq.plan_for(bq.transpose, x, out=out, card=Card.H100)
    with pytest.raises(ValueError, match="has no plan"):
        bq.plan_for(bq.amax, x, out=out[0, :1], card=Card.H100)
    assert not out.any()
    assert bq.amax(x) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x, plan: bq.quantize(x, "mxfp8", plan=plan),
        lambda x, plan: bq.quantize_grouped(x, "mxfp8", group_rows=[1, 1], plan=plan),
        lambda x, plan: bq.quantize_fused(ops.relu, [x], "mxfp8", plan=plan),
        lambda x, plan: bq.transpose(x, plan=plan),
        lambda x, plan: bq.transpose_fused(ops.relu, [x], plan=plan),
    ],
)
def test_a_cpu_takes_no_plan(call):
    x = np.ones((2, 32), np.float32)
    with pytest.raises(ValueError, match="plan"):
        call(x, Plan())
    with pytest.raises(TypeError, match="plan is a dict"):
        call(x, {"threads": 64})


def test_the_card_of_a_gpu(gpu):
    card, properties = Card.of(), gpu.torch.cuda.get_device_properties(0)
    assert card.capability == 10 * properties.major + properties.minor
    assert card.multiprocessors == properties.multi_processor_count
    x = gpu.put(np.ones((64, 64), np.float32))
    assert bq.plan_for(bq.transpose, x) == bq.plan_for(bq.transpose, x, card=card)
