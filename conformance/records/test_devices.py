"""`device` and `to` of the records, on a GPU and on a stand-in for CuPy."""

import copy
import pickle
import subprocess
import sys
import types
from contextlib import contextmanager

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec._support.arrays import host_array
from support.devices import assert_same_bits
from support.paths import ROOT

X = np.random.default_rng(0).standard_normal((6, 64), np.float32).astype("bfloat16")
RECORDS = {
    "Quantized": spec.quantize(X, "nvfp4", scale_layout="128x4"),
    "no tensor scale": spec.quantize(X, "fp8_1x128"),
    "Grouped": spec.quantize_grouped(X, "nvfp4", group_rows=[3, 3]),
    "Int4Weights": spec.quantize_int4(X, group_size=32),
}
RECORDS["Quantized"].unquantized = X[::-1]
each_record = pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)


class CupyArray:
    """Like a CuPy array, it has a device and reaches the host only through get()."""

    __cuda_array_interface__ = None
    current = 0

    def __init__(self, array):
        self.host = array.get() if isinstance(array, CupyArray) else array.copy()
        self.dtype, self.shape, self.nbytes = array.dtype, array.shape, array.nbytes
        self.device = types.SimpleNamespace(id=CupyArray.current)

    def get(self):
        return self.host.copy()

    def __array__(self, *arguments, **options):
        raise TypeError("no implicit conversion")


@pytest.fixture
def only_cupy(monkeypatch):
    @contextmanager
    def device(ordinal):
        with monkeypatch.context() as patch:
            patch.setattr(CupyArray, "current", ordinal)
            yield

    cupy = types.SimpleNamespace(asarray=CupyArray, cuda=types.SimpleNamespace(Device=device))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "torch", None)


def arrays(record):
    return {name: value for name, value in vars(record).items() if hasattr(value, "dtype")}


def assert_holds(got, want, kind, device):
    assert (type(got), repr(got), got.device) == (type(want), repr(want), device)
    assert arrays(got).keys() == arrays(want).keys()
    for name, array in arrays(got).items():
        assert isinstance(array, kind), name
        assert_same_bits(host_array(name, array), getattr(want, name), name)


@each_record
def test_arrays_that_are_already_there_are_shared(record):
    assert_holds(record.to("cpu"), record, np.ndarray, "cpu")
    assert np.shares_memory(record.to("cpu").data, record.data)


@each_record
def test_cupy_holds_them_when_torch_is_missing(record, only_cupy):
    assert_holds(record.to("cuda"), record, CupyArray, "cuda:0")
    assert_holds(record.to("cuda:1"), record, CupyArray, "cuda:1")
    assert_holds(record.to("cuda").to("cpu"), record, np.ndarray, "cpu")
    assert record.device == "cpu"


@each_record
def test_cupy_arrays_stay_cupys_beside_torch(record, only_cupy, monkeypatch):
    there = record.to("cuda")
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace())
    assert_holds(there.to("cuda:2"), record, CupyArray, "cuda:2")


@pytest.mark.parametrize("name", ["Quantized", "Grouped"])
def test_tensors_are_made_for_a_gpu_and_stay_tensors_on_the_cpu(name, monkeypatch):
    torch, asked = pytest.importorskip("torch"), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: asked.append(device) or tensor)
    tensors = RECORDS[name].to(torch.device("cuda", 1))
    assert asked == ["cuda:1"] * len(arrays(tensors))
    assert_holds(tensors.to(torch.device("cpu")), RECORDS[name], torch.Tensor, "cpu")


@each_record
def test_on_a_gpu(record, gpu):
    there, name = record.to("cuda"), f"cuda:{gpu.torch.cuda.current_device()}"
    assert_holds(there, record, gpu.torch.Tensor, name)
    assert all(array.is_cuda for array in arrays(there).values())
    assert there.to(name).data is there.data
    assert_holds(pickle.loads(pickle.dumps(there)), record, gpu.torch.Tensor, name)
    on_host = np.ndarray if isinstance(record, spec.Int4Weights) else gpu.torch.Tensor
    assert_holds(there.to("cpu"), record, on_host, "cpu")
    rows = [2, 3] if isinstance(record, spec.Grouped) else None
    assert_same_bits(*(spec.matmul(X, q, group_rows=rows) for q in (there, record)), "matmul")


def test_int4_weights_on_a_device_still_serve_the_spec(only_cupy, tmp_path):
    weights = RECORDS["Int4Weights"]
    there = weights.to("cuda:1")
    assert there.nbytes == weights.nbytes
    there.save(tmp_path / "w.npz")
    assert_holds(spec.Int4Weights.load(tmp_path / "w.npz"), weights, np.ndarray, "cpu")
    for clone in (pickle.loads(pickle.dumps(there)), copy.deepcopy(there)):
        assert_holds(clone, weights, CupyArray, "cuda:1")
    assert_same_bits(spec.dequantize_int4(there), spec.dequantize_int4(weights), "values")
    for function in (spec.matmul_int4, spec.matmul):
        assert_same_bits(function(X, there), function(X, weights), function.__name__)
    assert there.to("cpu").data.ctypes.data % 64 == 0


@each_record
def test_errors(record, monkeypatch):
    for device in ("gpu", "cuda:-1", "mps", 0, None):
        with pytest.raises(ValueError, match=f"device is {device!r}; expected 'cpu', 'cuda'"):
            record.to(device)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ModuleNotFoundError, match="torch or CuPy, and neither is installed"):
        record.to("cuda")


def test_no_framework_is_imported_for_the_cpu():
    program = """
import sys, numpy, blockquant_spec as spec
assert spec.quantize(numpy.ones((1, 32), "f4"), "nvfp4").to("cpu").device == "cpu"
assert not {"torch", "cupy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "spec", check=True)


@each_record
def test_a_torch_that_finds_no_gpu_says_so(record, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch").cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"device is 'cuda', but torch .* finds no GPU"):
        record.to("cuda")
