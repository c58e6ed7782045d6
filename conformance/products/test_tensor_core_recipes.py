"""The CPU gives the bits of each tensor-core recipe, with every instruction set."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockquant as bq
import blockquant_spec as spec
from blockquant import products
from blockquant_spec._support import matmul_arguments
from support import strategies
from support.devices import POISON, assert_same_bits
from support.float_modes import MODES, in_mode
from support.products.product_cases import BFLOAT16, FLOAT_TYPES, activations, from_lines, weights
from support.products.tensor_core_cases import (
    RECIPES,
    SHORT_MXFP4,
    check_a_random_product,
    check_every_16_bit_value,
    check_every_exponent,
    check_recipe,
    with_scales_near,
)

# A format that each recipe takes on both sides, for each of its instructions.
UNITS = [
    ("sm90", "mxfp8"),
    ("sm80", "mxfp8"),
    ("sm90:fp8", "fp8_1x128:fp32"),
    ("sm100:mx", "mxfp8"),
    ("sm100:mx", "nvfp4"),
]
each_unit = pytest.mark.parametrize(("recipe", "name"), UNITS)


@pytest.mark.parametrize("recipe", RECIPES)
@given(data=st.data())
def test_any_operands(recipe, data):
    check_a_random_product(recipe, data)


@each_unit
@given(
    counts=st.lists(st.sampled_from([0, 1, 2, 31, 33]), max_size=4),
    spare_rows=st.integers(0, 2),
    n=st.integers(0, 70),
    k=st.sampled_from([0, 5, 200]),
    seed=strategies.seeds,
)
def test_experts(recipe, name, counts, spare_rows, n, k, seed):
    rng = np.random.default_rng(seed)
    sizes = np.arange(1, len(counts) + 1, dtype=np.float32)[:, None, None]
    g = spec.quantize_grouped(rng.standard_normal((len(counts), n, k), np.float32) * sizes, name)
    x = weights(rng, sum(counts) + spare_rows, k, name)
    check_recipe(recipe, x, g, activations(rng, (len(counts), n), BFLOAT16), group_rows=counts)


@each_unit
def test_many_tiles_on_any_number_of_threads(recipe, name):
    rng = np.random.default_rng(0)
    x, q = weights(rng, 70, 260, name, "wide"), weights(rng, 300, 260, name, "wide")
    for threads in (1, 3, 16):
        check_recipe(recipe, x, q, threads=threads)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [("sm90", "mxfp8"), ("sm80", "mxfp4"), ("sm100:mx", "mxfp8_e5m2"), ("sm100:mx", "mxfp4")],
)
def test_every_exponent(recipe, name):
    check_every_exponent(recipe, name)


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2], ids=str)
def test_every_16_bit_value(dtype):
    check_every_16_bit_value(dtype)


@pytest.mark.parametrize("signs", [(1, 1), (1, -1)])
@pytest.mark.parametrize(("recipe", "name"), [*UNITS, ("sm100:mx", "mxfp4")])
def test_the_largest_sums_of_a_step(recipe, name, signs):
    """Every significand is the greatest, so a step's sum needs more than 32 bits."""
    values = np.full((17, 256), 1.875 * 2**7, np.float32)
    x, q = (spec.quantize(values * sign, name) for sign in signs)
    check_recipe(recipe, x, q)
    if recipe in ("sm90", "sm80"):
        for dtype, greatest in zip(FLOAT_TYPES, (2 - 2.0**-7, 2 - 2.0**-10), strict=False):
            scales = np.full((17, 2), signs[1] * greatest, np.float32)
            q = from_lines("fp8_1x128:fp32", np.full((17, 256), 0x38, np.uint8), scales)
            check_recipe(recipe, np.full((1, 256), greatest, dtype), q)


# ---- Written-out values, in which one parameter of a unit decides the result ----


def sum_of(recipe, terms, factor=1.0):
    """Each term, at its position along K, meets a weight of `factor`."""
    x = np.zeros((1, max(terms) + 1), BFLOAT16)
    x[0, list(terms)] = list(terms.values())
    q = spec.quantize(np.full(x.shape, factor, np.float32), "mxfp4")
    return float(check_recipe(recipe, x, q)[0, 0])


