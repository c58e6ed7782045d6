"""Turns a Python function over `ops` into a program.

torch.compile follows the code that builds a Value, so that code keeps to plain Python.
"""

import dataclasses
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._support.float_mode import in_default_float_mode

MAX_INSTRUCTIONS = 128
TEXT_VERSION = 1


class Leaf(NamedTuple):
    """An argument of the function, or a part of it."""

    argument: int
    halves: tuple[int, ...] = ()  # which half of the last axis, then which half of that


class Instruction(NamedTuple):
    """One step of a program."""

    opcode: str
    # The operands are the positions of earlier instructions. But that of a "leaf" is an index into
    # the leaves, and that of a "constant" is its float32 bits.
    operands: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function, as `trace` returns it. Printing it lists its instructions.

    Attributes:
        arguments: How many inputs it takes.
        leaves: The inputs, or halves of them, that it reads.
        instructions: Its steps. The program's value is that of the last one.
        splits: The sets of leaves that `ops.halves` cut together, whose widths must agree.
        text: The form that saved models hold, which program_text.py reads.
    """

    arguments: int
    leaves: tuple[Leaf, ...]
    instructions: tuple[Instruction, ...]
    splits: frozenset[frozenset[Leaf]]
    text: str = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        splits = sorted(" ".join(map(_leaf_text, sorted(split))) for split in self.splits)
        steps = [" ".join([opcode, *map(str, operands)]) for opcode, operands in self.instructions]
        lists = map(",".join, (map(_leaf_text, self.leaves), splits, steps))
        object.__setattr__(self, "text", ";".join([f"{TEXT_VERSION};{self.arguments}", *lists]))

    def __str__(self) -> str:
        lines = []
        for position, (opcode, operands) in enumerate(self.instructions):
            text = f"{opcode}({', '.join(f'v{operand}' for operand in operands)})"
            if opcode == "leaf":
                argument, halves = self.leaves[operands[0]]
                text = f"inputs[{argument}]" + "".join(f".half({half})" for half in halves)
            elif opcode == "constant":
                text = str(np.uint32(operands[0]).view(np.float32))
            lines.append(f"v{position} = {text}")
        return "\n".join(lines)


def _leaf_text(leaf: Leaf) -> str:
    return ".".join(map(str, (leaf.argument, *leaf.halves)))


def _operator(opcode: str, swapped: bool = False) -> Callable[["Value", Any], Any]:
    return lambda a, b: apply(opcode, b, a) if swapped else apply(opcode, a, b)


class Value:
    """Stands for one float32 of each element. A traced function gets these as its arguments."""

    __slots__ = ("depth", "detail", "opcode", "operands")
    __array_ufunc__ = None  # so that a numpy scalar on the left defers to the operators here

    def __init__(self, opcode: str, operands: tuple["Value", ...] = (), detail: Any = None) -> None:
        self.opcode, self.operands = opcode, operands
        self.detail = detail  # a Leaf, a constant's value, or which "half"
        self.depth = 1
        for operand in operands:
            if operand.depth >= self.depth:
                self.depth = operand.depth + 1
        if self.depth > MAX_INSTRUCTIONS:
            _refuse_length()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> "Value":
        return apply("negate", self)

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __and__(self, other: Any) -> "Value":
        return apply("where", self, apply("not_equal", other, 0), 0)

    def __or__(self, other: Any) -> "Value":
        return apply("where", self, 1, apply("not_equal", other, 0))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Value":
        return apply("equal", self, 0)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "an expression has no value while it is traced; use ops.where, ops.minimum, "
            "ops.maximum, & and | in place of if, min, max, and and or"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("an expression has no value while it is traced; use the functions of ops")

    def __array_function__(self, function: Any, *details: Any) -> NoReturn:
        raise TypeError(f"numpy's {function.__name__} cannot be traced; use the functions of ops")

    def __pow__(self, other: Any) -> NoReturn:
        raise TypeError("an expression has no **; use products such as x * x, or ops.exp")

    __rpow__ = __pow__

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError("an expression cannot be indexed; use ops.halves, or put views in `inputs`")


def is_number(value: Any) -> bool:
    """Return whether `value` is a real Python or numpy scalar."""
    if isinstance(value, np.generic):
        # ml_dtypes' scalars have no dtype kind of their own, so this looks at the Python value.
        # Dates and durations are ruled out first, since that value may be an integer.
        return value.dtype.kind not in "mM" and isinstance(value.item(), numbers.Real)
    return isinstance(value, (int, float, numbers.Real))  # The first two are quicker to check.


def to_float32(number: Any) -> np.float32:
    """Round a number to float32. One that is too large becomes Inf, without a warning."""
    with np.errstate(over="ignore"):
        return np.float32(float(number))


def lift(operand: Any, role: str = "an operand") -> Value:
    """Return an operand as a Value, making a constant of a number. Errors name its `role`."""
    if isinstance(operand, Value):
        return operand
    if not is_number(operand):
        raise TypeError(
            f"{role} is a {type(operand).__name__}; expected a number, or an expression of the "
            "function's arguments. Arrays go in `inputs`."
        )
    return Value("constant", detail=float(operand))


def apply(opcode: str, *operands: Any) -> Value:
    """Return the Value of one instruction on these operands."""
    return Value(opcode, tuple(map(lift, operands)))


@in_default_float_mode
def trace(function: Callable[..., Any] | Program, arguments: int | None = None) -> Program:
    """Turn a function over `ops` into a program, by calling it once on placeholders.

    Args:
        function: The function. A Program is checked and returned as it is.
        arguments: How many inputs it is to take. By default, as many as it requires.

    Returns:
        The program, which any fused call takes in the place of the function.
    """
    if isinstance(function, Program):
        if arguments not in (None, function.arguments):
            raise TypeError(f"there are {arguments} inputs; the program takes {function.arguments}")
        return function
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}; expected a function over ops")
    if arguments is None:
        arguments = sum(
            parameter.default is parameter.empty
            and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            for parameter in inspect.signature(function).parameters.values()
        )
    given = [Value("leaf", detail=Leaf(index)) for index in range(arguments)]
    writer = _Writer(given)
    writer.write(lift(function(*given), "the function's result"), ())
    return Program(
        arguments, tuple(writer.leaves), tuple(writer.positions), frozenset(writer.splits)
    )


class _Writer:
    """Lists what a value depends on, operands first and each distinct instruction once.

    The half of a value is that value computed from the halves of its leaves.
    """

    def __init__(self, arguments: list[Value]) -> None:
        self.positions: dict[Instruction, int] = {}
        self.leaves: dict[Leaf, int] = {}
        self.splits: set[frozenset[Leaf]] = set()
        self._arguments = set(map(id, arguments))
        self._written: dict[tuple[int, tuple[int, ...]], tuple[int, frozenset[Leaf]]] = {}

    def write(self, value: Value, halves: tuple[int, ...]) -> tuple[int, frozenset[Leaf]]:
        """Write the instructions of a value, once. Return its position and the leaves under it."""
        key = id(value), halves
        if key not in self._written:
            self._written[key] = self._write_new(value, halves)
        return self._written[key]

    def _write_new(self, value: Value, halves: tuple[int, ...]) -> tuple[int, frozenset[Leaf]]:
        leaves: frozenset[Leaf] = frozenset()
        if value.opcode == "half":
            position, leaves = self.write(value.operands[0], (value.detail, *halves))
            if not leaves:
                raise ValueError("halves are taken of a constant; expected an array")
            cut = len(halves) + 1
            self.splits.add(frozenset(Leaf(index, path[:-cut]) for index, path in leaves))
            return position, leaves
        if value.opcode == "leaf":
            if id(value) not in self._arguments:
                raise ValueError("the function uses a value that was kept from another trace")
            leaf = Leaf(value.detail.argument, halves)
            operands, leaves = [self.leaves.setdefault(leaf, len(self.leaves))], frozenset([leaf])
        elif value.opcode == "constant":
            operands = [int(to_float32(value.detail).view(np.uint32))]
        else:
            written = [self.write(operand, halves) for operand in value.operands]
            operands = [position for position, _ in written]
            leaves = leaves.union(*(used for _, used in written))
        instruction = Instruction(value.opcode, tuple(operands))
        position = self.positions.setdefault(instruction, len(self.positions))
        if position >= MAX_INSTRUCTIONS:
            _refuse_length()
        return position, leaves


def _refuse_length() -> NoReturn:
    raise ValueError(
        f"the expression is too long; the limit is {MAX_INSTRUCTIONS} instructions, counting each "
        "operation, input and distinct constant"
    )
