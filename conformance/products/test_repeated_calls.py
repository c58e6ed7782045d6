"""A product that reuses the structs of an earlier one gives what a first call would."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from support.devices import Guarded, assert_same_bits
from support.products.product_cases import BFLOAT16, activations, placed, weights
from support.replays import only_replays

N, K = 40, 64


@pytest.fixture
def layer(device):
    q = weights(np.random.default_rng(0), N, K, "nvfp4")
    return q, bq.prepack(placed(device, q))


def check(device, layer, x, there, bias=None, **options):
    y = bq.matmul(there, layer[1], None if bias is None else device.put(bias), **options)
    recipe = options.get("recipe", bq.matmul_recipe(there))
    dtype = device.get(options["out"]).dtype if "out" in options else options.get("dtype")
    assert_same_bits(device.get(y), spec.matmul(x, layer[0], bias, dtype, recipe), str(options))
    return y


def test_a_third_call_builds_nothing_and_has_its_own_result(device, layer):
    rng = np.random.default_rng(1)
    xs, biases = activations(rng, (2, 3, K), BFLOAT16), activations(rng, (2, N), BFLOAT16)
    for _ in range(2):
        first = check(device, layer, xs[0], device.put(xs[0]), biases[0])
    before = device.get(first).copy()
    with only_replays():
        check(device, layer, xs[1], device.put(xs[1]), biases[1])
    assert_same_bits(device.get(first), before, "the first result")


def test_layers_of_one_shape_share_a_replay_but_not_their_weights(device, layer):
    rng = np.random.default_rng(5)
    x, q = activations(rng, (3, K), BFLOAT16), weights(rng, N, K, "nvfp4")
    other = q, bq.prepack(placed(device, q))
    for _ in range(2):
        check(device, layer, x, device.put(x))
    with only_replays():
        for each in (other, layer):
            check(device, each, x, device.put(x))
    q = weights(rng, N, K, "mxfp4")
    check(device, (q, bq.prepack(placed(device, q))), x, device.put(x))


def test_any_change_is_seen(device, layer):
    rng = np.random.default_rng(2)

    def out(dtype, gap=0):
        return {"out": Guarded(device, (3, N), np.dtype(dtype), gap=gap).array}

    changes = [
        ((4, K), BFLOAT16, {}, {}),
        ((1, 3, K), BFLOAT16, {}, {}),
        ((3, K), np.float16, {}, {}),
        ((3, K), BFLOAT16, {"offset": 1}, {}),
        ((3, K), BFLOAT16, {"gap": 8}, {}),
        ((3, K), BFLOAT16, {}, {"dtype": "float32"}),
        ((3, K), BFLOAT16, {}, {"bias": activations(rng, (N,), np.float32)}),
        ((3, K), BFLOAT16, {}, {"bias": activations(rng, (N,), np.float16)}),
        ((3, K), BFLOAT16, {}, out("float32")),
        ((3, K), BFLOAT16, {}, out("float32", gap=2)),
        ((3, K), BFLOAT16, {}, out("float16")),
        *[((3, K), BFLOAT16, {}, {"recipe": "i8"})] * (device.name == "cpu"),
    ]
    plain = (3, K), BFLOAT16, {}, {}
    in_turn = [call for change in changes for call in (plain, change, change, change)]
    for shape, dtype, at, options in in_turn + changes:
        x = activations(rng, shape, dtype)
        check(device, layer, x, Guarded.holding(device, x, **at).array, **options)


def test_an_x_that_must_be_copied_is_copied_each_time(device, layer):
    for x in activations(np.random.default_rng(3), (5, 2, 2 * K), BFLOAT16):
        check(device, layer, x[:, ::2], device.put(x)[:, ::2])


def test_bad_arguments_are_still_refused(device, layer):
    x = device.put(np.ones((3, K), np.float32))
    for name, value in (("threads", 1.0), ("cumulative", "no"), ("recipe", ["i16"])):
        for _ in range(2):
            bq.matmul(x, layer[1], threads=1)
        with pytest.raises((TypeError, ValueError), match=name):
            bq.matmul(x, layer[1], **{"threads": 1, name: value})


def test_a_forced_kernel_is_seen_and_no_array_is_kept():
    w, x = bq.prepack(weights(np.random.default_rng(0), N, K, "mxfp4")), np.ones((1, K), "f4")
    results = [weakref.ref(bq.matmul(x, w)) for _ in range(3)]
    with bq.use_kernel("matmul_integer_portable"):
        bq.matmul(x, w)
    assert bq.last_kernel() == "matmul_integer_portable"
    sources = [weakref.ref(x), weakref.ref(w._data)]
    del x, w
    assert [array() is None for array in results + sources] == [True] * 5


def test_threads_may_share_the_weights():
    rng = np.random.default_rng(4)
    w, x = bq.prepack(weights(rng, 512, 512, "mxfp4")), activations(rng, (400, 1, 512), BFLOAT16)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: bq.matmul(row, w), x))
    assert_same_bits(np.stack(rows), bq.matmul(x, w), "rows from four threads")
