"""The spec takes other frameworks' arrays, from any device, and gives what numpy's would give."""

import numpy as np
import pytest

import blockquant_spec as spec
from blockquant_spec import ops
from support.devices import assert_same_bits

X = np.random.default_rng(0).standard_normal((16, 64), np.float32).astype("bfloat16")
CODES = np.arange(X.size, dtype=np.uint8).reshape(X.shape) % 16
TILES = CODES.view(np.int8).reshape(2, 8, 8, 8) - np.int8(8)
Q = spec.quantize(X, "nvfp4", scale_layout="128x4")
W = spec.quantize_int4(X, group_size=32)


class OnDevice:
    """Like a CuPy array, it reaches the host only through get()."""

    __cuda_array_interface__ = None

    def __init__(self, array):
        self.get, self.dtype, self.shape = array.copy, array.dtype, array.shape

    def __array__(self, *arguments, **options):
        raise TypeError("no implicit conversion")

    def __float__(self):
        return float(self.get())


def torch_tensor(array, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU: torch has none")
    data = torch.tensor(array.reshape(-1).view(np.uint8), device=device)
    tensor = data.view(getattr(torch, array.dtype.name)).reshape(array.shape)
    return tensor.requires_grad_(array.dtype == "bfloat16")


@pytest.fixture(params=["cpu", "cuda", "stand-in"])
def convert(request):
    if request.param == "stand-in":
        return OnDevice
    return lambda array: torch_tensor(array, request.param)


def moved(q, to):
    return spec.Quantized(
        q.recipe, q.shape, to(q.data), to(q.scales), to(q.tensor_scale), scale_layout="128x4"
    )


CALLS = {
    "encode": lambda to: spec.E4M3.encode(to(X), random=to(CODES * 16)),
    "decode": lambda to: spec.E2M1.decode(to(CODES)),
    "philox": lambda to: spec.philox([to(CODES), 1, 2, 3], (4, 5)),
    "evaluate": lambda to: spec.evaluate(ops.fma, (to(X), to(X[0]), to(np.array(X[0, 0])))),
    "quantize_int4": lambda to: spec.quantize_int4(to(X)).data,
    "pack_int4": lambda to: spec.dequantize_int4(
        spec.pack_int4(*map(to, (CODES, *X.reshape(-1, 16, 2)[:2])))
    ),
    "Int4Weights": lambda to: (
        spec.Int4Weights(W.shape, 32, *map(to, (W.data, W.scales, W.zeros))).scales
    ),
    "matmul_int4": lambda to: spec.matmul_int4(to(X), W),
    "pack": lambda to: spec.pack(to(X), (3, 5)),
    "unpack": lambda to: spec.unpack(to(TILES), (16, 64)),
    "mmt4d": lambda to: spec.mmt4d(to(TILES), to(TILES), "s8s8", acc=to(TILES[:, :2].astype("i4"))),
    "scaled_matmul": lambda to: np.asarray(spec.scaled_matmul(moved(Q, to), moved(Q, to))),
    "admits": lambda to: spec.scaled_matmul(Q, Q, "bfloat16").admits(to(X[:, :16].copy())),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_gives_what_it_gives_for_numpy(convert, name):
    assert_same_bits(CALLS[name](convert), CALLS[name](np.asarray), name)


def test_the_oracle_takes_them(convert):
    assert spec.explain(convert(X), moved(Q, convert)).matches


def test_torch_codes_are_unpacked_on_their_device():
    for recipe in ("mxfp4", "mxfp6_e2m3", "mxfp8"):
        q = spec.quantize(X[:, :37], recipe)
        codes = spec.Quantized(recipe, q.shape, torch_tensor(q.data, "cpu"), q.scales).codes()
        assert_same_bits(codes.numpy(), q.codes(), recipe)
