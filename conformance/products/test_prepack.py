"""Prepacking loses nothing, and adds little."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from support import strategies
from support.devices import assert_same_bits
from support.harness import GROUP_FIELDS, PAYLOAD, SHARED_FIELDS
from support.products.product_cases import FLAVOURS, FORMATS, block_scaled, int4, placed, weights

directions = st.sampled_from(["row", "col", "transpose"])


def assert_unpacks_to(packed, q, fields):
    back = packed.unpack()
    assert (type(back), back.shape, back.device) == (type(q), q.shape, packed.device)
    assert getattr(back, "geometry", None) == getattr(q, "geometry", None)
    for field in fields:
        if getattr(q, field) is not None:
            assert_same_bits(getattr(back.to("cpu"), field), getattr(q, field), f"{q!r}, {field}")


@given(
    st.data(),
    strategies.recipes,
    strategies.sizes,
    strategies.sizes,
    strategies.seeds,
    st.sampled_from(FLAVOURS),
    directions,
    strategies.offsets,
)
def test_any_quantized_comes_back(
    device, data, recipe, lines, length, seed, flavour, direction, offset
):
    layout = data.draw(st.sampled_from(strategies.scale_layouts(recipe)))
    q = block_scaled(np.random.default_rng(seed), lines, length, recipe, flavour, direction, layout)
    assert_unpacks_to(bq.prepack(placed(device, q, offset)), q, PAYLOAD)


@given(
    strategies.sizes,
    strategies.sizes,
    strategies.seeds,
    st.sampled_from(FLAVOURS),
    st.sampled_from([32, 64, 128, 256]),
)
def test_any_int4_comes_back(device, lines, length, seed, flavour, group_size):
    q = int4(np.random.default_rng(seed), lines, length, flavour, group_size)
    assert_unpacks_to(bq.prepack(placed(device, q)), q, ("data", "scales", "zeros"))


@given(
    st.data(),
    strategies.recipes,
    st.integers(0, 4),
    st.integers(0, 40),
    st.integers(0, 150),
    directions,
)
def test_any_experts_come_back(device, data, recipe, experts, rows, cols, direction):
    layout = data.draw(st.sampled_from(strategies.scale_layouts(recipe)))
    w = np.random.default_rng(0).standard_normal((experts, rows, cols), np.float32)
    g = spec.quantize_grouped(w, recipe, direction=direction, scale_layout=layout)
    assert_unpacks_to(bq.prepack(placed(device, g)), g, PAYLOAD + GROUP_FIELDS + SHARED_FIELDS)


@pytest.mark.parametrize("name", [*FORMATS, "fp8_1x128", 32, 256])
def test_aligned_weights_grow_by_under_three_percent(device, name):
    rng = np.random.default_rng(0)
    q = (
        int4(rng, 128, 1024, group_size=name)
        if isinstance(name, int)
        else weights(rng, 128, 1024, name)
    )
    assert q.nbytes <= bq.prepack(placed(device, q)).nbytes <= 1.03 * q.nbytes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_copy_is_packed_again(device, duplicate):
    q = weights(np.random.default_rng(0), 20, 70, "nvfp4")
    packed = duplicate(bq.prepack(q.to(device.name)))
    assert (packed.shape, packed.recipe) == ((20, 70), q.recipe)
    assert_unpacks_to(packed, q, PAYLOAD)
