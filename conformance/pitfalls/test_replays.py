"""A replayed call gives what a first call would, whatever has changed since it was recorded."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import ops
from blockquant._arrays.numpy import NumpyBackend
from blockquant._native import repeats
from blockquant.selftest.cases import with_each_array
from support import cases
from support.calls import Call, X, arrays_in, each_backends_call
from support.devices import Guarded, assert_same_bits, captured
from support.replays import only_replays

PAIR = ("row", "col")


def values(seed, shape=(32, 64), dtype=cases.BFLOAT16):
    return cases.random_values(shape, dtype, seed)


def run(device, call, place=None):
    result = call(call.placed(place or device.put))
    call.check(device, result)
    return result


@each_backends_call
@pytest.mark.parametrize("reuses_out", [False, True], ids=["new", "out"])
def test_each_call_reads_its_own_arrays_and_keeps_its_own_results(device, make, reuses_out):
    calls = [make(values(seed, X.shape)) for seed in range(2)]
    results = []
    for call in calls * 2:
        out = {}
        if reuses_out and call.takes_out:
            out["out"] = with_each_array(call.expected, lambda a: device.put(np.zeros_like(a)))
        results.append((call, call(inputs := call.placed(device.put), **out), inputs))
    for call, result, _ in results:
        call.check(device, result)


def fused(function, *inputs, **options):
    return Call("quantize_fused", function, inputs, "mxfp8", **options)


REPLAYED = {
    "quantize": lambda x: Call("quantize", x, "nvfp4"),
    "a pair": lambda x: Call("quantize", x, "nvfp4", direction=list(PAIR), amax=(3.0, None)),
    "a recipe": lambda x: Call("quantize", x, spec.recipe("mxfp4").replace(ties="away")),
    "a group": lambda x: Call("quantize_grouped", x.reshape(2, 16, 64), "nvfp4"),
    "dequantize": lambda x: Call("dequantize", spec.quantize(x, "nvfp4"), np.float16),
    "fake_quantize": lambda x: Call("fake_quantize", x, "nvfp4"),
    "two kernels": lambda x: Call("fake_quantize", x, "nvfp4", direction="col"),
    "convert_scales": lambda x: Call("convert_scales", spec.quantize(x, "mxfp4"), "128x4"),
    "amax": lambda x: Call("amax", x),
    "transpose": lambda x: Call("transpose", x, (1, 0)),
    "halves": lambda x: fused(lambda a, b, k: ops.swiglu(a + b) * k, x, x[1], 0.5, dbias=True),
    "transpose_fused": lambda x: Call("transpose_fused", ops.neg, (x,)),
}
each_replayed_call = pytest.mark.parametrize("make", REPLAYED.values(), ids=REPLAYED)


@each_replayed_call
def test_the_third_call_is_a_replay(device, make):
    for seed in range(2):
        run(device, make(values(seed)))
    with only_replays():
        run(device, make(values(2)))


@each_replayed_call
def test_a_replay_holds_no_array(device, make):
    """A graph that captured it would go on using that memory after it was freed."""
    call, alive = make(values(0)), []
    for _ in range(3):
        result = call(inputs := call.placed(device.put))
        alive += map(weakref.ref, arrays_in((inputs, result)).values())
    del inputs, result
    gc.collect()
    assert alive and not any(array() is not None for array in alive)


def test_a_large_workspace_is_not_kept(monkeypatch):
    made, empty = [], NumpyBackend.empty

    def watched_empty(*arguments):
        made.append(weakref.ref(array := empty(*arguments)))
        return array

    x, w = values(0, (64, 256)), bq.prepack(bq.quantize(values(1, (8, 256)), "mxfp4"))
    monkeypatch.setattr(NumpyBackend, "empty", watched_empty)
    for _ in range(2):
        bq.matmul(x, w)
    with only_replays():
        bq.matmul(x, w)
    assert len(made) >= 4 and all(array() is None for array in made)


def test_any_change_of_an_array_or_an_option_is_seen(device):
    choices = {
        "shape": [(32, 64), (64, 32), (2, 16, 64)],
        "dtype": [cases.BFLOAT16, np.float16, np.float32],
        "placement": [{}, {"offset": 1}, {"gap": 8}, {"gap": 16}],
        "recipe": ["nvfp4", "nvfp4_2d", spec.recipe("nvfp4").replace(name="nvfp4", bound=256)],
        "direction": ["row", "col", "transpose"],
        "scale_layout": ["linear", "128x4"],
        "amax": [None, 2.0, 3.0, np.float32(5), np.array(7, np.float32)],
        "seed": [0, 1, np.int64(2), np.array(3)],
        "offset": [0, 1],
        "origin": [(0, 0), (16, 0), [0, 16]],
        "member": [0, 1],
    }
    rng = np.random.default_rng(0)
    changes = [(name, value) for name, each in choices.items() for value in each]
    chosen = {name: each[0] for name, each in choices.items()}
    for index in rng.permutation(len(changes)):
        chosen |= [changes[index]]
        options = dict(chosen, rounding="stochastic")
        shape, dtype, at, recipe = map(options.pop, ("shape", "dtype", "placement", "recipe"))
        call = Call("quantize", values(index, shape, dtype), recipe, **options)
        for _ in range(3):
            run(device, call, lambda a, at=at: Guarded.holding(device, a, **at).array)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"origin": (16, 0)}, {"origin": (16.0, 0)}, "origin is 16.0"),
        ({"threads": 1}, {"threads": 1.0}, "threads is 1.0"),
        ({"amax": 1.0}, {"amax": True}, "amax is True"),
        ({"seed": 1}, {"seed": {1}}, "seed is {1}"),
    ],
)
def test_an_equal_value_of_another_type_is_still_refused(device, good, bad, message):
    call = partial(bq.quantize, device.put(values(0)), "nvfp4", rounding="stochastic")
    for _ in range(3):
        call(**good)
    with pytest.raises(TypeError, match=message):
        call(**bad)


@pytest.mark.parametrize("function", ["quantize", "fake_quantize", "quantize_grouped"])
def test_a_new_seed_or_offset_is_replayed_if_it_is_in_range(device, function):
    def call(seed, offset):
        options = {"rounding": "stochastic", "seed": seed, "offset": offset}
        return Call(function, values(0, (2, 16, 64)), "mxfp4", **options)

    for step in (1, 2):
        run(device, call(step, step))
    with only_replays():
        for counters in [(3, 4), (2**64 - 1, 2**44 - 1)]:
            run(device, call(*counters))
    for counters in [(2**64, 1), (-1, 1), (1, 2**44), (1, -1)]:
        with pytest.raises(ValueError, match=r"(seed|offset) is .*; expected 0 to"):
            run(device, call(*counters))


def test_values_that_the_host_checks_are_checked_each_time():
    x, sizes, weights = values(0), np.array([8, 24]), np.ones(64, np.float32)
    for array, call, message in [
        (sizes, partial(bq.quantize_grouped, x, "mxfp8", group_rows=sizes), "the size -1"),
        (weights, partial(bq.quantize, x, "nvfp4:search", importance=weights), "importance"),
    ]:
        for _ in range(3):
            call()
        array[0] = -1
        with pytest.raises(ValueError, match=message):
            call()


def test_an_array_that_both_the_host_and_the_kernel_read_may_change():
    x = np.ones(1, np.float32)
    for number in range(1, 5):
        x[0] = number
        assert bq.quantize(x, "nvfp4", amax=x).tensor_scale == number


@pytest.mark.parametrize("option", [{"seed": 1}, {"offset": 1}, {"hadamard_signs": 1}], ids=str)
@pytest.mark.parametrize("call", [bq.quantize, bq.fake_quantize])
def test_each_call_warns_of_an_ignored_option(device, call, option):
    x = device.put(values(0))
    for _ in range(3):
        call(x, "mxfp8", **dict.fromkeys(option.keys() - {"hadamard_signs"}, 0))
    for _ in range(4):
        with pytest.warns(UserWarning, match="is ignored") as warned:
            call(x, "mxfp8", **option)
        assert warned[0].filename == __file__


def test_arrays_that_were_one_may_become_two(device):
    a, b = values(0), values(1)
    there, other = device.put(a), device.put(b)
    for inputs, held in [((a, a), (there, there)), ((a, b), (there, other))] * 2:
        want = spec.transpose_fused(ops.maximum, inputs)
        for _ in range(4):
            assert_same_bits(device.get(bq.transpose_fused(ops.maximum, held)), want, "the maximum")


def test_a_replay_still_refuses_an_output_that_overlaps_its_input(device):
    x, out = device.put(values(0, (32, 32))), device.put(values(1, (32, 32)))
    for _ in range(2):
        bq.transpose(x, out=out)
    with only_replays(), pytest.raises(ValueError, match="overlaps"):
        bq.transpose(x, out=x)


def test_a_fused_function_may_change_between_calls(device):
    x, state, calls = np.ones((2, 32), np.float32), {}, []

    def function(a, k):
        calls.append(None)
        return state["op"](a * state["constant"], k)

    for op, constant, scalar in [
        (ops.minimum, 0.0, 1.0),
        (ops.minimum, -0.0, 1.0),
        (ops.maximum, -0.0, 1.0),
        (ops.maximum, -0.0, 0.0),
        (ops.maximum, -0.0, -0.0),
        (ops.maximum, 3, -0.0),
    ]:
        state.update(op=op, constant=constant)
        want = spec.transpose_fused(function, (x, scalar))
        calls.clear()
        for _ in range(3):
            got = bq.transpose_fused(function, (device.put(x), scalar))
            assert_same_bits(device.get(got), want, f"{state} and {scalar}")
        assert len(calls) == 3


def test_a_value_from_an_earlier_call_is_still_refused():
    kept = []
    bq.transpose_fused(lambda a: kept.append(a) or -a, X)
    with pytest.raises(ValueError, match="kept from another trace"):
        bq.transpose_fused(lambda a: -kept[0], X)


def test_lazily_negated_and_conjugated_tensors_are_seen():
    torch = pytest.importorskip("torch")
    z = torch.randn(4, 6, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    for plain, lazy in [(z, z.conj()), (z.imag, z.conj().imag)]:
        for x in (plain, plain, plain, lazy):
            assert torch.equal(bq.transpose(x), x.T)


def test_a_plan_is_found_for_a_call_that_is_replayed():
    for _ in range(3):
        bq.quantize(X, "mxfp8")
    plans = [bq.plan_for(bq.quantize, X, "mxfp8", card=bq.Card.H100) for _ in range(3)]
    assert [plan.kernel for plan in plans] == ["rows"] * 3


def test_threads_may_make_one_call_at_once(device):
    xs = [values(seed, (64, 512)) for seed in range(8)]
    wanted, held = [spec.quantize(x, "nvfp4").data for x in xs], [device.put(x) for x in xs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: bq.quantize(x, "nvfp4"), held * 40))
    for q, want in zip(results, wanted * 40, strict=True):
        assert_same_bits(device.get(q.data), want, "codes")


def test_the_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_ENTRIES", 8)
    for seed in range(40):
        for _ in range(1 + seed % 2):
            bq.quantize(X[:1], "mxfp8", rounding="stochastic", member=seed)
        assert max(len(repeats._replays), len(repeats._misses)) <= 8


def test_a_replay_follows_the_current_stream_into_a_graph(gpu):
    """The sizes, the seed and the amax are read when the graph runs."""
    host = {"group_rows": np.array([8, 24]), "seed": np.array(3), "amax": np.array(2, np.float32)}
    call = Call("quantize_grouped", values(0), "nvfp4", rounding="stochastic", **host)
    wanted = call.placed(gpu.put)
    inputs = with_each_array(wanted, gpu.torch.zeros_like)
    for _ in range(2):
        call(inputs)
    with only_replays():
        graph, result = captured(gpu.torch, partial(call, inputs))
    for target, source in zip(
        *(arrays_in(each).values() for each in (inputs, wanted)), strict=True
    ):
        target.copy_(source)
    graph.replay()
    call.check(gpu, result)


def test_a_replay_allocates_on_its_inputs_device(gpu):
    if gpu.torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")
    call = Call("quantize", values(0), "nvfp4")
    for _ in range(3):
        assert run(gpu, call, lambda array: gpu.put(array).to("cuda:1")).device == "cuda:1"
