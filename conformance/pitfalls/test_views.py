"""Arrays whose memory is not simply their values in order, as inputs and as outputs."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import blockquant_spec as spec
from blockquant.selftest.cases import with_each_array
from support import cases
from support.calls import CALLS, HOST, X, arrays_in, each_backends_call, each_call
from support.devices import Guarded
from support.views import every_other_column, every_other_row, left_half, transposed

SQUARE = cases.random_values((64, 64), cases.BFLOAT16, 0)


def backwards(a):
    return np.flip(np.flip(a).copy()) if a.ndim else a


def rows_backwards(a):
    return a[::-1].copy()[::-1] if a.ndim else a


def byte_swapped(a):
    return a.astype(a.dtype.newbyteorder())


def read_only(a):
    a = a.view()
    a.flags.writeable = False
    return a


def repeated(a):
    return as_strided(a, strides=(0, *a.strides[1:])) if a.ndim else a


@each_backends_call
@pytest.mark.parametrize("view", [left_half, every_other_column, every_other_row, transposed])
def test_strided_inputs(device, make, view):
    call = make(SQUARE)
    call.check_each_kernel(device, lambda a: view(device.put, a) if a.ndim else device.put(a))
    call.check(HOST, call(call.placed(lambda a: view(np.array, a) if a.ndim else a), spec))


@each_call
@pytest.mark.parametrize("view", [backwards, rows_backwards, byte_swapped, read_only])
@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_inputs_that_only_numpy_has(make, view, dtype):
    call = make(SQUARE.astype(dtype))
    call.check_each_kernel(HOST, view)
    call.check(HOST, call(call.placed(view), spec))


@each_backends_call
@pytest.mark.parametrize("steps", [(0, 1), (1, 0), (1, 1), (24, 1)], ids=str)
def test_an_input_that_overlaps_itself(device, make, steps):
    placement = 0, SQUARE.dtype, SQUARE.shape, [step * SQUARE.itemsize for step in steps]
    memory = SQUARE.ravel().view(np.uint8)
    x = HOST.window(memory, *placement).copy()
    view = device.window(device.put(memory), *placement)
    make(x).check_each_kernel(device, lambda a: view if a is x else device.put(a))


def outputs_of(call):
    """The arrays that a call writes into `out`."""
    arrays = arrays_in(call.expected) if call.takes_out else {}
    return [arrays["result.scales"]] if call.op == "convert_scales" else [*arrays.values()]


each_call_with_out = pytest.mark.parametrize(
    "make",
    [pytest.param(make, id=name) for name, make in CALLS["cpu"].items() if make(X).takes_out],
)


@each_call_with_out
@pytest.mark.parametrize("view", [backwards, rows_backwards, byte_swapped, read_only, repeated])
def test_an_output_that_is_not_plain_is_refused(make, view):
    call = make(X)
    for chosen in outputs_of(call):
        buffers = {
            id(a): Guarded(HOST, a.shape, a.dtype) for a in arrays_in(call.expected).values()
        }
        odd = view(buffers[id(chosen)].array)
        if odd.flags.c_contiguous and odd.flags.writeable and odd.dtype.isnative:
            continue

        def output(array, chosen=chosen, odd=odd, buffers=buffers):
            return odd if array is chosen else buffers[id(array)].array

        with pytest.raises(ValueError, match=r"out.* (has strides|is read-only or byte-swapped)"):
            call(out=with_each_array(call.expected, output))
        for buffer in buffers.values():
            buffer.assert_untouched()


def overlapping(device, first, second):
    """Arrays like these two, the second starting in the last 16 bytes of the first."""
    start = (first.nbytes - 1) // 16 * 16
    memory = np.zeros((start + second.nbytes) // 16 * 16 + 16, np.uint8)
    memory[: first.nbytes] = first.ravel().view(np.uint8)
    memory = device.put(memory)
    return {
        id(array): device.window(memory, at, array.dtype, array.shape, array.copy().strides)
        for array, at in ((first, 0), (second, start))
    }


@each_backends_call
def test_an_output_that_overlaps_another_array_is_refused(device, make):
    """Group sizes on the host are copied first, and so are weights that are packed or realigned."""
    call = make(X)
    inputs = [
        array
        for name, array in arrays_in(call.inputs).items()
        if not (array.ndim == 1 and array.dtype.kind == "i") and array.dtype != np.int32
        if not (call.op == "convert_scales" and name.endswith("data"))
        if not (call.op.endswith("_int4") and name.endswith(("data", "scales", "zeros")))
        if not (call.op == "matmul" and name.startswith("result.0.1."))
    ]
    outputs = outputs_of(call)
    for pair in [*itertools.product(inputs, outputs), *itertools.combinations(outputs, 2)]:
        shared = overlapping(device, *pair)

        def place(array, shared=shared):
            return shared[id(array)] if id(array) in shared else device.put(array)

        with pytest.raises(ValueError, match="overlaps"):
            call(call.placed(place), out=with_each_array(call.expected, place))


@pytest.mark.parametrize("name", ["dequantize_int4", "matmul_int4"])
@pytest.mark.parametrize("field", ["data", "scales", "zeros"])
def test_an_output_that_overlaps_4_bit_weights_is_refused(name, field):
    call = CALLS["cpu"][name](X)
    weights = call.inputs[0][-1]
    shared = overlapping(HOST, getattr(weights, field), call.expected)
    object.__setattr__(weights, field, shared[id(getattr(weights, field))])
    with pytest.raises(ValueError, match="overlaps"):
        call(out=shared[id(call.expected)])
