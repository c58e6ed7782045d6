"""Turns a function and its inputs into a bq_expression."""

from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from blockquant_spec._support import fused_arguments
from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.floats import FloatType
from blockquant_spec._support.fused_arguments import Function, Inputs, Shape, Window
from blockquant_spec.fusion.tracing import Program, is_number, to_float32, trace

from .._arrays import view_of
from .._arrays.base import HOST, Stream, View
from ..plans import offer_packaged_nvrtc
from .call import FLOAT_FORMATS, Call, float_format
from .library import CData, Struct, ffi, lib

_new_expression = Struct("bq_expression")


class _Argument(NamedTuple):
    """An array as the kernel will read it. A number has no axes."""

    shape: Shape = ()
    dtype: str = "float32"
    strides: Shape | None = None  # in elements; None for a number


class _Input(NamedTuple):
    """A bq_input, but for the address of its argument."""

    argument: int
    offset: int  # in bytes
    dtype: int
    strides: Shape


class _Layout(NamedTuple):
    """A bq_expression, but for its addresses and scalars."""

    shape: Shape
    dtype: str
    instructions: CData
    inputs: list[_Input]
    scalars: list[int]  # the position of each among the arguments


class Expression:
    """A traced function and its checked inputs. The first with an axis decides where it runs."""

    @in_default_float_mode
    def __init__(
        self,
        op: str,
        function: Function,
        inputs: Inputs,
        dtype: FloatType,
        stream: Stream,
        threads: int | None,
    ) -> None:
        given, call = fused_arguments.input_list(inputs), None
        program, arguments = trace(function, len(given)), [_Argument()] * len(given)
        self._numbers: dict[int, float] = {}
        self._views: dict[int, View] = {}
        for index, value in enumerate(given):
            if not is_number(value):
                view = view_of(f"inputs[{index}]", value, stream)
                if view.shape and call is None:
                    call = Call(op, view.backend(view.device, stream), threads)
                    stream = call.stream
                if view.shape or view.device != HOST:
                    self._views[index] = view
                    continue
                if not is_number(value := view.array.item()):
                    raise TypeError(f"inputs[{index}] is {value!r}; expected an array or a number")
            self._numbers[index] = float(to_float32(value))
        if call is None:
            raise ValueError("inputs has no array; expected at least one, with at least one axis")
        if call.backend.on_gpu:
            offer_packaged_nvrtc()
        for index, view in self._views.items():
            name = f"inputs[{index}]"
            strides = element_strides(call.view(name, view), float_format(name, view).itemsize)
            arguments[index] = _Argument(view.shape, view.dtype, strides)
        self._layout = _layout(program, tuple(arguments), dtype)
        self.call, self.shape, self.dtype = call, self._layout.shape, self._layout.dtype

    @in_default_float_mode  # cffi rounds the scalars to float32.
    def struct(self) -> CData:
        """Return the bq_expression. Inputs whose strides the kernel cannot follow are copied."""
        layout = self._layout
        addresses = {
            index: strided_address(self.call, view, FLOAT_FORMATS[view.dtype].itemsize)
            for index, view in self._views.items()
        }
        if recording := self.call.recording:
            recording.structs.append(layout.instructions)
            recording.windows |= {(addresses[at], by) for at, by, *_ in layout.inputs if by}
        return _new_expression(
            dtype=FLOAT_FORMATS[layout.dtype].code,
            program=layout.instructions,
            length=len(layout.instructions),
            rank=len(layout.shape),
            shape=layout.shape,
            input_count=len(layout.inputs),
            scalar_count=len(layout.scalars),
            inputs=[
                {"data": addresses[argument] + offset, "dtype": dtype, "strides": strides}
                for argument, offset, dtype, strides in layout.inputs
            ],
            scalars=[self._numbers[index] for index in layout.scalars],
        )


def strided_address(call: Call, view: View, itemsize: int) -> int:
    """Return the address of an input's elements, which lie at its `element_strides`."""
    return call.read(view, in_place=_has_usable_strides(view, itemsize)).address


def element_strides(view: View, itemsize: int) -> Shape:
    """Return an input's strides in elements, or those of its copy if it must be copied."""
    if view.strides is not None and _has_usable_strides(view, itemsize):
        return tuple(stride // itemsize for stride in view.strides)
    return row_major_strides(view.shape)


def _has_usable_strides(view: View, itemsize: int) -> bool:
    strides = view.strides
    return view.is_plain and not (strides and any(step < 0 or step % itemsize for step in strides))


def row_major_strides(shape: Shape) -> Shape:
    return tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1] if shape else ()


@lru_cache(maxsize=1024)
def _layout(program: Program, arguments: tuple[_Argument, ...], dtype: FloatType) -> _Layout:
    shapes, dtypes, strides = zip(*arguments, strict=True)
    shape, name, windows = fused_arguments.signature(program, shapes, dtypes, dtype)
    inputs = list(
        dict.fromkeys(window for window in windows if strides[window.argument] is not None)
    )
    scalars = list(dict.fromkeys(window.argument for window in windows if window not in inputs))
    fused_arguments.check_counts(len(inputs), len(scalars))
    instructions = []
    for opcode, operands in program.instructions:
        if opcode == "leaf":
            window = windows[operands[0]]
            opcode = "input" if window in inputs else "scalar"
            operands = (
                inputs.index(window) if window in inputs else scalars.index(window.argument),
            )
        instructions.append((getattr(lib, f"BQ_OP_{opcode.upper()}"), *operands))
    fields = [_input(window, len(shape), arguments[window.argument]) for window in inputs]
    return _Layout(shape, name, ffi.new("bq_instruction[]", instructions), fields, scalars)


def _input(window: Window, rank: int, argument: _Argument) -> _Input:
    """Describe the window of an argument. Missing axes and those of size 1 are broadcast."""
    (code, itemsize), strides = FLOAT_FORMATS[argument.dtype], argument.strides or ()
    has_offset = window.start and 0 not in window.shape
    offset = window.start * strides[-1] * itemsize if has_offset else 0
    own = (0 if size == 1 else stride for size, stride in zip(window.shape, strides, strict=True))
    return _Input(window.argument, offset, code, (*[0] * (rank - len(strides)), *own))
