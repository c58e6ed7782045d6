"""Writes small Python functions with no loops, which are much quicker than general ones."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from .._arrays.base import ArrayBackend

_compiled = lru_cache(maxsize=512)(compile)


class FunctionWriter:
    """The lines of one function. Every value comes in by a name, so no caller's text is in them."""

    def __init__(self, parameters: str) -> None:
        self._lines = [f"def function({parameters}):"]
        self._constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        """Return a name by which the function knows a value."""
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def variable(self, expression: str) -> str:
        """Add a line that evaluates an expression, and return the name of its value."""
        self.line(f"{(name := f'v{len(self._lines)}')} = {expression}")
        return name

    def address(self, backend: ArrayBackend | type[ArrayBackend], array: str) -> str:
        """Return an expression for the address of an array of this framework."""
        return backend.address_source.format(array, self.constant(backend.address))

    def line(self, statement: str) -> None:
        self._lines.append(statement)

    def finish(self) -> Callable[..., Any]:
        """Return the function."""
        exec(_compiled("\n    ".join(self._lines), "<blockquant>", "exec"), self._constants)
        function = self._constants.pop("function")
        # The interpreter tunes code to its globals, so functions must not share it.
        function.__code__ = function.__code__.replace()
        return function
