"""Lets functions that share arguments describe each of them once."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

# An entry under "Args:" is an indented name, a colon, and any lines that are indented further.
_SECTION = re.compile(r"^Args:\n((?: .*\n)*)", re.MULTILINE)
_ENTRY = re.compile(r"^    \**(\w+): .*\n(?:     .*\n)*", re.MULTILINE)


def argument_entries(function: Callable[..., Any]) -> dict[str, str]:
    """Return the text of each entry in the "Args:" section of a docstring, by argument."""
    section = _SECTION.search(f"{inspect.getdoc(function)}\n")
    return {entry[1]: entry[0] for entry in _ENTRY.finditer(section[1] if section else "")}


def shares_arguments_with(*sources: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Return a decorator that completes a docstring's "Args:" section from those of `sources`.

    An argument that the function does not describe itself gets the entry of the first source that
    has one, so `help()` shows every argument. The section is put just before "Returns:".
    """

    def complete(function: _Function) -> _Function:
        if function.__doc__:  # python -OO removes docstrings.
            entries: dict[str, str] = {}
            for source in (*reversed(sources), function):
                entries |= argument_entries(source)
            listing = "".join(entries[name] for name in inspect.signature(function).parameters)
            start, _, end = inspect.cleandoc(function.__doc__).partition("\nReturns:")
            function.__doc__ = (
                f"{_SECTION.sub('', start).rstrip()}\n\nArgs:\n{listing}\nReturns:{end}"
            )
        return function

    return complete