@pytest.mark.parametrize(("recipe", "bits"), [("sm90", 25), ("sm80", 24)])
def test_a_term_keeps_its_aligned_bits(recipe, bits):
    assert sum_of(recipe, {0: 1, 1: -1, 2: -1.5 * 2.0**-bits}) == -(2.0**-bits)


@pytest.mark.parametrize(("recipe", "length"), [("sm90", 16), ("sm80", 8)])
def test_a_step_has_its_length(recipe, length):
    assert sum_of(recipe, {0: 1, 1: -1, length - 1: 2.0**-30}) == 0
    assert sum_of(recipe, {0: 1, 1: -1, length: 2.0**-30}) == 2.0**-30


@pytest.mark.parametrize(("recipe", "quantum"), [("sm90", -133 - 25), ("sm80", -132 - 24)])
def test_a_steps_exponent_has_its_floor(recipe, quantum):
    """A term that is not cut away takes the sum below the least subnormal."""
    for exponent, want in ((quantum, 0), (quantum - 1, 2.0**-149)):
        assert sum_of(recipe, {0: 2.0**-49, 1: -(2.0 ** (exponent + 100))}, 2.0**-100) == want


@pytest.mark.parametrize("recipe", ["sm90", "sm80"])
def test_a_chain_cuts_and_segments_round_in_order(recipe):
    assert sum_of(recipe, {0: 1, 1023: 1.5 * 2.0**-24}) == 1
    assert sum_of(recipe, {0: 1, 1024: 1.5 * 2.0**-24}) == 1 + 2.0**-23
    assert sum_of(recipe, {0: 1, 1024: 2.0**-24, 2048: 2.0**-24}) == 1
    assert sum_of(recipe, {0: 2.0**-24, 1024: 2.0**-24, 2048: 1}) == 1 + 2.0**-23


def test_a_sum_overflows_only_if_it_ends_a_step():
    assert sum_of("sm90", {0: 2.0**127, 1: -(2.0**127)}, 2.0**100) == 0
    assert sum_of("sm90", {0: 2.0**127, 16: -(2.0**127)}, 2.0) == np.inf


@pytest.mark.parametrize(
    ("recipe", "name", "bits"), [("sm90:fp8", "fp8_1x128", 13), ("sm100:mx", "mxfp8", 25)]
)
def test_fp8_keeps_its_aligned_bits(recipe, name, bits):
    small = [[2.0 ** (16 - bits) * 1.5], [2.0 ** (15 - bits) * 1.5]]
    x = np.hstack([[[256, 256]] * 2, np.multiply(small, 64)]).astype(np.float32)
    q = spec.quantize(np.array([[256, -256, 2.0**-6]], np.float32), name)
    got = check_recipe(recipe, spec.quantize(x, name), q)
    assert got.tolist() == [[2.0 ** (16 - bits)], [0]]


def test_mxf4_keeps_35_bits_below_scales_whose_products_cancel():
    codes = np.zeros((3, 32), np.uint8)
    codes[:, 16], codes[:2, :2] = 0x2, (0x2, 0xA)  # 1, after 1 and -1 in the first two lines
    x = from_lines(SHORT_MXFP4, codes, np.array([[127, 92], [127, 91], [127, 91]], np.uint8))
    q = from_lines(SHORT_MXFP4, np.full((1, 32), 0x2, np.uint8), np.full((1, 2), 127, np.uint8))
    assert check_recipe("sm100:mx", x, q).tolist() == [[2.0**-35], [0], [2.0**-36]]


def test_mxf4s_exponent_has_its_floor():
    """The terms are 2^-149, and -2^-174 or half of that."""
    codes = np.zeros((2, 32), np.uint8)
    codes[:, 0], codes[:, 16] = 0x2, 0xA
    x = from_lines(SHORT_MXFP4, codes, np.array([[78, 53], [78, 52]], np.uint8))
    q = from_lines(SHORT_MXFP4, np.full((1, 32), 0x2, np.uint8), np.full((1, 2), 27, np.uint8))
    assert check_recipe("sm100:mx", x, q).tolist() == [[0], [2.0**-149]]


