"""The CPU's recipes i16 and i8, at the edges of their kernels."""

import ctypes
import dataclasses
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant._native.call import Call
from support.devices import assert_same_bits
from support.float_modes import MODES, in_mode
from support.paths import require_tools
from support.products import integer_cases
from support.products.integer_cases import FORMS, check_integer
from support.products.product_cases import (
    BFLOAT16,
    INTEGER_RECIPES,
    activations,
    block_scaled,
    int4,
    weights,
)

each_form = pytest.mark.parametrize("name", FORMS)
each_recipe = pytest.mark.parametrize("recipe", INTEGER_RECIPES)


@each_form
def test_rows_around_a_pair_a_tile_a_block_and_a_batch(name):
    for rows in (1, 2, 3, 5, 15, 16, 17, 32, 63, 65, 530):
        integer_cases.check_rows(name, rows, threads=1 + rows % 3)


@each_form
def test_no_sum_saturates_or_wraps(name):
    integer_cases.check_extreme_codes(name)


@each_form
def test_special_values(name):
    integer_cases.check_special_values(name)


@pytest.mark.parametrize("group_size", [32, 64, 128, 256])
def test_int4_groups(group_size):
    integer_cases.check_int4_groups(group_size)


@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxfp6_e3m2", "fp8_128x128:fp32"])
def test_every_block_length(name, block):
    rng = np.random.default_rng(block)
    recipe = dataclasses.replace(spec.recipe(name), block=block)
    x, q = activations(rng, (18, 270), BFLOAT16), block_scaled(rng, 70, 270, recipe, "wide")
    check_integer(x, q, dtype="float32")


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 18])
def test_every_scale(name, rows):
    integer_cases.check_every_scale(name, rows)


@each_recipe
@pytest.mark.parametrize("mode", MODES)
def test_the_callers_float_mode_changes_nothing(recipe, mode):
    rng = np.random.default_rng(0)
    x = activations(rng, (17, 256), np.float32) * np.float32(2.0**-10)
    q = spec.quantize(activations(rng, (256, 256), np.float32) * np.float32(2.0**-124), "mxfp4")
    want = spec.matmul(x, q, recipe=recipe)
    assert np.any((want != 0) & (abs(want) < 2.0**-126))
    with in_mode(mode):
        got = bq.matmul(x, q, recipe=recipe, threads=2)
    assert_same_bits(got, want, mode)


@each_form
def test_a_call_fits_a_stack_of_128_kib(name):
    usual = threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(integer_cases.check_rows, name, 65).result()
    finally:
        threading.stack_size(usual)


def test_every_float16_result_and_each_tie():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    bias = np.concatenate([halves, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    q = spec.quantize(np.zeros((len(bias), 0), np.float32), "mxfp4")
    check_integer(np.zeros((1, 0), np.float16), q, bias)


@pytest.mark.parametrize("rows", [1, 7])
def test_i16_on_int4_is_matmul_int4(rows):
    rng = np.random.default_rng(0)
    x, q = activations(rng, (rows, 300), np.float32, "wide"), int4(rng, 50, 300, "wide")
    assert_same_bits(bq.matmul(x, q), bq.matmul_int4(x, q), "the kernels")
    assert_same_bits(spec.matmul(x, q), spec.matmul_int4(x, q), "the spec")


@each_recipe
@each_form
def test_a_row_keeps_its_bits_in_any_batch_and_on_any_threads(name, recipe):
    rng = np.random.default_rng(0)
    x, w = activations(rng, (150, 1024), np.float32), bq.prepack(weights(rng, 300, 1024, name))
    y = bq.matmul(x, w, recipe=recipe, threads=1)
    for rows, threads in ((1, 4), (4, 2), (33, 16), (150, 5)):
        got = bq.matmul(x[-rows:], w, recipe=recipe, threads=threads)
        assert_same_bits(got, y[-rows:], f"M = {rows}")


@each_recipe
def test_a_shard_keeps_its_bits(recipe):
    rng = np.random.default_rng(0)
    x, w = (activations(rng, (rows, 256), np.float32) for rows in (20, 200))
    whole, shard = (bq.matmul(x, bq.quantize(v, "mxfp4"), recipe=recipe) for v in (w, w[37:101]))
    assert_same_bits(shard, whole[:, 37:101], "the shard")


@each_recipe
@pytest.mark.parametrize("name", ["nvfp4", "int4"])
def test_the_workspace_grows_neither_with_n_nor_with_a_large_m(name, recipe, monkeypatch):
    sizes, allocate, rng = [], Call.workspace, np.random.default_rng(0)
    monkeypatch.setattr(Call, "workspace", lambda call, n: sizes.append(n) or allocate(call, n))
    for m, n in ((512, 1), (512, 300), (2000, 1)):
        bq.matmul(np.ones((m, 256), np.float32), weights(rng, n, 256, name), recipe=recipe)
    assert sizes == [sizes[0]] * 3
    assert sizes[0] < 2.6 * 512 * 256


def test_another_librarys_tile_configuration_survives(tmp_path):
    """ggml configures AMX once in each thread, so its next product would crash."""
    if not any(k.runnable and k.name == "matmul_integer_amx" for k in bq.kernels()):
        pytest.skip("this CPU lacks AMX")
    require_tools("cc")
    source, path = tmp_path / "tiles.c", tmp_path / "tiles.so"
    source.write_text(
        'void load(const void *at) { __asm__ volatile("ldtilecfg (%0)" :: "r"(at) : "memory"); }'
        'void store(void *at) { __asm__ volatile("sttilecfg (%0)" :: "r"(at) : "memory"); }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    library, w = ctypes.CDLL(str(path)), weights(np.random.default_rng(0), 32, 64, "mxfp4")
    in_use = bytearray(64)
    in_use[0], in_use[16], in_use[48] = 1, 32, 8
    for config in (bytes(in_use), bytes(64)):
        library.load(config)
        bq.matmul(np.ones((16, 64), np.float32), w, threads=1)
        library.store(after := ctypes.create_string_buffer(b"?" * 64, 64))
        assert (bq.last_kernel(), after.raw) == ("matmul_integer_amx", config)
