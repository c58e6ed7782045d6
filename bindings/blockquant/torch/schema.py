"""Defines operators whose flat arguments reach their kernels gathered into records again."""

from collections.abc import Callable
from typing import Any

import torch

from .._graph.recipe_text import recipe_from as recipe_from
from .._graph.recipe_text import recipe_text as recipe_text

MUTATED_TENSORS = "Tensor(a!)[]"


def define(
    name: str,
    returns: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    /,
    **parameters: Any,
) -> Any:
    """Define torch.ops.blockquant.<name>, with a `fake` that gives only its results' shapes.

    Each parameter is a type in torch's schema language, or a named tuple that stands for its own
    fields. `kernel` and `fake` are called with one keyword for each parameter.
    """
    declared: list[str] = []
    positions: dict[str, int | slice] = {}
    for parameter, kind in parameters.items():
        start = len(declared)
        if isinstance(kind, str):
            declared.append(f"{kind} {parameter}")
        else:
            for field, hint in kind.__annotations__.items():
                declared.append(f"{getattr(hint, '__metadata__', [hint.__name__])[0]} {field}")
        positions[parameter] = start if isinstance(kind, str) else slice(start, len(declared))

    def gathering(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *flat: function(
            **{
                parameter: flat[at] if isinstance(at, int) else parameters[parameter](*flat[at])
                for parameter, at in positions.items()
            }
        )

    operator = torch.library.custom_op(
        f"blockquant::{name}",
        gathering(kernel),
        mutates_args=[
            parameter for parameter, kind in parameters.items() if kind == MUTATED_TENSORS
        ],
        schema=f"({', '.join(declared)}) -> {returns}",
    )
    operator.register_fake(gathering(fake))
    return operator
