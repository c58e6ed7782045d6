"""Finds a function's program quickly, when an earlier function has built the same values.

The function is still called each time, since what it reads from a closure or a global may change.
Only the writing of its instructions is saved, which is most of the time of a trace.
"""

import struct
from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from typing import Any, TypeAlias, TypeVar, cast

from blockquant_spec._support.float_mode import in_default_float_mode
from blockquant_spec._support.fused_arguments import Function, Inputs, input_list
from blockquant_spec.fusion.tracing import Leaf, Program, Value, lift, trace

_Call = TypeVar("_Call", bound=Callable[..., Any])

# A Value's opcode, the positions of its operands, and its detail. The arguments come first.
Node: TypeAlias = tuple[str, tuple[Any, ...], Any]

_DOUBLE = struct.Struct("d")


def traced_first(call: _Call) -> _Call:
    """Give a fused call the program of its function, which unlike the function has a signature."""

    @wraps(call)
    def with_program(function: Function, inputs: Inputs, *arguments: Any, **keywords: Any) -> Any:
        if callable(function):
            function = _traced(function, len(input_list(inputs)))
        return call(function, inputs, *arguments, **keywords)

    return cast(_Call, with_program)


def program_of(arguments: int, nodes: Iterable[Node], result: int) -> Program:
    """Return the program whose value is that of one of these nodes."""

    def function(*given: Value) -> Value:
        values = list(given)
        for opcode, operands, detail in nodes:
            values.append(Value(opcode, tuple(values[position] for position in operands), detail))
        return values[result]

    return trace(function, arguments)


@in_default_float_mode
def _traced(function: Callable[..., Any], arguments: int) -> Program:
    given = [Value("leaf", (), leaf) for leaf in _leaves(arguments)]
    positions = {id(value): position for position, value in enumerate(given)}
    result = lift(function(*given), "the function's result")
    nodes: list[Node] = []
    position = _listed(result, positions, nodes)
    return _cached_program(arguments, tuple(nodes), position)


@lru_cache(maxsize=32)
def _leaves(count: int) -> list[Leaf]:
    return [Leaf(index) for index in range(count)]


def _listed(value: Value, positions: dict[int, int], nodes: list[Node]) -> int:
    """List a value once, after its operands, and return its position.

    A constant is listed as its bits, since -0.0 equals 0.0 and a NaN equals nothing.
    """
    if (position := positions.get(id(value))) is None:
        operands: tuple[int, ...] = ()
        for operand in value.operands:
            operands += (_listed(operand, positions, nodes),)
        opcode, detail = value.opcode, value.detail
        nodes.append((opcode, operands, _DOUBLE.pack(detail) if opcode == "constant" else detail))
        position = positions[id(value)] = len(positions)
    return position


@lru_cache(maxsize=1024)
def _cached_program(arguments: int, nodes: tuple[Node, ...], result: int) -> Program:
    with_numbers = [
        (opcode, operands, _DOUBLE.unpack(detail)[0] if opcode == "constant" else detail)
        for opcode, operands, detail in nodes
    ]
    return program_of(arguments, with_numbers, result)
