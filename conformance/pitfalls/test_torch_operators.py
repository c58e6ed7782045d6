"""The same kinds of fault, through the PyTorch operators."""

import numpy as np
import pytest

from support import cases
from support.calls import CALLS, X
from support.devices import Gpu
from support.views import every_other_column, left_half, transposed

torch = pytest.importorskip("torch")
operators = pytest.importorskip("blockquant.torch")

INPUTS = {
    "one element": X[:1, :1],
    "no rows": X[:0],
    "no columns": X[:, :0],
    "zeros": np.zeros_like(X),
    "subnormals": np.full_like(X, 2.0**-130),
    "special values": cases.special_values(32, cases.BFLOAT16),
}
each_operator = pytest.mark.parametrize(
    "make",
    [
        pytest.param(make, id=n)
        for n, make in CALLS["cpu"].items()
        if hasattr(operators, make(X).function)
    ],
)


@pytest.fixture
def put(device):
    def put(array):
        bits = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
        return bits.to(device.name).view(getattr(torch, array.dtype.name))

    return put


def check(call, place):
    call.check(Gpu(torch), call(call.placed(place), operators))


@each_operator
def test_edge_shapes_and_values(put, make):
    for x in INPUTS.values():
        check(make(x.copy()), put)


@each_operator
@pytest.mark.parametrize("view", [left_half, every_other_column, transposed])
def test_strided_inputs(put, make, view):
    check(make(X), lambda a: view(put, a) if a.ndim else put(a))