# ---- The caller's side ----


def test_the_bits_that_pad_a_line_are_ignored():
    """An int4 weight past K is not zero either, since it has a zero point."""
    rng = np.random.default_rng(0)
    x = weights(rng, 3, 33, "mxfp4")
    x.data[:, -1] |= 0x70
    check_recipe("sm90", x, weights(rng, 5, 33, "int4", "wide"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("recipe", ["sm90", "sm100:mx"])
def test_the_callers_float_mode_changes_nothing(recipe, mode):
    rng = np.random.default_rng(0)
    x = with_scales_near(rng, "mxfp8", np.arange(-127, 0, 4), 1088)
    q = with_scales_near(rng, "mxfp8", np.full(64, -30), 1088)
    want = check_recipe(recipe, x, q)
    assert np.any((want != 0) & (abs(want) < 2.0**-126))
    with in_mode(mode):
        got = bq.matmul(x, q, dtype="float32", recipe=recipe, threads=2)
    assert_same_bits(got, want, mode)


@each_unit
def test_a_call_fits_a_stack_of_128_kib(recipe, name):
    q = weights(np.random.default_rng(0), 40, 200, name, "special")
    usual = threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(check_recipe, recipe, q, q, threads=1).result()
    finally:
        threading.stack_size(usual)


@pytest.mark.parametrize("recipe", ["sm90:fp8", "sm100:mx"])
def test_the_c_abi_refuses_the_operands_that_the_spec_does(recipe, monkeypatch):
    """The bindings' own check is given a recipe that takes anything."""
    monkeypatch.setattr(
        products,
        "_checked_product",
        lambda *given: matmul_arguments.product(*given[:4], "sm90", *given[5:]),
    )
    fp8, mxfp8 = spec.recipe("fp8_1x128"), spec.recipe("mxfp8")
    names = ["mxfp8", "mxfp6_e2m3", "mxfp4", "mxint8", "nvfp4", "fp8_128x128", SHORT_MXFP4, fp8]
    names += [fp8.replace(block=64), fp8.replace(element=SHORT_MXFP4.element)]
    names += [mxfp8.replace(block=16), mxfp8.replace(block=128)]
    rng, refused = np.random.default_rng(0), 0
    sides = [weights(rng, 2, 40, name) for name in names]
    for x in [*sides, np.ones((2, 40), BFLOAT16)]:
        for q in [*sides, weights(rng, 2, 40, "int4")]:
            out = np.full((2, 8), POISON, np.uint8)
            try:
                want = spec.matmul(x, q, dtype="float32", recipe=recipe)
            except ValueError as error:
                refused += 1
                with pytest.raises(ValueError, match=str(error).split("; ")[-1]):
                    bq.matmul(x, q, recipe=recipe, out=out.view(np.float32))
                assert np.all(out == POISON)
            else:
                assert_same_bits(bq.matmul(x, q, dtype="float32", recipe=recipe), want, recipe)
    assert 0 < refused < (len(sides) + 1) ** 2


@pytest.mark.parametrize("m", [1, 16, 300])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8", "fp8_128x128:fp32", "int4"])
def test_the_cpu_gives_the_gpus_bits_on_a_whole_layer(gpu, name, m):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((4096, 4096), np.float32)
    q = bq.quantize_int4(w) if name == "int4" else bq.quantize(w, name)
    for dtype in FLOAT_TYPES[:2]:
        x = activations(rng, (m, 4096), dtype, "wide")
        x_there = gpu.put(x)
        got = gpu.get(bq.matmul(x_there, q.to("cuda"), dtype="float32"))
        want = bq.matmul(x, q, dtype="float32", recipe=bq.matmul_recipe(x_there))
        assert_same_bits(got, want, f"{name}, {dtype}")
