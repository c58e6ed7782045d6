"""Arrays that come through DLPack, and the streams that other frameworks are given."""

import ctypes
import importlib.machinery
import sys
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant import _arrays
from blockquant._arrays.cupy import CupyBackend
from support import cases
from support.devices import Host, assert_same_bits
from support.harness import assert_same_result

X = cases.random_values((32, 64), cases.FLOAT32, 0)


class Foreign:
    """A tensor that offers only DLPack. An old producer takes no `max_version`."""

    def __init__(self, tensor, is_old=False):
        self.__dlpack_device__ = tensor.__dlpack_device__
        self.__dlpack__ = (lambda: tensor.__dlpack__()) if is_old else tensor.__dlpack__


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    "view", [np.asarray, np.transpose, np.flip, lambda x: x[3:, 8:40], lambda x: x[:0]]
)
def test_any_view_is_read_through_dlpack(view, is_old):
    q = bq.quantize(Foreign(view(X), is_old), "nvfp4")
    assert_same_result(Host(), q, spec.quantize(view(X), "nvfp4"))


def test_the_producers_memory_lasts_as_long_as_the_array_and_no_longer():
    source = X.copy()
    alive, array = weakref.ref(source), _arrays.as_array("x", Foreign(source), None)
    del source
    assert alive() is not None and np.array_equal(array, X)
    del array
    assert alive() is None


def test_the_producers_struct_is_only_read():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(2, 32, dtype=torch.bfloat16)
    capsule, foreign = tensor.__dlpack__(), Foreign(tensor)
    foreign.__dlpack__ = lambda: capsule
    pointer = _arrays.dlpack._capsule_pointer(capsule, b"dltensor")
    before = ctypes.string_at(pointer, 48)
    assert bq.amax(foreign) == 1
    assert ctypes.string_at(pointer, 48) == before


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_is_named_by_a_cast_and_moved_by_a_transpose(name):
    torch = pytest.importorskip("torch", minversion="2.9")
    tensor = torch.from_numpy(X).to(getattr(torch, name))
    with pytest.raises(TypeError, match=f"x's dtype is {name}; expected float32"):
        bq.quantize(Foreign(tensor), "mxfp8")
    want = tensor.view(torch.uint8).numpy().view(name).T
    assert_same_bits(bq.transpose(Foreign(tensor)), want, "the transpose")


def test_a_type_that_numpy_lacks_is_named():
    torch = pytest.importorskip("torch", minversion="2.9")
    packed = torch.zeros(2, 32, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    with pytest.raises(TypeError, match="x has DLPack type code 17, with 2 x 4 bits"):
        bq.quantize(Foreign(packed), "mxfp8")


def test_a_producers_refusal_names_the_argument():
    tensor = pytest.importorskip("torch").ones(2, 32, requires_grad=True)
    with pytest.raises(TypeError, match=r"inputs\[1\] is a Foreign.*require gradient"):
        bq.transpose_fused(bq.ops.maximum, (X, Foreign(tensor)))


def test_a_jax_tracer_is_named(monkeypatch):
    class Tracer:
        def __dlpack__(self):
            raise AssertionError("a tracer has no memory")

    monkeypatch.setitem(sys.modules, "jax.core", SimpleNamespace(Tracer=Tracer))
    with pytest.raises(TypeError, match=r"x is a JAX tracer.*outside jax\.jit"):
        bq.quantize(Tracer(), "mxfp8")
    with pytest.raises(TypeError, match="amax is a JAX tracer"):
        bq.quantize(X, "nvfp4", amax=Tracer())


@pytest.fixture(params=[13, 14])
def cupy(request, monkeypatch):
    """As much of CuPy as says which stream is current. Its `from_dlpack` returns that handle."""
    current = [0]

    @contextmanager
    def using(handle):
        current.append(handle)
        yield
        current.pop()

    cuda = SimpleNamespace(Device=nullcontext, Stream=SimpleNamespace())
    if request.param == 13:
        cuda.ExternalStream = lambda handle, device: using(handle)
    else:
        cuda.Stream.from_external = lambda stream: using(stream.__cuda_stream__()[1])
    module = SimpleNamespace(cuda=cuda, __spec__=importlib.machinery.ModuleSpec("cupy", None))
    module.empty = module.from_dlpack = lambda *_: current[-1]
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(_arrays, "GPU_BACKENDS", {"cupy": CupyBackend})


@pytest.mark.parametrize("stream", [None, 77, SimpleNamespace(ptr=77)])
def test_cupy_allocates_and_imports_on_the_calls_stream(cupy, stream):
    on_gpu = SimpleNamespace(__dlpack_device__=lambda: (2, 0))
    expected = 0 if stream is None else 77
    assert CupyBackend(0, stream).empty((4,), "uint8") == expected
    assert _arrays.as_array("x", on_gpu, stream) == expected


def test_a_producer_on_a_gpu_is_given_the_calls_stream(gpu):
    x, stream, seen = gpu.put(X), gpu.torch.cuda.Stream(), []

    def recording(tensor):
        foreign = Foreign(tensor)
        foreign.__dlpack__ = lambda **o: seen.append(o["stream"]) or tensor.__dlpack__(**o)
        return foreign

    q = bq.quantize(recording(x), "nvfp4", amax=recording(gpu.put(np.float32(3))), stream=stream)
    stream.synchronize()
    assert seen == [stream.cuda_stream] * 2
    assert_same_result(gpu, q, spec.quantize(X, "nvfp4", amax=3.0))


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_the_specs_casts_take_tensors_from_any_device(device, dtype):
    torch = pytest.importorskip("torch")
    x = X.astype(dtype)
    tensor = torch.from_numpy(x.astype("f4")).to(device.name, getattr(torch, dtype.name))
    want, sizes = spec.quantize(x, "nvfp4"), {"group_rows": [20, 7]}
    assert_same_result(Host(), spec.quantize(tensor.clone().requires_grad_(), "nvfp4"), want)
    assert_same_result(Host(), spec.quantize_grouped(tensor[None], "nvfp4")[0], want)
    assert_same_bits(spec.amax(tensor), want.tensor_scale, "amax")
    assert_same_bits(spec.transpose(tensor), x.T, "the transpose")
    q = bq.quantize(tensor, "nvfp4", scale_layout="128x4")
    assert_same_bits(spec.dequantize(q), spec.dequantize(want), "values")
    assert_same_bits(spec.convert_scales(q, "linear").scales, want.scales, "scales")
    values = spec.dequantize(bq.quantize_grouped(tensor, "nvfp4", **sizes))
    assert_same_bits(values, spec.dequantize(spec.quantize_grouped(x, "nvfp4", **sizes)), "members")
