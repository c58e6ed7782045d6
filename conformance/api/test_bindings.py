"""The Python interface: kinds of array, views, `out`, threads, and errors."""

import inspect
import os
import pickle
import threading
import tracemalloc
import warnings

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from support import cases
from support.devices import Host, assert_same_bits
from support.harness import assert_same_result

X = cases.random_values((64, 64), cases.BFLOAT16, 0)
both_libraries = pytest.mark.parametrize("library", [spec, bq], ids=lambda module: module.__name__)


def arguments_of(function):
    how_to_run = ("noop", "plan", "prepare", "out", "stream", "threads")
    return [name for name in inspect.signature(function).parameters if name not in how_to_run]


@pytest.mark.parametrize(
    "name", [name for name in spec.__all__ if inspect.isfunction(getattr(bq, name, None))]
)
def test_the_spec_takes_the_same_arguments(name):
    theirs = arguments_of(getattr(spec, name))
    if theirs[-1] == "options":
        theirs[-1:] = arguments_of(spec.quantize)[2:]
    if name == "matmul":
        theirs[1] = "w"  # The kernels also take weights that are prepacked.
    assert arguments_of(getattr(bq, name)) == theirs


VIEWS = {
    "left half": lambda x: x[:, :32],
    "every other column": lambda x: x[:, ::2],
    "every other row": lambda x: x[::2],
    "transposed": lambda x: x.T,
    "one column": lambda x: x[:, 3:4],
    "stack with gaps": lambda x: x.reshape(4, 16, 64)[:, :5],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_equals_its_copy(device, view):
    q = bq.quantize(view(device.put(X)), "nvfp4")
    assert_same_result(device, q, spec.quantize(view(X).copy(), "nvfp4"))
    assert_same_bits(device.get(q.codes()), spec.quantize(view(X), "nvfp4").codes(), "codes")
    assert type(q.data) is type(q.scales) is type(q.tensor_scale) is type(device.put(X))


def test_nothing_is_allocated_beyond_the_outputs():
    x = np.ones((2048, 2056), cases.BFLOAT16)[:, :2048]
    out = bq.quantize(x, "nvfp4")
    bq.quantize(x[:1], "nvfp4", out=bq.quantize(x[:1], "nvfp4"))  # Python compiles a function.
    tracemalloc.start()
    bq.quantize(x, "nvfp4", out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


class Foreign:
    """A tensor of a framework that we know only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_torch_and_other_dlpack_tensors(device, dtype):
    torch = pytest.importorskip("torch")
    x = X.astype(dtype)
    tensor = torch.from_numpy(x.astype(np.float32)).to(device.name, getattr(torch, dtype.name))
    want = spec.quantize(x[:, :50], "mxfp6_e2m3")
    q = bq.quantize(tensor.clone().requires_grad_()[:, :50], "mxfp6_e2m3")
    assert isinstance(q.data, torch.Tensor)
    assert_same_bits(q.codes().cpu().numpy(), want.codes(), "codes")
    y = bq.dequantize(q, tensor.dtype)
    assert (y.dtype, y.device) == (tensor.dtype, tensor.device)
    assert_same_bits(y.float().cpu().numpy(), spec.dequantize(want, dtype).astype("f4"), "values")
    assert_same_result(device, bq.quantize(Foreign(tensor[:, :50]), "mxfp6_e2m3"), want)


@pytest.mark.parametrize("layout", ["128x4", "8x4", "amd"])
def test_each_layout_from_quantize(device, layout):
    q = bq.quantize(device.put(X), "nvfp4", scale_layout=layout)
    assert_same_result(device, q, spec.quantize(X, "nvfp4", scale_layout=layout))
    assert_same_result(device, bq.convert_scales(q, "linear"), spec.quantize(X, "nvfp4"))


def test_out_is_returned_and_refilled(device):
    pair = {"direction": ("row", "col")}
    out = bq.quantize(device.put(X), "nvfp4", **pair)
    for seed in range(3):
        x = cases.random_values(X.shape, X.dtype, seed)
        results = bq.quantize(device.put(x), "nvfp4", out=out, **pair)
        for result, earlier, want in zip(
            results, out, spec.quantize(x, "nvfp4", **pair), strict=True
        ):
            assert result is earlier
            assert_same_result(device, result, want)


def test_an_earlier_results_amax_can_be_given_back(device):
    out = bq.quantize(device.put(X), "nvfp4", direction=("row", "col"))
    x = cases.random_values(X.shape, X.dtype, 1)
    bq.quantize(device.put(x), "nvfp4", direction=("row", "col"), amax=out[1].tensor_scale, out=out)
    assert_same_result(device, out[0], spec.quantize(x, "nvfp4", amax=spec.amax(X)))


def test_results_survive_pickling():
    q = bq.quantize(X, "nvfp4", direction="col", scale_layout="128x4", hadamard="col")
    assert_same_bits(bq.dequantize(pickle.loads(pickle.dumps(q))), spec.dequantize(q), "values")


BAD_CALLS = [
    (
        X.astype(np.float64),
        "nvfp4",
        {},
        TypeError,
        "float64; expected float32, bfloat16 or float16",
    ),
    (X.view(np.uint16), "nvfp4", {}, TypeError, "uint16"),
    (np.ones((), "f4"), "nvfp4", {}, ValueError, "no axes"),
    (X, "nvpf4", {}, ValueError, "did you mean 'nvfp4'"),
    (X, None, {}, TypeError, "recipe is None"),
    (X, "nvfp4", {"direction": "column"}, ValueError, "direction is 'column'"),
    (X, "nvfp4", {"direction": ("row", "row")}, ValueError, "two different directions"),
    (X, "nvfp4", {"direction": ["row"]}, ValueError, "two different directions"),
    (X, "nvfp4", {"scale_layout": "mn_major"}, ValueError, "'mn_major', but nvfp4 has e4m3"),
    (X, "fp8_1x128", {"scale_layout": "128x4"}, ValueError, "'128x4', but fp8_1x128 has float32"),
    (X, "mxfp8", {"amax": 1.0}, ValueError, "mxfp8 has no tensor scale"),
    (X, "nvfp4", {"encode_scale": 1.0}, ValueError, "nvfp4 takes amax"),
    (X, "nvfp4:nvfuser", {"decode_scale": 1.0}, ValueError, "takes amax or encode_scale"),
    (X, "nvfp4:nvfuser", {"amax": 1.0, "encode_scale": 1.0}, ValueError, "at most one"),
    (X, "nvfp4:nvfuser", {"encode_scale": 0.0}, ValueError, "encode_scale is 0.0"),
    (X, "nvfp4", {"amax": -1}, ValueError, "amax is -1"),
    (X, "nvfp4", {"amax": float("nan")}, ValueError, "amax is nan"),
    (X, "nvfp4", {"amax": "1"}, TypeError, "amax is '1'"),
    (X, "nvfp4", {"amax": np.ones(3)}, TypeError, "one-element array"),
    (X, "nvfp4", {"rounding": "up"}, ValueError, "rounding is 'up'"),
    (X, "nvfp4", {"seed": -1}, ValueError, "seed is -1"),
    (X, "nvfp4", {"seed": 1.5}, TypeError, "seed is 1.5"),
    (X, "mxfp8", {"origin": np.array([16, 32])}, TypeError, "origin is array"),
    (X, "mxfp8", {"member": 0.0}, TypeError, "member is 0.0"),
    (X, "nvfp4", {"offset": 1 << 44}, ValueError, "offset is"),
    (X, "nvfp4", {"member": 1 << 19}, ValueError, "member is"),
    (X, "nvfp4", {"rounding": "stochastic", "origin": (0, 8)}, ValueError, "multiple of 16"),
    (X, "nvfp4", {"rounding": "stochastic", "origin": (2**32 - 5, 0)}, ValueError, "origin"),
    (X, "nvfp4", {"hadamard": "col"}, ValueError, "hadamard is 'col'"),
    (X[:24], "nvfp4", {"direction": "col", "hadamard": "col"}, ValueError, "16 rows; got 24"),
    (X, "nvfp4", {"hadamard_signs": 1 << 16}, ValueError, "hadamard_signs is 65536"),
]


@both_libraries
@pytest.mark.parametrize(
    ("x", "recipe", "options", "error", "message"), BAD_CALLS, ids=[c[-1] for c in BAD_CALLS]
)
def test_bad_arguments_are_named(library, x, recipe, options, error, message):
    with pytest.raises(error, match=message):
        library.quantize(x, recipe, **options)


@both_libraries
@pytest.mark.parametrize(
    ("shape", "sizes", "error", "message"),
    [
        ((64, 64), {}, ValueError, r"\[members, rows, cols\]"),
        ((4, 16, 64), {"group_rows": [1]}, ValueError, r"\[capacity, cols\]"),
        ((64, 64), {"group_rows": [1.0]}, TypeError, "group_rows is float64"),
        ((64, 64), {"group_rows": 4}, TypeError, "integers along one axis"),
        ((4096,), {"group_rows": [1, 2], "group_cols": [1]}, ValueError, "one length"),
        ((64, 64), {"group_rows": [0] * 65537}, ValueError, "the limit is 65536"),
        ((64, 64), {"group_rows": [1, 2], "amax": [1.0, 2.0, 3.0]}, ValueError, "3 entries"),
    ],
)
def test_bad_groups_are_named(library, shape, sizes, error, message):
    with pytest.raises(error, match=message):
        library.quantize_grouped(X.reshape(shape), "nvfp4", **sizes)


def test_bad_buffers_are_refused_before_anything_is_written():
    out = bq.quantize(X, "mxfp8")
    before = out.data.copy()
    x = np.ones_like(X)

    def altered(**arrays):
        q = spec.Quantized("mxfp8", X.shape, out.data, out.scales)
        vars(q).update(arrays)
        return q

    read_only = out.scales.copy()
    read_only.flags.writeable = False
    for bad, error, message in [
        (bq.quantize(X[:32], "mxfp8"), ValueError, "this shape, recipe"),
        (bq.quantize(X, "mxfp8:ocp"), ValueError, "this shape, recipe"),
        (out.data, TypeError, "expected a Quantized"),
        (altered(scales=out.scales[:-1]), ValueError, r"out.scales has shape \(63, 2\)"),
        (altered(scales=out.scales.view(np.int8)), TypeError, "out.scales is int8"),
        (altered(scales=read_only), ValueError, "read-only"),
        (altered(scales=np.zeros((64, 4), "u1")[:, ::2]), ValueError, "contiguous"),
        (altered(scales=x.view("u1").ravel()[:128].reshape(64, 2)), ValueError, "overlaps x"),
    ]:
        with pytest.raises(error, match=message):
            bq.quantize(x, "mxfp8", out=bad)
    for options, message in [({"threads": 0}, "threads is 0"), ({"stream": 1}, "on the CPU")]:
        with pytest.raises(ValueError, match=message):
            bq.quantize(x, "mxfp8", out=out, **options)
    with pytest.raises(TypeError, match="x is a list"):
        bq.quantize([1.0], "mxfp8")
    assert_same_bits(out.data, before, "data")


def test_a_lazily_negated_output_is_refused():
    torch = pytest.importorskip("torch")
    out = torch.zeros((), dtype=torch.complex64).conj().imag
    with pytest.raises(ValueError, match="lazily negated"):
        bq.amax(X, out=out)


@both_libraries
def test_only_stochastic_rounding_limits_the_last_members_number(library):
    options = {"group_rows": [3, 4], "member": 2**19 - 1}
    g = library.quantize_grouped(X, "mxfp8", **options)
    assert_same_result(Host(), g[1], spec.quantize(X[3:7], "mxfp8"))
    with pytest.raises(ValueError, match="member is 524287"):
        library.quantize_grouped(X, "mxfp8", rounding="stochastic", **options)


def test_foreign_bytes_are_checked():
    data, scales = np.zeros((2, 8), np.uint8), np.zeros((2, 1), np.uint8)
    with pytest.raises(ValueError, match="needs one, of kind 'amax'"):
        spec.Quantized("nvfp4", (2, 16), data, scales)
    with pytest.raises(ValueError, match=r"data has shape \(2, 8\); expected \(2, 16\)"):
        spec.Quantized("mxfp8", (2, 16), data, scales)
    with pytest.raises(ValueError, match="expected one of 16, 32, 64, 128"):
        spec.recipe("mxfp8").replace(block=48)


@both_libraries
@pytest.mark.parametrize("three", [3, np.int64(3), cases.BFLOAT16.type(3)], ids=repr)
def test_foreign_bytes_take_any_kind_of_number(library, three):
    q = spec.quantize(X, "nvfp4", amax=3.0, hadamard="row", hadamard_signs=5)
    foreign = spec.Quantized(
        "nvfp4", X.shape, q.data, q.scales, three, hadamard_signs=np.array([5])
    )
    assert_same_bits(library.dequantize(foreign), spec.dequantize(q), "values")
    with pytest.raises(TypeError, match="shape is 64"):
        spec.Quantized("nvfp4", 64, q.data, q.scales, three)


def test_a_tensor_scale_set_to_a_python_float_counts_as_float32():
    q = spec.quantize(X, "nvfp4")
    q.tensor_scale = 3.3
    assert_same_bits(spec.dequantize(q), bq.dequantize(q), "values")


def test_other_threads_run_during_a_call():
    """The other thread sees the output half written, which it could not if the GIL were held."""
    x = np.ones((4096, 8192), cases.BFLOAT16)
    out = bq.quantize(x, "mxfp8")

    def call():
        with bq.use_kernel("quantize_portable"):
            bq.quantize(x, "mxfp8", out=out, threads=1)

    for _ in range(10):
        out.data[...] = 0
        worker = threading.Thread(target=call)
        worker.start()
        while worker.is_alive():
            if out.data[0, 0] and not out.data[-1, -1]:
                return worker.join()
    pytest.fail("no other thread ran during a call")


def test_the_default_thread_count():
    bq.set_threads(3)
    assert bq.get_threads() == 3
    bq.set_threads(None)
    assert bq.get_threads() == len(os.sched_getaffinity(0))


@pytest.mark.parametrize("module", ["blockquant_spec", "blockquant", "blockquant.torch"])
@pytest.mark.parametrize("option", ["seed", "offset", "hadamard_signs"])
def test_an_option_that_would_be_ignored_gets_a_warning(module, option):
    library = pytest.importorskip(module)
    x = X.astype("f4") if library in (spec, bq) else pytest.importorskip("torch").ones(64, 64)
    calls = [
        lambda **o: library.quantize(x, "nvfp4", **o),
        lambda **o: library.quantize_grouped(x[None], "nvfp4", **o),
        lambda **o: library.quantize_fused(bq.ops.neg, x, "nvfp4", **o),
    ]
    for call in calls + [lambda **o: library.amax(x, **o)] * (option == "hadamard_signs"):
        with pytest.warns(UserWarning, match=f"{option} is ignored without") as caught:
            call(**{option: 5})
        assert [warning.filename for warning in caught] == [__file__]
        needed = {"hadamard": "row"} if option == "hadamard_signs" else {"rounding": "stochastic"}
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            call(**{option: 5}, **needed)
            call()
