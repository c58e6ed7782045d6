"""Reads `Program.text`. Saved models hold it, so every version of it stays readable.

Version 1 is five fields between semicolons, of which the last three are lists between commas:

    1;2;0.0,0.1,1;0;leaf 0,leaf 1,add 0 1,leaf 2,multiply 3 2

They are the version, the count of arguments, the leaves, the splits and the instructions. A leaf
is its argument and its halves between dots, and a split is leaves between spaces.
"""

import re
from functools import lru_cache

from .tracing import MAX_INSTRUCTIONS, TEXT_VERSION, Instruction, Leaf, Program

OPERAND_COUNTS = {
    **dict.fromkeys(("leaf", "constant", "negate", "abs", "to_bfloat16", "to_float16"), 1),
    **dict.fromkeys(("exp", "tanh", "sigmoid"), 1),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "minimum", "maximum"), 2),
    **dict.fromkeys(("less", "less_equal", "equal", "not_equal"), 2),
    **dict.fromkeys(("fma", "where"), 3),
}


@lru_cache(maxsize=1024)
def program_from(text: str) -> Program:
    """Return the program that has this text, or raise a ValueError that names its fault."""
    version, *fields = text.split(";")
    if version != str(TEXT_VERSION):
        raise ValueError(
            f"the program's version is {version[:20]!r}; this release of blockquant reads "
            f"version {TEXT_VERSION}"
        )
    try:
        return _program(fields)
    except ValueError as error:
        raise ValueError(f"the program is malformed: {error}") from None


def _program(fields: list[str]) -> Program:
    if len(fields) != 4:
        raise ValueError(f"it has {len(fields)} fields after its version; expected 4")
    arguments = _number("the count of arguments", fields[0], 1 << 31)
    leaf_texts, split_texts, steps = (field.split(",") if field else [] for field in fields[1:])
    if not 0 < len(steps) <= MAX_INSTRUCTIONS:
        raise ValueError(f"it has {len(steps)} instructions; expected 1 to {MAX_INSTRUCTIONS}")
    if len(leaf_texts) > len(steps):
        raise ValueError("it has more leaves than instructions")
    leaves = tuple(_leaf(text, arguments) for text in leaf_texts)
    splits = frozenset(
        frozenset(_leaf(text, arguments) for text in split.split(" ")) for split in split_texts
    )
    instructions = tuple(_instruction(step, at, len(leaves)) for at, step in enumerate(steps))
    return Program(arguments, leaves, instructions, splits)


def _leaf(text: str, arguments: int) -> Leaf:
    argument, *halves = text.split(".")
    return Leaf(
        _number("a leaf's argument", argument, arguments),
        tuple(_number("a leaf's half", half, 2) for half in halves),
    )


def _instruction(text: str, position: int, leaves: int) -> Instruction:
    opcode, *operands = text.split(" ")
    name = f"instruction {position}"
    if opcode not in OPERAND_COUNTS:
        raise ValueError(f"{name} has the opcode {opcode[:20]!r}, which this release does not know")
    if len(operands) != OPERAND_COUNTS[opcode]:
        raise ValueError(f"{name} has {len(operands)} operands; expected {OPERAND_COUNTS[opcode]}")
    limit = {"leaf": leaves, "constant": 1 << 32}.get(opcode, position)
    role = f"an operand of {name}"
    return Instruction(opcode, tuple(_number(role, operand, limit) for operand in operands))


def _number(role: str, text: str, limit: int) -> int:
    if not re.fullmatch("[0-9]{1,10}", text) or int(text) >= limit:
        raise ValueError(f"{role} is {text[:20]!r}; expected a whole number below {limit}")
    return int(text)
