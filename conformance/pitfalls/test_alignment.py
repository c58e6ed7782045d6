"""Vector loads and stores at addresses and pitches that are not multiples of 16 bytes."""

import numpy as np
import pytest

from support import cases
from support.calls import X, arrays_in, each_backends_call
from support.devices import Guarded


def moved(device, chosen):
    """One element on a GPU. On the CPU, where any address will do, one byte and one element."""
    return [1] if device.name == "cuda" else sorted({1, chosen.itemsize})


@each_backends_call
def test_each_input_misaligned_in_turn(device, make):
    call = make(X)
    for chosen in arrays_in(call.inputs).values():
        for offset in moved(device, chosen):

            def place(array, chosen=chosen, offset=offset):
                return Guarded.holding(device, array, offset=offset * (array is chosen)).array

            call.check_each_kernel(device, place)


@each_backends_call
def test_each_output_misaligned_in_turn(device, make):
    call = make(X)
    for chosen in arrays_in(call.expected).values():
        for offset in moved(device, chosen):

            def output(array, chosen=chosen, offset=offset):
                return {"offset": offset * (array is chosen)}

            call.check_each_kernel(device, output=output)


@each_backends_call
@pytest.mark.parametrize(("cols", "gap"), [(46, 0), (32, 14)], ids=["dense", "with a gap"])
def test_a_pitch_of_92_bytes(device, make, cols, gap):
    call = make(cases.random_values((144, cols), cases.BFLOAT16, 0))

    def placement(array):
        return {"gap": gap * (array.shape == (144, cols) and array.dtype == cases.BFLOAT16)}

    def place(array):
        return Guarded.holding(device, np.asarray(array), **placement(array)).array

    outputs = {"dequantize": placement, "fake_quantize": placement}
    outputs["matmul"] = lambda _: {"gap": 6}  # It has 40 columns.
    call.check_each_kernel(device, place, outputs.get(call.op))
