"""Argument checks whose errors name the argument, its value and what is accepted."""

import difflib
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

MAX_ELEMENTS = 1 << 42

_Row = TypeVar("_Row")


def choice(argument: str, value: Any, accepted: Collection[Any]) -> None:
    """Raise ValueError unless `value` is one of `accepted`, and of the same type."""
    if isinstance(value, str) and value in accepted:
        return
    if any(type(value) is type(option) and value == option for option in accepted):
        return
    names = [option for option in accepted if isinstance(option, str)]
    close = difflib.get_close_matches(value.lower(), names, 1) if isinstance(value, str) else []
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    listing = ", ".join(map(repr, accepted))
    raise ValueError(f"{argument} is {value!r}{hint}; expected one of {listing}")


def lookup(argument: str, name: Any, table: Mapping[Any, _Row]) -> _Row:
    """Return the table's row of this name, or raise ValueError if it has none."""
    choice(argument, name, table)
    return table[name]


def integer(argument: str, value: Any, limit: int, least: int = 0) -> int:
    """Return `value` as an int in [least, limit). A one-element array counts as its element."""
    if type(value) is int and least <= value < limit:
        return value
    if getattr(value, "shape", None) == (1,):
        value = value[0]
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} is {value!r}; expected an integer") from None
    if not least <= number < limit:
        raise ValueError(f"{argument} is {number}; expected {least} to {limit - 1}")
    return number


def element_count(argument: str, shape: Sequence[int]) -> None:
    """Raise ValueError for a shape past the limit on elements, or an empty one with such an axis.

    A broadcast view or an empty array can have any shape without taking memory.
    """
    if (math.prod(shape) or max(shape)) > MAX_ELEMENTS:
        raise ValueError(f"{argument} has shape {tuple(shape)}; the limit is 2^42 elements")
