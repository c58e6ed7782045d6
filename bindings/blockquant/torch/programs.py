"""A function over `ops` as the text of its program, also while torch.compile traces the call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from blockquant_spec.fusion.program_text import program_from
from blockquant_spec.fusion.tracing import Leaf, Program, Value, lift, trace

from .._graph.programs import Node, program_of


def program_text(function: Callable[..., Any] | Program, arguments: int) -> str:
    """Trace a function, and return the text of its program.

    Under torch.compile the function is called here, so that the compiler guards whatever it reads.
    The compiler cannot follow `trace`, which is given the resulting values as constants instead.
    """
    if not torch.compiler.is_dynamo_compiling():
        return trace(function, arguments).text
    if isinstance(function, Program):
        return function.text
    given = [Value("leaf", detail=Leaf(index)) for index in range(arguments)]
    listing = _Listing(given)
    result = listing.add(lift(function(*given), "the function's result"))
    return _text_of(arguments, tuple(listing.nodes), result)


def leaves_of(text: str, arguments: int) -> list[Leaf]:
    """Return what a program reads, in a way that torch.compile takes as a constant."""
    return [Leaf(argument, halves) for argument, halves in _leaves_of(text, arguments)]


class _Listing:
    """Lists each value once, operands first. The arguments have the first positions."""

    def __init__(self, given: list[Value]) -> None:
        self.nodes: list[Node] = []
        self._arguments = len(given)
        # torch.compile has no id() for an object that it made, so values are found by a search.
        # Keeping them by depth makes it short.
        self._seen = {1: [(value, position) for position, value in enumerate(given)]}

    def add(self, result: Value) -> int:
        """List a value and return its position. Recursion would overflow the compiler's stack."""
        waiting = [result]
        while (position := self._find(result)) is None:
            value = waiting[-1]
            operands = tuple([self._find(operand) for operand in value.operands])
            missing = [value.operands[at] for at, found in enumerate(operands) if found is None]
            if missing:
                waiting.append(missing[0])
                continue
            entry = (waiting.pop(), self._arguments + len(self.nodes))
            self._seen[value.depth] = [*self._seen.get(value.depth, []), entry]
            detail = guard_scalar(value.detail) if value.opcode == "constant" else value.detail
            self.nodes.append((value.opcode, operands, detail))
        return position

    def _find(self, value: Value) -> int | None:
        for other, position in self._seen.get(value.depth, []):
            if other is value:
                return position
        return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _text_of(arguments: int, nodes: tuple[Node, ...], result: int) -> str:
    return program_of(arguments, nodes, result).text


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _leaves_of(text: str, arguments: int) -> tuple[tuple[int, tuple[int, ...]], ...]:
    return tuple(
        (leaf.argument, leaf.halves) for leaf in trace(program_from(text), arguments).leaves
    )
