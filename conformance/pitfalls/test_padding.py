"""Output bytes that a kernel never writes, and so keep what the buffer held."""

from functools import partial

import numpy as np
import pytest

import blockquant as bq
import blockquant_spec as spec
from blockquant._arrays.numpy import NumpyBackend
from blockquant._arrays.torch import TorchBackend
from support import cases
from support.calls import HOST, Call, each_backends_call, unchanged

NAN_SCALE = 0x7F


def prefilled(array):
    return {"poison": NAN_SCALE}


@pytest.fixture(autouse=True)
def new_weights_are_prefilled(monkeypatch):
    """The calls that make 4-bit weights take no `out`."""
    empty = bq.Int4Weights.empty

    def prefilled_empty(*arguments):
        weights = empty(*arguments)
        for array in (weights.data, weights.scales, weights.zeros):
            array.view(np.uint8)[...] = NAN_SCALE
        return weights

    monkeypatch.setattr(bq.Int4Weights, "empty", prefilled_empty)


def test_one_swizzled_scale_comes_with_511_zeros(device):
    x, layout = np.full((1, 16), 6, cases.BFLOAT16), {"scale_layout": "128x4"}
    for call in (
        Call("quantize", x, "nvfp4", **layout),
        Call("quantize", x.T.copy(), "nvfp4", direction="col", **layout),
        Call("quantize_grouped", x[np.newaxis], "nvfp4", **layout),
        Call("quantize_fused", unchanged, (x,), "nvfp4", **layout),
        Call("convert_scales", spec.quantize(x, "nvfp4"), "128x4"),
    ):
        assert call.expected.scales[:512].tolist() == [0x7E] + [0] * 511
        call.check_each_kernel(device, output=prefilled)


@each_backends_call
@pytest.mark.parametrize("shape", [(1, 1), (131, 45)], ids=str)
def test_every_byte_is_written(device, make, shape):
    make(cases.random_values(shape, cases.BFLOAT16, 0)).check_each_kernel(device, output=prefilled)


@each_backends_call
def test_no_result_depends_on_what_new_memory_held(device, make, monkeypatch):
    """This covers results with no `out`, workspaces, and the padding of prepacked weights."""
    call = make(cases.random_values((131, 45), cases.BFLOAT16, 0))
    inputs, backend = (
        call.placed(device.put),
        TorchBackend if device.name == "cuda" else NumpyBackend,
    )

    def all_ones(_, shape, dtype, zeroed=False):
        """As floats of any width these are NaN, which no multiplication by zero removes."""
        bits = np.full(shape, 0 if zeroed else -1, f"i{np.dtype(dtype).itemsize}")
        return device.put(bits.view(dtype))

    monkeypatch.setattr(backend, "empty", all_ones)
    for kernel, result in call.each_kernel(device, partial(call, inputs)):
        call.check(device, result, kernel.name)


@pytest.mark.parametrize(("name", "byte"), [("mxfp4", 0x08), ("mxfp6_e2m3", 0x20)])
@pytest.mark.parametrize("direction", ["row", "col", "transpose"])
def test_spare_bits_are_zero_where_a_zeros_code_is_not(device, name, byte, direction):
    recipe = spec.recipe(name).replace(zero_sign="not_positive")
    call = Call("quantize", np.zeros((1, 1), cases.BFLOAT16), recipe, direction=direction)
    assert call.expected.data.tolist() == [[byte]]
    call.check_each_kernel(device)


def test_4_bit_weights_are_padded_with_zeros():
    call = Call("quantize_int4", np.full((1, 1), 15, np.float32))
    assert call.expected.data.ravel().tolist() == [15] + [0] * 127
    assert call.expected.scales.ravel().tolist() == [1] + [0] * 31
    call.check_each_kernel(HOST)
