"""Turns a function and its inputs into a bq_expression."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from blockquant_spec._support import fused_arguments
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.fused_arguments import Shape, Window
from blockquant_spec.fusion.tracing import Program, is_number, to_float32, trace

from .._arrays.base import HOST, Place, View, adopt
from ..plans import offer_packaged_nvrtc
from .library import Struct, ffi, lib
from .operands import FLOAT_TYPES, float_type

_new_expression = Struct("bq_expression")


class Expression(NamedTuple):
    struct: Any
    shape: Shape
    dtype: str
    place: Place  # that of the first input with an axis


class _Layout(NamedTuple):
    """All of a bq_expression but its addresses and scalars."""

    shape: Shape
    dtype: str
    instructions: Any
    inputs: list[tuple[int, int, int, Shape]]  # argument, offset in bytes, bq_dtype, strides
    scalars: list[int]  # arguments


@in_default_float_mode
def expression(
    function: Callable[..., Any] | Program, inputs: Any, dtype: Any, stream: Any, keep: list[Any]
) -> Expression:
    given = fused_arguments.input_list(inputs)
    program = trace(function, len(given))
    numbers, arrays, place = {}, {}, None
    for index, each in enumerate(given):
        if not is_number(each):
            each, kind = adopt(f"inputs[{index}]", each)
            view = kind.view(each)
            if view.shape or view.device != HOST:
                arrays[index] = each, view
                place = place or (kind(view.device, stream) if view.shape else None)
                continue
            if not is_number(each := each.item()):
                raise TypeError(f"inputs[{index}] is {each!r}; expected an array or a number")
        numbers[index] = float(to_float32(each))
    if place is None:
        raise ValueError("inputs has no array; expected at least one, with at least one axis")
    if place.on_gpu:
        offer_packaged_nvrtc()

    addresses = {}
    described: list[Any] = [None] * len(given)
    for index, (array, view) in arrays.items():
        name = f"inputs[{index}]"
        address, strides = strided(name, array, view, float_type(name, view)[1], place, keep)
        addresses[index], described[index] = address, (tuple(view.shape), view.dtype, strides)
    layout = _layout(program, tuple(described), dtype)
    keep.append(layout)
    struct = _new_expression(
        FLOAT_TYPES[layout.dtype][0],
        layout.instructions,
        len(layout.instructions),
        len(layout.shape),
        layout.shape,
        len(layout.inputs),
        len(layout.scalars),
        [(addresses[index] + offset, *rest) for index, offset, *rest in layout.inputs],
        [numbers[index] for index in layout.scalars],
    )
    return Expression(struct, layout.shape, layout.dtype, place)


def strided(
    argument: str, array: Any, view: View, element_bytes: int, place: Place, keep: list[Any]
) -> tuple[int, Shape]:
    """An address, and strides in elements. Only an array that has no such strides is copied."""
    strides = view.strides or ()
    if view.device != place.device or any(each < 0 or each % element_bytes for each in strides):
        array, view = place.read(argument, array)
    keep.append(array)
    if view.strides is None:
        return view.address, row_major_strides(view.shape)
    return view.address, tuple(each // element_bytes for each in view.strides)


def row_major_strides(shape: Sequence[int]) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


@lru_cache(maxsize=1024)
def _layout(program: Program, arrays: tuple[Any, ...], dtype: Any) -> _Layout:
    """`arrays` has the shape, dtype and strides of each argument, or None for a number."""
    shapes, dtypes, _ = zip(*(each or ((), "float32", ()) for each in arrays), strict=True)
    shape, name, windows = fused_arguments.signature(program, shapes, dtypes, dtype)
    inputs = list(dict.fromkeys(window for window in windows if arrays[window.argument]))
    scalars = list(dict.fromkeys(window.argument for window in windows if window not in inputs))
    fused_arguments.check_counts(len(inputs), len(scalars))
    instructions = []
    for opcode, operands in program.instructions:
        if opcode == "leaf":
            window = windows[operands[0]]
            opcode = "input" if window in inputs else "scalar"
            operands = (inputs.index(window) if window in inputs else scalars.index(window[0]),)
        instructions.append((getattr(lib, f"BQ_OP_{opcode.upper()}"), *operands))
    fields = [_input_fields(window, len(shape), *arrays[window.argument][1:]) for window in inputs]
    return _Layout(shape, name, ffi.new("bq_instruction[]", instructions), fields, scalars)


def _input_fields(
    window: Window, rank: int, dtype: str, strides: Shape
) -> tuple[int, int, int, Shape]:
    code, element_bytes = FLOAT_TYPES[dtype]
    has_offset = window.start and 0 not in window.shape
    offset = window.start * strides[-1] * element_bytes if has_offset else 0
    own = (0 if size == 1 else each for size, each in zip(window.shape, strides, strict=True))
    return window.argument, offset, code, (*[0] * (rank - len(strides)), *own)
